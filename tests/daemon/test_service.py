"""The running daemon: addresses, signals, logs, systemd's protocol and the HTTP endpoints."""

import os
import re
import shutil
import signal
import socket
import stat

import pytest
from programs import DEADLINE_S, PSCTL, PSD, ROOT, Ctl, need, run, wait_until


def test_daemons_with_default_settings_run_side_by_side(start, folder):
    first, second = start(), start()
    assert first.address == f"unix:{folder}/server0/psd.sock"
    assert first.metrics != second.metrics
    assert first.metrics.startswith("127.0.0.1:")
    assert [s["state"] for s in Ctl(first, second).json("status")["servers"]] == ["up", "up"]


def test_it_listens_on_a_socket_and_a_free_port(start, folder):
    daemon = start("--socket", folder / "s", "--listen=127.0.0.1:0", "--insecure")
    assert re.fullmatch(rf"unix:{folder}/s,127\.0\.0\.1:[1-9]\d*", daemon.address)
    assert "warning: insecure is set" in daemon.log.read_text()
    for address in daemon.address.split(","):
        assert " up " in run(PSCTL, "-s", address, "status")


def test_what_is_taken_is_refused(start, folder):
    daemon = start()
    assert "server0" in run(PSD, "--data-dir", folder / "server0", status=1)
    clash = run(PSD, "--data-dir", folder / "other", "--metrics", daemon.metrics, status=1)
    assert f"cannot listen on {daemon.metrics}" in clash


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_rows_outlive_the_process(start, how):
    daemon = start(data="kept")
    Ctl(daemon)("load", "t", "-", stdin="7\t1.5\n")
    assert daemon.stop(how) == (-how if how == signal.SIGKILL else 0)
    assert Ctl(start(data="kept")).rows("t") == ["7\t1.5"]


def test_a_reload_applies_what_can_change_or_nothing(start, folder):
    config = folder / "psd.conf"
    config.write_text("max_memory = 64M")
    daemon = start("--config", config)
    config.write_text("max_memory = 128M\nthreads = 3")
    daemon.reload("reloaded")
    assert daemon.samples()["psd_max_memory_bytes"] == 128 << 20
    assert "warning: the change to threads takes a restart" in daemon.log.read_text()

    for mistake in ("thread = 3", f"key_file = {folder}/absent"):
        config.write_text(f"max_memory = 256M\n{mistake}")
        daemon.reload("keeping the old settings")
        assert daemon.samples()["psd_max_memory_bytes"] == 128 << 20

    config.write_text("max_memory = 512M\nlog_level = error")
    logged = daemon.log.read_text()
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: daemon.samples()["psd_max_memory_bytes"] == 512 << 20)
    assert daemon.stop() == 0
    assert daemon.log.read_text() == logged


def test_keys_have_roles_and_a_reload_revokes_them(start, folder):
    keys = {role: folder / role for role in ("read-only", "read-write", "admin")}
    for role, path in keys.items():
        run(PSCTL, "keygen", "--role", role, path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert "admin" in run(PSCTL, "keygen", keys["admin"], status=1)
    accepted = folder / "keys"
    accepted.write_text("".join(path.read_text() for path in keys.values()))
    daemon = start("--listen=127.0.0.1:0", "--key-file", accepted)
    ctl = Ctl(daemon)

    ctl.error("tables")
    ctl.error("-k", keys["read-only"], "create", "t", "-w1")
    ctl("-k", keys["read-write"], "create", "t", "-w1")
    assert "rowwise-adagrad" in ctl("tables", env={"PSD_KEY_FILE": str(keys["read-only"])})
    ctl("-k", keys["read-only"], "checkpoint", "export", folder / "export")
    ctl("-k", keys["read-write"], "checkpoint", "fork", "other")
    for words in ("drop-job default", "shrink t --max-unseen=1"):
        assert "admin" in ctl.error("-k", keys["read-write"], *words.split(), "-y")

    accepted.write_text(keys["admin"].read_text())
    daemon.reload("reloaded")
    ctl.error("-k", keys["read-write"], "tables")
    ctl("-k", keys["admin"], "drop-job", "default", "-y")


def test_systemd_hears_of_each_state(start, folder):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify:
        notify.bind(str(folder / "notify"))
        notify.settimeout(DEADLINE_S)

        def expect(assignment):
            while assignment not in (lines := notify.recv(4096).decode().splitlines()):
                pass
            return lines

        env = {"NOTIFY_SOCKET": str(folder / "notify"), "WATCHDOG_USEC": "400000"}
        daemon = start(data=None, ready=False, env=env | {"STATE_DIRECTORY": str(folder / "state")})
        assert f"STATUS=Serving on unix:{folder}/state/psd.sock" in expect("READY=1")
        run(PSCTL, "-s", f"unix:{folder}/state/psd.sock", "status")
        for _ in range(3):
            expect("WATCHDOG=1")
        daemon.process.send_signal(signal.SIGHUP)
        expect("RELOADING=1")
        expect("READY=1")
        daemon.process.terminate()
        expect("STOPPING=1")
        assert daemon.process.wait(DEADLINE_S) == 0


def test_a_load_extends_the_time_out(start, folder):
    daemon = start(data="kept")
    Ctl(daemon)("load", "t", "-", stdin="7 1.5")
    daemon.stop()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify:
        notify.bind(str(folder / "notify"))
        notify.settimeout(DEADLINE_S)
        start(data="kept", env={"NOTIFY_SOCKET": str(folder / "notify")})
        heard = b""
        while b"READY=1" not in heard:
            heard += notify.recv(4096)
    assert b"EXTEND_TIMEOUT_USEC=" in heard


def test_the_journal_gets_priorities_and_others_get_times(start, folder):
    log = folder / "server0.log"
    log.touch()
    env = {"JOURNAL_STREAM": f"{log.stat().st_dev}:{log.stat().st_ino}"}
    journal, inherited = start(env=env), start(env=env)
    assert re.fullmatch(r"(<\d>.+\n)+", journal.log.read_text())
    assert re.fullmatch(r"(\d{4}-\d\d-\d\dT[\d:.]+Z \w+: .+\n)+", inherited.log.read_text())


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
def test_only_members_of_the_group_may_connect(start, folder):
    owner, group, other = 64101, 64102, 64103
    folder.chmod(0o755)
    psd, psctl = shutil.copy(PSD, folder), shutil.copy(PSCTL, folder)
    (folder / "run").mkdir(0o755)
    os.chown(folder / "run", owner, group)
    as_owner = {"user": owner, "group": group, "extra_groups": [], "umask": 0o077}
    daemon = start("--socket", folder / "run/s", data="run/data", program=psd, **as_owner)

    def as_other(groups, *command, status=0):
        return run(*command, status=status, user=other, group=other, extra_groups=groups)

    create = (psctl, "-s", daemon.address, "create", "t", "-w1")
    assert re.search("[Pp]ermission denied", as_other([], *create, status=1))
    assert "created" in as_other([group], *create)
    assert "denied" in as_other([group], "ls", folder / "run/data", status=2)


def test_the_probes_and_stray_requests(start):
    daemon = start()
    assert daemon.http("/healthz") == daemon.http("/readyz") == (200, "ok\n")
    assert daemon.http("/")[0] == 404
    assert daemon.http("/metrics", "POST")[0] == 405
    assert start("--metrics=off").metrics is None


def test_it_is_healthy_but_not_ready_while_it_starts(start, folder):
    """A pipe in place of the key file holds the start at a point of our choosing."""
    run(PSCTL, "keygen", folder / "key")
    os.mkfifo(folder / "pipe")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    daemon = start("--key-file", folder / "pipe", f"--metrics=127.0.0.1:{port}", ready=False)
    daemon.metrics = f"127.0.0.1:{port}"

    def listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    (folder / "pipe").write_text((folder / "key").read_text())
    wait_until(listening)
    assert [daemon.http(path)[0] for path in ("/healthz", "/readyz")] == [200, 503]
    assert daemon.samples()["psd_ready"] == 0
    with (folder / "pipe").open("w") as pipe:
        shutil.copy(folder / "key", folder / "copy")
        (folder / "copy").rename(folder / "pipe")
        pipe.write((folder / "key").read_text())
    daemon.await_ready()
    assert daemon.http("/readyz")[0] == 200


def test_metrics_follow_a_job_and_pass_promtool(start, train):
    daemon = start()
    job = 'a"b\\c}é'
    trainer = train(Ctl(daemon), job)("table t 4", "push 1 2 3", "push 4", "checkpoint c")
    label = 'psd_job="a\\"b\\\\c}é"'
    samples = daemon.samples()
    assert samples[f'psd_table_rows{{{label},table="t"}}'] == 4
    assert samples[f"psd_job_leases{{{label}}}"] == 1
    assert samples[f"psd_job_checkpoint_step{{{label}}}"] == 2
    assert 0 <= samples[f"psd_job_checkpoint_age_seconds{{{label}}}"] < DEADLINE_S
    assert samples["psd_written_rows_total"] == 4
    assert 0 < samples["psd_memory_bytes"] < samples["psd_max_memory_bytes"]
    requests = samples['psd_latency_seconds_count{kind="rows"}']
    assert samples['psd_latency_seconds_bucket{kind="rows",le="+Inf"}'] == requests > 0
    trainer.close()
    assert daemon.samples()[f"psd_job_leases{{{label}}}"] == 0

    alerts = (ROOT / "deploy/prometheus/alerts.yml").read_text()
    used = set(re.findall(r"psd_\w+", " ".join(re.findall("expr: .*", alerts))))
    assert used <= {name.split("{")[0] for name in samples}
    run(need("promtool"), "check", "metrics", stdin=daemon.http("/metrics")[1])
