"""Tests run on the package in $PSD_BUILD (default: build), or else on the installed one."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
STAGED = ROOT / os.environ.get("PSD_BUILD", "build") / "python"
if (STAGED / "psd").exists():
    sys.path.insert(0, str(STAGED))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STAGED), os.getenv("PYTHONPATH")]))
os.environ["OMP_NUM_THREADS"] = "1"
for variable in "PSD_SERVERS", "PSD_KEY_FILE":
    os.environ.pop(variable, None)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return request.param


@pytest.fixture
def folder():
    """Unlike tmp_path, short enough for a socket."""
    with tempfile.TemporaryDirectory(prefix="psd-") as name:
        yield Path(name)


@pytest.fixture
def connect(folder, device):
    """Opens clients on one folder, and abandons those that are left."""
    from support import open_client

    clients = []

    def connect(**options):
        clients.append(open_client(folder, device, **options))
        return clients[-1]

    yield connect
    for client in reversed(clients):
        client.abandon()


@pytest.fixture
def client(connect):
    return connect()
