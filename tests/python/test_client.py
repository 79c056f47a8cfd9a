"""psd.Client and tables, with NumPy alone."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support import python

import psd

EDGE_KEYS = [0, 2**63 - 1, 2**63, 2**64 - 4, 2**64 - 1]


@pytest.fixture
def address(folder):
    return f"local:{folder}"


@pytest.fixture
def client(address):
    with psd.Client(address, device="cpu") as client:
        yield client


@pytest.fixture
def daemon(folder):
    program = Path(psd.__file__).parent / "bin" / "psd"
    command = [program, "--data-dir", folder / "data", "--metrics", "off"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        yield process, process.stdout.readline().split()[1]  # after "ready"
        process.kill()


def test_rows_read_back_by_key_and_by_scan(client):
    table = client.table("t", 3, optimizer="adagrad")
    weights = np.arange(15, dtype=np.float32).reshape(5, 3)
    table.set(EDGE_KEYS, weights, weights + 1)
    np.testing.assert_array_equal(table.get(EDGE_KEYS), weights)
    np.testing.assert_array_equal(table.get_state(EDGE_KEYS), weights + 1)
    np.testing.assert_array_equal(table.get(np.int32([[-1], [7]])), [[weights[4]], [[0, 0, 0]]])
    np.testing.assert_array_equal(table.get(-4), weights[3])
    assert table.get([]).shape == (0, 3)
    assert table.contains([0, 1, -1]).tolist() == [True, False, True]
    assert {key: row.tolist() for key, row in table} == dict(
        zip(EDGE_KEYS, weights.tolist(), strict=True)
    )
    assert all((rows.state == rows.weights + 1).all() for rows in table.scan())
    assert table.count() == 5
    assert table.stats()["device_budget_bytes"] > 0


def test_arrays_may_be_strided_and_of_other_types(client):
    table = client.table("t", 2)
    keys, weights = np.arange(20_000)[::2], np.arange(20_000.0).reshape(2, -1).T
    table.set(keys, weights)
    scanned = np.concatenate([rows.keys for rows in table.scan()])
    assert sorted(scanned) == list(keys)
    np.testing.assert_array_equal(table.get(keys[::-1]), weights[::-1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c, t: t.get([1.5]), "integers"),
        (lambda c, t: t.get([2**64]), "64 bits"),
        (lambda c, t: t.set([1, 2], np.zeros((2, 3))), r"need \(2, 2\)"),
        (lambda c, t: t.set([1], [[0, np.nan]]), "finite"),
        (lambda c, t: c.table("u", 0), "width"),
        (lambda c, t: c.table("u", 2**32 + 1), "width"),
        (lambda c, t: c.table("u\0v", 1), "NUL"),
        (lambda c, t: c.table("u", 1, optimizer="lion"), "rowwise-adagrad"),
        (lambda c, t: c.table("u", 1, settings={"lr": 1}), "rate"),
        (lambda c, t: c.table("u", 1, settings={"beta1": 0.5}), "no setting beta1"),
        (lambda c, t: psd.Client("local:x", timeout=-1), "timeout"),
    ],
)
def test_bad_arguments_are_named(client, call, message):
    table = client.table("t", 2)
    with pytest.raises(psd.InvalidError, match=message):
        call(client, table)
    assert table.count() == 0


def test_errors_carry_the_code_and_message_of_the_library(client):
    client.table("t", 2)
    with pytest.raises(psd.Error, match="width 2, not 3") as caught:
        client.table("t", 3)
    assert pickle.loads(pickle.dumps(caught.value)).code == "EMISMATCH"
    with pytest.raises(psd.NotFoundError, match="absent"):
        client.table("absent")


def test_tables_are_described_cloned_renamed_and_dropped(client):
    spec = psd.TableSpec(4, "adam", {"beta1": 0.0}, psd.uniform(-1, 1), 7, 9, admit_after=2)
    table = client.table("a", spec)
    table.set([1], np.ones((1, 4)))
    table.configure({"rate": 0.5})
    assert table.spec.settings == {"rate": 0.5, "epsilon": 1e-8, "beta1": 0, "beta2": 0.999}
    assert (table.spec.init, table.spec.padding_key, table.state_width) == (spec.init, 9, 8)
    client.clone_table("a", "b")
    client.rename_table("b", "c")
    scan = table.scan()
    next(scan)
    client.drop_table("a")
    assert [(info.name, info.rows) for info in client.tables()] == [("c", 1)]
    with pytest.raises(psd.NotFoundError):
        table.get([1])
    with pytest.raises(psd.InvalidError, match="during a scan"):
        next(scan)


def test_checkpoints_restore_and_fork(client, address):
    table = client.table("t", 1)
    for step in 1, 2:
        table.set([5], [[step]])
        client.step(step, b"state\0%d" % step)
        client.checkpoint(f"c{step}", wait=step == 1)
    client.wait_for_checkpoint()
    assert [(c.name, c.step, c.latest) for c in client.checkpoints()] == [
        ("c1", 1, False),
        ("c2", 2, True),
    ]
    client.fork("other", "c2")
    client.restore("c1")
    assert (table.get(5), client.last_step, client.last_state) == (1, 1, b"state\x001")
    client.drop_checkpoint("c2")
    with psd.Client(address, job="other", mode="read-only", device="cpu") as other:
        assert other.table("t").get(5) == 2


def test_a_closed_client_refuses_calls(client):
    table = client.table("t", 1)
    client.close()
    for call in lambda: table.get([1]), client.tables:
        with pytest.raises(psd.InvalidError, match="closed"):
            call()


@pytest.mark.parametrize(("ending", "saved"), [("pass", True), ("1 / 0", False)])
@pytest.mark.parametrize("opening", ["c = psd.Client({!r})\nif c:", "with psd.Client({!r}) as c:"])
def test_a_program_saves_only_if_it_ends_well(address, opening, ending, saved):
    lines = ["import psd, sys", opening.format(address), "  c.table('t', 1).set([1], [[2]])"]
    result = python(
        "-c", "\n".join([*lines, f"  {ending}", "assert 'torch' not in sys.modules"]), check=saved
    )
    assert "Exception ignored" not in result.stderr
    with psd.Client(address, device="cpu") as client:
        assert len(client.tables()) == saved


def test_other_threads_run_while_a_call_waits(daemon):
    process, address = daemon
    with psd.Client(address, device="cpu") as client:
        table = client.table("t", 1)
        process.send_signal(signal.SIGSTOP)
        threading.Timer(0.2, process.send_signal, [signal.SIGCONT]).start()
        assert table.get([1]) == 0


WAITER = """
import os, signal, sys, threading, psd
client = psd.Client(sys.argv[1], device="cpu", timeout=600)
table = client.table("t", 1)
os.kill(int(sys.argv[2]), signal.SIGSTOP)
threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    {}
except KeyboardInterrupt:
    os.kill(int(sys.argv[2]), signal.SIGCONT)
    print(len(client.tables()))
client.abandon()
"""


@pytest.mark.parametrize("call", ["client.tables()", "table.get([1])"])
def test_ctrl_c_ends_a_wait_for_a_frozen_server(daemon, call):
    process, address = daemon
    command = [sys.executable, "-c", WAITER.format(call), address, str(process.pid)]
    result = subprocess.run(
        command,
        capture_output=True,
        text=True,
        timeout=20,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert (result.stdout, result.stderr) == ("1\n", "")


def test_a_signal_handler_may_close_the_client_during_a_call(daemon):
    process, address = daemon
    client = psd.Client(address, device="cpu")
    table = client.table("t", 1)
    process.send_signal(signal.SIGSTOP)
    previous = signal.signal(signal.SIGUSR1, lambda *_: client.close())
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGUSR1]).start()
    threading.Timer(0.3, process.send_signal, [signal.SIGCONT]).start()
    table.get([1])
    signal.signal(signal.SIGUSR1, previous)
    with pytest.raises(psd.InvalidError, match="closed"):
        table.get([1])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_and_harms_nothing(client):
    table = client.table("t", 1)
    table.set([1], [[3]])
    if not (child := os.fork()):
        try:
            client.close()
            table.get([1])
        except psd.Error as error:
            os._exit(0 if error.code == "EFORKED" else 2)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert table.count() == 1
