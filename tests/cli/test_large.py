"""A table large enough for direct writes, several threads on a server and several lanes a scan."""

import resource
import signal

import numpy as np
import pytest
from programs import Ctl
from safetensors.numpy import load_file, save_file

ROWS, WIDTH = 30011, 127
SERVER = ("--metrics=off", "--threads=3")
FILE_LIMIT = 5_000_001  # inside a chunk, and inside a block


@pytest.fixture
def model(folder):
    random = np.random.default_rng(1)
    tensors = {
        "keys": np.sort(random.integers(-(2**63), 2**63, ROWS)),
        "weights": random.random((ROWS, WIDTH), np.float32),
        "state": random.random((ROWS, WIDTH), np.float32),
    }
    save_file(tensors, folder / "model.safetensors")
    return tensors


def load(ctl, folder, **options):
    return ctl("load", "t", folder / "model.safetensors", "--optimizer=adagrad", **options)


def check_dump(ctl, folder, model, *words):
    ctl("dump", *words, "--state", "-o", folder / "dump.safetensors")
    dumped = load_file(folder / "dump.safetensors")
    order = np.argsort(dumped["keys"])
    for name, tensor in model.items():
        assert np.array_equal(dumped[name][order], tensor)


def limit_files():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (FILE_LIMIT, FILE_LIMIT))


def test_rows_come_back_through_a_clone_a_crash_and_an_export(start, folder, model):
    daemon = start(*SERVER, data="data")
    ctl = Ctl(daemon)
    load(ctl, folder)
    ctl("clone", "t", "copy", "--with-rows")
    ctl("drop", "t", "-y")
    daemon.stop(signal.SIGKILL)
    ctl = Ctl(start(*SERVER, data="data"))
    check_dump(ctl, folder, model, "copy")
    ctl("checkpoint", "export", folder / "backup")
    ctl("-j", "other", "checkpoint", "import", folder / "backup")
    check_dump(ctl, folder, model, "copy", "-j", "other")


def test_an_earlier_checkpoint_is_read_without_room_for_its_table(start, folder, model):
    ctl = Ctl(start(*SERVER, "--max-memory=48M"))
    load(ctl, folder)
    earlier = ctl.json("checkpoint", "list")[-1]["id"]
    key = model["keys"][-1]
    ctl("load", "t", "-", stdin=f"{key}" + " 0" * WIDTH)
    [row, absent] = ctl.json("get", "t", key, 5, "--checkpoint", earlier)
    assert np.array_equal(np.float32(row["weights"]), model["weights"][-1])
    assert not absent["found"]
    check_dump(ctl, folder, model, "t", "--checkpoint", earlier)


@pytest.mark.usefixtures("model")
def test_a_write_that_fails_midway_names_its_cause_and_leaves_nothing(start, folder):
    ctl = Ctl(start(*SERVER, data="small", preexec_fn=limit_files))
    assert "File too large" in load(ctl, folder, status=1)
    assert not list(folder.glob("small/checkpoints/*.part*"))
    ctl = Ctl(start(*SERVER))
    load(ctl, folder)
    for name in ("out.safetensors", "out.txt"):
        error = ctl.error("dump", "t", "-o", folder / name, preexec_fn=limit_files)
        assert "File too large" in error
    assert not list(folder.glob("out*"))
