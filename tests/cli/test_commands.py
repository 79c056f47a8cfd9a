"""psctl's commands, apart from dump and load."""

import json
import os
import pty
import re
import subprocess

import numpy as np
import pytest
from programs import DEADLINE_S, ENV, PSCTL, ROOT, run

ROWS = "1\t0.5 -1\n2\t3 4\n18446744073709551615\t0 0.25\n"


def names(ctl, *words):
    return sorted(table["name"] for table in ctl.json("tables", *words))


def on_terminal(ctl, answer, *words):
    """Returns the exit status, and what a terminal showed."""
    ours, theirs = pty.openpty()
    os.write(ours, answer.encode())
    command = [PSCTL, "-s", ctl.servers, *words]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    status = subprocess.run(command, env=ENV, timeout=DEADLINE_S, check=False, **streams).returncode
    os.write(theirs, b"<end>")
    shown = ""
    while not shown.endswith("<end>"):
        shown += os.read(ours, 65536).decode()
    os.close(theirs)
    os.close(ours)
    return status, shown


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "no command"),
        (["tabels"], 'the nearest is "tables"'),
        (["checkpoint"], "second word"),
        (["checkpoint", "lsit"], 'the nearest is "checkpoint list"'),
        (["digest"], "usage: psctl digest [OPTION...] TABLE"),
        (["rename", "a", "b", "c"], "usage: psctl rename"),
        (["tables", "--state"], "tables does not take --state"),
        (["dump", "t", "--live", "-c", "x"], "--live goes with neither"),
        (["tables", "--timeout", "5"], "a time with its unit"),
        (["create", "t", "-w1", "-w2"], "given twice"),
    ],
)
def test_a_senseless_command_line(folder, words, message):
    assert message in run(PSCTL, "-s", f"unix:{folder}/none", *words, status=2)


def test_the_manual_names_every_command_and_option():
    manual = (ROOT / "docs/psctl.md").read_text()
    for command in re.findall(r"^  (\w[\w -]*\w)  +[A-Z]", run(PSCTL, "--help"), re.M):
        assert f"`{command}" in manual
        for flag in re.findall(r"--[a-z-]+(?=[= ])", run(PSCTL, "help", *command.split())):
            assert flag in manual


def test_a_new_server_has_nothing(ctl):
    assert ctl.json("tables") == ctl.json("jobs") == ctl.json("clients") == []
    assert "typo" in ctl.error("tables", "--job", "typo")
    ctl.error("drop", "t", "-y", "--job", "typo")
    assert ctl.json("jobs") == []


def test_create_and_describe(ctl):
    optimizer = "--optimizer Adam --rate 0.5 --set beta1=0.25,epsilon=1e-6"
    rows = f"--width 3 --init normal:1,0.1 --seed {2**64 - 1} --padding-key -1 --admit-after 2"
    ctl("create", "t", *optimizer.split(), *rows.split())
    table = ctl.json("describe", "t")
    expected = {
        "width": 3,
        "state_width": 6,
        "optimizer": "adam",
        "settings": {"rate": 0.5, "epsilon": 1e-6, "beta1": 0.25, "beta2": 0.999},
        "initializer": {"kind": "normal", "a": 1, "b": 0.1},
        "seed": str(2**64 - 1),
        "padding_key": str(2**64 - 1),
        "admit_after": 2,
        "rows": 0,
    }
    assert {name: table[name] for name in expected} == expected
    assert re.search(r"beta1 +0.25\n", ctl("describe", "t"))
    assert '"t"' in ctl.error("create", "t", "-w3")
    for flags, message in [
        ("", "needs --width"),
        ("-w 5000", "from 1 to 4096"),
        ("-w1 --optimizer adagard", "the nearest is adagrad"),
        ("-w1 --set epsilom=1", "the nearest is epsilon"),
        ("-w1 --set epsilon", "NAME=NUMBER"),
        ("-w1 --rate 0,5", "not a number"),
        ("-w1 --init uniform:1", "uniform:A,B"),
    ]:
        assert message in ctl.error("create", "u", *flags.split())
    assert names(ctl) == ["t"]


def test_clone_rename_and_drop(ctl):
    ctl("load", "t", "-", stdin=ROWS)
    ctl("clone", "t", "empty")
    ctl("clone", "t", "full", "--with-rows")
    ctl("rename", "full", "moved")
    assert ctl.rows("empty") == []
    assert ctl("digest", "moved") == ctl("digest", "t") != ctl("digest", "empty")
    assert ctl.json("drop", "t", "--yes") == {"dropped": "t"}
    assert names(ctl) == ["empty", "moved"]
    assert re.search(r"moved +2 +rowwise-adagrad +3 ", ctl("tables"))
    ctl("drop-job", "default", "-y")
    assert ctl.json("jobs") == []


def test_nothing_is_destroyed_without_consent(ctl, train):
    train(ctl)("table t 1", "push 1", "checkpoint early", "push 2", "push 3").close()
    before = ctl("checkpoint", "list"), ctl.rows("t")
    for words in (
        "drop t",
        "drop-job default",
        "shrink t --max-unseen 0",
        "checkpoint restore early",
        "checkpoint drop early",
        "load t /dev/null --replace",
    ):
        assert "give --yes" in ctl.error(*words.split(), stdin="y\n")
        status, shown = on_terminal(ctl, "\n", *words.split())
        assert (status, "Go on? [y/N]" in shown) == (1, True)
    assert (ctl("checkpoint", "list"), ctl.rows("t")) == before
    assert on_terminal(ctl, "y\n", "drop", "t")[0] == 0
    assert names(ctl) == []


def test_progress_shows_on_a_terminal(ctl, folder):
    ctl("load", "t", "-", stdin=ROWS)
    assert "dumping t: " in on_terminal(ctl, "", "dump", "t", "-o", folder / "out")[1]


def test_get(ctl):
    ctl("load", "t", "-", stdin=ROWS)
    assert ctl("get", "t", "2", "5", "--", "-1") == f"2\t3 4\n5\tabsent\n{2**64 - 1}\t0 0.25\n"
    assert ctl.json("get", "t", "1", "5", "--state") == [
        {"key": "1", "found": True, "weights": [0.5, -1], "state": [0]},
        {"key": "5", "found": False, "weights": [0, 0], "state": [0]},
    ]
    assert "1x" in ctl.error("get", "t", "1x")


def test_stats_agree_with_numpy(ctl):
    weights = np.random.default_rng(1).normal(0.5, 2, (4000, 4)).astype(np.float32)
    weights[:10] = 0
    text = "".join(f"{key} {' '.join(map(str, row))}\n" for key, row in enumerate(weights))
    ctl("load", "t", "-", stdin=text)
    stats = ctl.json("stats", "t")
    for name, values in ("weights", weights.ravel()), ("norms", np.linalg.norm(weights, axis=1)):
        expected = {"count": values.size, "zeros": (values == 0).sum(), "mean": values.mean()}
        expected |= {"deviation": values.std(), "min": values.min(), "max": values.max()}
        assert {key: stats[name][key] for key in expected} == pytest.approx(expected, rel=1e-5)
        for p in (1, 10, 50, 90, 99):
            exact = np.percentile(values, p, method="inverted_cdf")
            assert stats[name][f"p{p}"] == pytest.approx(exact, rel=0.004)
    assert sum(server["rows"] for server in stats["servers"]) == 4000
    assert all(0.9 < server["of_fair_share"] < 1.1 for server in stats["servers"])
    assert "P99" in ctl("stats", "t")


def test_a_running_trainer_is_seen_and_protected(ctl, train):
    trainer = train(ctl)("table t 1", "push 1", "checkpoint first", "push 1 2")
    [client] = [c for c in ctl.json("clients") if c["mode"] == "exclusive"]
    assert str(trainer.process.pid) in client["who"]
    status = ctl.json("status")
    assert [server["shard"] for server in status["servers"]] == ["1/2", "2/2"]
    assert [(job["name"], job["writers"]) for job in status["jobs"]] == [("default", 1)]
    assert ctl.rows("t") == ["1\t-1"]
    for words in ("load t -", "drop t", "shrink t --max-unseen 0", "checkpoint restore first"):
        assert client["who"] in ctl.error(*words.split(), "-y", stdin="3 1\n")
    trainer.close()
    assert ctl.rows("t") == ctl.rows("t", "--live") == ["1\t-2", "2\t-1"]


def test_clients_shows_each_trainers_mode(ctl, train):
    for mode, name in [(2, "shared"), (3, "direct"), (4, "synchronous")]:
        train(ctl, name, mode)("table t 1")
    assert [c["mode"] for c in ctl.json("clients")] == ["shared", "direct", "synchronous"]


def test_status_names_a_server_that_is_down(ctl):
    ctl("create", "t", "-w1")
    assert " 2/2 " in run(PSCTL, "-s", ctl.daemons[1].address, "status")
    ctl.daemons[1].stop()
    assert ctl.daemons[1].address in ctl.error("status")
    update = ctl.json("top", "--count=1", "--interval=10ms")
    assert [server["state"] for server in update["servers"]] == ["up", "down"]


def test_top_shows_rates_rather_than_totals(ctl):
    ctl("load", "t", "-", stdin=ROWS)
    assert sum(server["written_rows"] for server in ctl.json("status")["servers"]) == 3
    updates = ctl("top", "--json", "--count=2", "--interval=50ms").splitlines()
    assert len(updates) == 2
    for server in json.loads(updates[1])["servers"]:
        assert server["written_rows"] == 0 < server["received_bytes"]
    assert "WRITTEN_ROWS" in ctl("top", "--count=1", "--interval=10ms")


def test_checkpoints_are_listed_forked_restored_and_dropped(ctl, train):
    train(ctl)(
        "table t 1", "push 1", "checkpoint one", "push 2", "checkpoint two", "push 3"
    ).close()
    listed = [
        (c["name"], c["step"], c["rows"], c["latest"]) for c in ctl.json("checkpoint", "list")
    ]
    assert listed == [("one", 1, 1, False), ("two", 2, 2, False), ("", 3, 3, True)]
    assert ctl.json("checkpoint", "verify", "two")["bytes"] > 0

    ctl("checkpoint", "fork", "two", "trial", "--optimizer=adagrad", "--set=initial_accumulator=2")
    assert ctl.rows("t", "--job=trial", "--state") == ["1\t-1 2", "2\t-1 2"]
    assert "--optimizer" in ctl.error("checkpoint", "fork", "other", "--rate=1")

    ctl("checkpoint", "restore", "one", "-y")
    assert ctl.rows("t") == ["1\t-1"]
    assert len(ctl.rows("t", "--checkpoint=two")) == 2
    ctl("checkpoint", "drop", "two", "-y")
    assert "two" in ctl.error("dump", "t", "--checkpoint=two")


def test_an_export_loads_on_any_number_of_servers(cluster, folder):
    ctl = cluster(4)
    ctl("load", "t", "-", stdin="".join(f"{key} {key} 1\n" for key in range(3000)))
    digest = ctl("digest", "t")
    for count in (3, 8):
        export = folder / f"for{count}"
        ctl("checkpoint", "export", export)
        assert "3000 rows" in run(
            PSCTL, "-s", f"unix:{folder}/none", "checkpoint", "verify", export
        )
        ctl = cluster(count)
        ctl("checkpoint", "import", export)
        assert ctl("digest", "t") == digest

    largest = max(export.iterdir(), key=lambda path: path.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[len(data) // 2] ^= 1
    largest.write_bytes(data)
    assert largest.name in ctl.error("checkpoint", "verify", export)
    ctl.error("checkpoint", "import", export, "--job=damaged")
    assert [job["name"] for job in ctl.json("jobs")] == ["default"]


def test_shrink_expires_rows_by_steps(ctl, train):
    train(ctl)("table t 1", "push 1 2", "push 2 3", "push 4", "push 4").close()
    assert ctl.json("shrink", "t", "--max-unseen=2", "-n") == {
        "deleted": 1,
        "kept": 3,
        "dry_run": True,
    }
    assert len(ctl.rows("t")) == 4
    ctl("shrink", "t", "--max-unseen=2", "-y")
    assert ctl.rows("t") == ["2\t-2", "3\t-1", "4\t-2"]
    train(ctl)("table t", "push 1").close()
    assert ctl("get", "t", "1") == "1\t-1\n"
    assert "ctr" in ctl.error("shrink", "t", "--decay=0.5", "-y").lower()


def test_shrink_decays_ctr_rows_before_it_scores_them(ctl):
    rows = "1 3 0 2.5 20 4 0.5 1\n2 3 0 2.5 12 0 0.5 1\n"
    ctl("load", "t", "-", "--format=paddle", stdin=rows)
    ctl("shrink", "t", "--decay=0.5", "--delete-threshold=0.8", "-y")
    assert ctl.rows("t", "--format=paddle") == ["1 3 0 2.5 10 2 0.5 1"]


def test_a_local_folder_needs_no_daemon(folder):
    env = {"PSD_SERVERS": f"local:{folder}/data"}
    run(PSCTL, "load", "t", "-", stdin=ROWS, env=env)
    assert sorted(run(PSCTL, "dump", "t", env=env).splitlines()) == sorted(ROWS.splitlines())


def test_completion(ctl, train):
    train(ctl)("table clicks 1", "push 1", "checkpoint day1").close()

    def complete(*words):
        return run(PSCTL, "--complete", "-s", ctl.servers, *words).split()

    assert complete("").count("checkpoint") == 1
    assert "restore" in complete("checkpoint", "")
    assert complete("dump", "--state", "") == ["clicks"]
    assert "day1" in complete("dump", "clicks", "--since", "d")
    assert "safetensors" in complete("dump", "-f", "")
    assert "--since" in complete("dump", "--")
    assert "--since" not in complete("load", "--")
    assert complete("load", "clicks", "") == []
