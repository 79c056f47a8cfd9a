"""Times psctl dump and load in each format, against one psd on a Unix socket.

A dump's time includes its sync, and a load's its checkpoint. The first line is a plain synced write
to the same folder. Rates count the file's bytes.
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

CHUNK_ROWS = 1 << 16


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().split()
    return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))


def write_model(folder: Path, rows: int, width: int) -> None:
    random = np.random.default_rng(1)
    folder.mkdir()
    random.integers(2**64, size=rows, dtype=np.uint64).tofile(folder / "key")
    chunk = random.normal(0, 0.05, (CHUNK_ROWS, width)).astype(np.float32)
    started = time.monotonic()
    with (folder / "emb_vector").open("wb") as file:
        for done in range(0, rows, CHUNK_ROWS):
            file.write(chunk[: rows - done].data)
        file.flush()
        os.fsync(file.fileno())
    print(f"disk: {rows * width * 4 / (time.monotonic() - started) / 1e6:.0f} MB/s")


def measure(label: str, command: list[str | Path], path: Path, server: int) -> None:
    started, server_cpu = time.monotonic(), cpu_seconds(server)
    # GNU time, because a child's own peak would count the memory of this interpreter.
    timed: list[str | Path] = ["time", "--format=%U %S %M", *command]
    usage = subprocess.run(timed, capture_output=True, text=True, check=True).stderr
    seconds, server_cpu = time.monotonic() - started, cpu_seconds(server) - server_cpu
    user, system, peak = map(float, usage.split())
    megabytes = size_of(path) / 1e6
    both = user + system + server_cpu
    print(
        f"{label:17}{megabytes:7.0f}{megabytes / seconds:7.0f}{megabytes / (user + system):13.0f}"
        f"{megabytes / both:12.0f}{peak / 1024:10.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"))
    parser.add_argument("--folder", help="where the files go; default: the temporary folder")
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--width", type=int, default=128)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder = Path(name)
        write_model(folder / "model", options.rows, options.width)
        daemon = [options.bin / "psd", "--data-dir", folder / "data", "--log-level=warning"]
        with subprocess.Popen(daemon, stdout=subprocess.PIPE, text=True) as server:
            assert server.stdout
            try:
                psctl = [options.bin / "psctl", "-s", server.stdout.readline().split()[1]]
                subprocess.run(
                    [*psctl, "load", "t", folder / "model"], capture_output=True, check=True
                )
                print(f"{'':17}     MB   MB/s  /psctl CPU s  /all CPU s  peak MiB")
                for form in ("safetensors", "hugectr", "text"):
                    path = folder / form
                    dump = [*psctl, "dump", "t", "--format", form, "--output", path]
                    measure(f"dump {form}", dump, path, server.pid)
                    load = [*psctl, "--job=copy", "load", path, "--format", form]
                    measure(f"load {form}", load, path, server.pid)
                    subprocess.run(
                        [*psctl, "drop-job", "copy", "-y"], capture_output=True, check=True
                    )
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
