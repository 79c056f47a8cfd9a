"""The `psd` and `psctl` commands, which run the programs that the wheel carries."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def _run(name: str) -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that
    os.execv(Path(__file__).parent / "bin" / name, [name, *sys.argv[1:]])


def psd() -> NoReturn:
    _run("psd")


def psctl() -> NoReturn:
    _run("psctl")
