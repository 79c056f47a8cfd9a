"""Times psctl's commands and the servers' start and stop, each beside its floor.

A floor adds up the bare work that a command cannot avoid, as one core does it in the same run:

  start   running `psctl --version`
  sync    making a small file durable
  write   writing the bytes in sequence past the page cache, and syncing them
  read    reading them back from the disk
  touch   the first touch of as much new memory, in huge pages
  gather  copying the rows in random order, with numpy
  text    the text at 100 MB/s, which is the target for a core

A dump's time includes its sync, and that of a load or an edit its checkpoint. Where the floor has
`read`, all files are first dropped from the page cache. For text, /CPU is the MB per CPU-second of
psctl.
"""

import argparse
import contextlib
import fcntl
import json
import mmap
import os
import resource
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

PIECE_BYTES = 4 << 20
TEXT_BYTES_PER_S = 100e6
EDIT = "start sync sync"  # a part, and then a commit record
LOAD = f"{EDIT} read touch gather write"
Word = str | Path


def seconds_of(work: Callable[[], object]) -> float:
    started = time.monotonic()
    work()
    return time.monotonic() - started


def cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())


def write_model(folder: Path, keys: Any, width: int, random: np.random.Generator) -> None:
    folder.mkdir()
    keys.tofile(folder / "key")
    chunk = random.normal(0, 0.05, (PIECE_BYTES // 4 // width, width)).astype(np.float32)
    with (folder / "emb_vector").open("wb") as file:
        for done in range(0, len(keys), len(chunk)):
            file.write(chunk[: len(keys) - done].data)
        os.fsync(file.fileno())


def measure_disk(path: Path, size: int) -> dict[str, float]:
    piece = mmap.mmap(-1, PIECE_BYTES)
    piece.write(os.urandom(PIECE_BYTES))
    offsets = range(0, size, PIECE_BYTES)
    share = size / (len(offsets) * PIECE_BYTES)
    file = os.open(path, os.O_RDWR | os.O_CREAT)
    with contextlib.suppress(OSError):  # as psd does
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
    write = seconds_of(lambda: [os.pwrite(file, piece, at) for at in offsets])
    write += seconds_of(lambda: os.fsync(file))
    read = seconds_of(lambda: [os.preadv(file, [piece], at) for at in offsets])
    os.close(file)
    path.unlink()

    def publish() -> None:
        path.write_bytes(b"small")
        for name in (path, path.parent):
            file = os.open(name, os.O_RDONLY)
            os.fsync(file)
            os.close(file)
        path.unlink()

    sync = float(np.median([seconds_of(publish) for _ in range(5)]))
    return {"write": write * share, "read": read * share, "sync": sync}


def measure_memory(rows: int, row_bytes: int, random: np.random.Generator) -> dict[str, float]:
    memory = mmap.mmap(-1, rows * row_bytes, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    table = np.frombuffer(memory, np.uint8).reshape(rows, row_bytes)
    touch = seconds_of(lambda: table.reshape(-1)[:: mmap.PAGESIZE].fill(1))
    pieces = np.array_split(random.permutation(rows), rows * row_bytes // (256 << 10) + 1)
    gather = seconds_of(lambda: sum(len(table.take(piece, axis=0)) for piece in pieces))
    return {"touch": touch, "gather": gather}


class Bench:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder = options, folder
        self.daemons: list[subprocess.Popen[str]] = []
        self.servers = ""
        self.floors: dict[str, float] = {}
        self.table_bytes = options.rows * (4 * options.width + 20)

    def start(self) -> None:
        daemon = [self.options.bin / "psd", "--log-level=warning", "--metrics=off", "--data-dir"]
        self.daemons = [
            subprocess.Popen([*daemon, self.folder / f"data{i}"], stdout=subprocess.PIPE, text=True)
            for i in range(self.options.servers)
        ]
        self.servers = ",".join(d.stdout.readline().split()[1] for d in self.daemons if d.stdout)

    def stop(self) -> None:
        for daemon in self.daemons:
            daemon.send_signal(signal.SIGTERM)
        for daemon in self.daemons:
            daemon.wait()

    def psctl(self, *words: Word) -> str:
        command = [self.options.bin.resolve() / "psctl", "-s", self.servers, "--yes", *words]
        return subprocess.check_output(command, cwd=self.folder, text=True)

    def latest(self) -> str:
        return str(json.loads(self.psctl("checkpoint", "list", "--json"))[-1]["id"])

    def show(self, label: str, seconds: float, floor: str, size: int = 0, cpu: float = 0) -> None:
        floors = self.floors | {"text": size / TEXT_BYTES_PER_S, "interval": 0.01}
        least = sum(floors[name] for name in floor.split())
        rate = f"{size / seconds / 1e6:.0f}" if size else ""
        per_cpu = f"{size / cpu / 1e6:.0f}" if "text" in floor else ""
        print(
            f"{label[:46]:46}{seconds * 1e3:9.1f}{rate:>7}{per_cpu:>7}{least * 1e3:9.1f}"
            f"{seconds / least:7.1f}  {floor}",
            flush=True,
        )

    def evict(self) -> None:
        for path in filter(Path.is_file, self.folder.rglob("*")):
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def restart(self) -> None:
        self.show("(servers stop)", seconds_of(self.stop), "start sync")
        self.evict()
        self.show("(servers start)", seconds_of(self.start), "start read touch", self.table_bytes)

    def time(self, command: str, floor: str, file: str = "") -> None:
        """The rate counts the bytes of `file`, or else the table's if the floor has them."""
        if "read" in floor:
            self.evict()
        cpu = cpu_of_children()
        seconds = seconds_of(lambda: self.psctl(*command.split()))
        cpu = cpu_of_children() - cpu
        size = self.table_bytes if {"gather", "read"} & set(floor.split()) else 0
        self.show(command, seconds, floor, size_of(self.folder / file) if file else size, cpu)

    def discard(self, name: str) -> None:
        self.psctl("drop-job", "copy")
        shutil.rmtree(self.folder / name)

    def files(self) -> None:
        for form in self.options.formats.split(","):
            text = " text" * (form in ("text", "paddle"))
            job = "-j ctr " * (form == "paddle")
            if job:
                self.psctl("-j", "ctr", "load", "t", "model", "--optimizer=ctr")
            self.time(f"{job}dump --format {form} -o {form}", "start gather write" + text, form)
            self.time(f"-j copy load {form}", LOAD + text, form)
            self.discard(form)
            if job:
                self.psctl("drop-job", "ctr")

    def reads(self) -> None:
        for command in ("status", "jobs", "clients", "tables", "describe t", "get t 1 2 3"):
            self.time(command, "start")
        self.time("top --count 1 --interval 10ms", "start interval")
        self.time("plan --rows 1G --width 8", "start")
        self.time("digest t", "start gather")
        self.time("stats t", "start gather")

    def edits(self) -> None:
        for command in ("create a --width 8", "rename a b", "clone b c", "drop c"):
            self.time(command, EDIT)
        self.time("shrink t --max-unseen 1", f"{EDIT} gather")
        self.time("clone --with-rows t d", f"{EDIT} touch gather write")
        self.time("drop d", EDIT)

    def checkpoints(self) -> None:
        before = self.latest()
        self.time("load t hundredth", EDIT)
        self.time(f"dump t -o changes.safetensors --since {before}", "start read gather gather")
        self.time(f"digest t --checkpoint {before}", "start read")
        self.time(f"get t 1 --checkpoint {before}", "start")
        self.time("checkpoint list", "start")
        self.time("checkpoint verify", "start read")
        self.time("checkpoint fork copy", "start sync")
        self.time("drop-job copy", "start sync")
        self.time("checkpoint export backup", "start gather write")
        self.time("checkpoint verify backup", "start read")
        self.time("-j copy checkpoint import backup", LOAD)
        self.discard("backup")
        self.time(f"checkpoint restore {before}", "start sync read touch")
        self.restart()

    def tables(self) -> None:
        """The rows once more, spread over many tables."""
        self.psctl("-j", "copy", "load", "t", "share")
        self.psctl("-j", "copy", "dump", "--format=hugectr", "-o", "many")
        self.psctl("drop-job", "copy")
        path = self.folder / "many/manifest.json"
        manifest = json.loads(path.read_text())
        table = manifest["tables"][0]
        manifest["tables"] = [table | {"name": f"t{i}"} for i in range(self.options.tables)]
        path.write_text(json.dumps(manifest))
        self.time("-j many load many", LOAD)
        self.time("-j many tables", "start")
        self.time("-j many status", "start")
        self.time("-j many rename t0 u", EDIT)
        self.time("-j many dump --format safetensors -o all", "start gather write")
        self.time("-j many checkpoint verify", "start read")
        self.time("-j many checkpoint export exported", "start gather write")
        self.psctl("drop-job", "default")
        self.restart()

    def run(self) -> None:
        options = self.options
        random = np.random.default_rng(options.seed)
        keys = random.integers(2**64, size=options.rows, dtype=np.uint64)
        for name, step in (("model", 1), ("hundredth", 100), ("share", options.tables)):
            write_model(self.folder / name, keys[::step], options.width, random)
        self.floors = measure_disk(self.folder / "probe", self.table_bytes)
        self.floors |= measure_memory(options.rows, self.table_bytes // options.rows, random)
        self.floors["start"] = min(seconds_of(lambda: self.psctl("--version")) for _ in range(5))
        print(f"{self.table_bytes / 1e6:.0f} MB of rows. In MB/s:", end="")
        for name in ("write", "read", "touch", "gather"):
            print(f" {name} {self.table_bytes / self.floors[name] / 1e6:.0f}", end="")
        print(f"\n{'':46}{'ms':>9}{'MB/s':>7}{'/CPU':>7}{'floor':>9}{'ratio':>7}")
        self.show("(empty servers start)", seconds_of(self.start), "start sync")
        self.time("load t model", LOAD, "model")
        for topic in options.topics.split(","):
            getattr(self, topic)()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--bin", type=Path, default=Path("build/bin"))
    parser.add_argument("--folder", help="where the files go; default: the temporary folder")
    for name, default in (
        ("rows", 2_000_000),
        ("width", 128),
        ("servers", 1),
        ("tables", 200),
        ("seed", 1),
        ("formats", "safetensors,hugectr,text,paddle"),
        ("topics", "files,reads,edits,checkpoints,tables"),
    ):
        parser.add_argument(f"--{name}", type=type(default), default=default, help="%(default)s")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        bench = Bench(options, Path(name))
        try:
            bench.run()
        finally:
            bench.stop()


if __name__ == "__main__":
    main()
