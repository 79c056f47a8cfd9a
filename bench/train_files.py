"""Times psd-train's reading of each file format, and its training on them.

The floor of a plain file is `wc -w`, which only finds where its cells end, and that of a gzipped
one is zlib's inflate. Both use one core.
"""

import argparse
import gzip
import json
import random
import resource
import subprocess
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

DISTINCT_LINES = 5000
WORDS = ["north", "Zürich", "São Paulo", "東京", "Москва", "a, b", 'say "no"', "260.0"]


def skewed(limit: int) -> int:
    return int(random.random() ** 5 * limit)


def cells(count: int, cell: Callable[[], object]) -> list[str]:
    return [str(cell()) if random.random() < 0.85 else "" for _ in range(count)]


def quoted() -> str:
    return '"{} {}"'.format(random.choice(WORDS).replace('"', '""'), skewed(999))


def slots(prefix: str) -> str:
    keys = (1 + skewed(10**6) * 0x9E3779B97F4A7C15 % 2**63 for _ in range(40))
    return " ".join(f"{prefix}{1 + number // 2}:{key}" for number, key in enumerate(keys))


def criteo() -> str:
    hexes = cells(26, lambda: f"{skewed(10**6) * 2654435761 % 2**32:08x}")
    return "\t".join([*cells(13, partial(skewed, 5000)), *hexes])


def files() -> Iterator[tuple[str, str, bytes, bytes]]:
    """Each one's name, format, header and lines."""
    header = ",".join(["label", *(f"column{number}" for number in range(20))]) + "\n"
    for name, form, start, rest in (
        ("csv", "csv", "{},", lambda: ",".join(cells(20, lambda: f"u{skewed(10**7)}"))),
        ("quoted csv", "csv", "{},", lambda: ",".join(cells(20, quoted))),
        ("criteo", "criteo", "{}\t", criteo),
        ("slots", "slots", "click:{} ", partial(slots, "")),
        ("named slots", "slots", "click:{} ", partial(slots, "slot_")),
    ):
        lines = "".join(f"{start.format(n % 2)}{rest()}\n" for n in range(DISTINCT_LINES))
        yield name, form, header.encode() * (form == "csv"), lines.encode()


def run(*command: str | Path) -> tuple[float, float, str]:
    """Its seconds, CPU-seconds and output."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    return seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, output


def measure(folder: Path, programs: Path, megabytes: int, train: bool) -> None:
    path = folder / "examples"
    for name, form, header, lines in files():
        repeats = max(1, megabytes * 10**6 // len(lines))
        size, packed = repeats * len(lines) / 1e6, gzip.compress(lines, 6)
        for label, head, body in (
            (name, header, lines),
            (f"{name}.gz", gzip.compress(header), packed),
        ):
            path.write_bytes(head + body * repeats)
            if body is packed:
                start = time.perf_counter()
                zlib.decompress(packed, wbits=31, bufsize=len(lines))
                floor = repeats * (time.perf_counter() - start)
            else:
                floor = run("env", "LC_ALL=C", "wc", "-w", path)[0]
            seconds, cpu, examples = run(programs / "psd-train-read", form, path)
            assert int(examples) == repeats * DISTINCT_LINES
            trained = ""
            if train and body is lines:
                options = f"--format={form}", f"--job={name.replace(' ', '-')}", "--batch=4096"
                command = programs / "psd-train", "-s", f"local:{folder}/{megabytes}", "--json"
                (only,) = json.loads(run(*command, *options, "--train", path)[2])["passes"]
                trained = f"{only['examples_per_second'] / 1e6:10.2f}"
            print(
                f"{label:15}{size:6.0f}{size / floor:8.0f}{size / seconds:8.0f}{size / cpu:8.0f}"
                f"{int(examples) / seconds / 1e6:10.2f}{trained}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"))
    parser.add_argument("--megabytes", type=int, nargs="+", default=[20, 200])
    parser.add_argument("--train", action="store_true", help="also train fm on each plain file")
    args = parser.parse_args()
    random.seed(0)
    print(f"{'':21}{'MB/s':>8}{'':16}{'million examples/s':>20}")
    print(f"{'':15}{'MB':>6}{'floor':>8}{'read':>8}{'a core':>8}{'read':>10}{'trained':>10}")
    with tempfile.TemporaryDirectory() as temporary:
        for each in args.megabytes:
            measure(Path(temporary), args.bin, each, args.train)
