"""scikit-build-core, with auditwheel run on the wheel so that it carries its shared libraries.

auditwheel gives them private names, so they cannot clash with PyTorch's libuv or Python's OpenSSL.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from scikit_build_core import build

build_sdist = build.build_sdist
get_requires_for_build_sdist = build.get_requires_for_build_sdist
get_requires_for_build_wheel = build.get_requires_for_build_wheel


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    with tempfile.TemporaryDirectory() as folder:
        bare = Path(folder, build.build_wheel(folder, config_settings, metadata_directory))
        repaired = Path(folder, "repaired")
        repair = [sys.executable, "-m", "auditwheel", "repair", "--wheel-dir", str(repaired)]
        subprocess.run([*repair, str(bare)], check=True)
        (wheel,) = repaired.iterdir()
        shutil.copy(wheel, wheel_directory)
        return wheel.name
