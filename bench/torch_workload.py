"""What the benchmarks of the PyTorch binding share: the multihot workload, and a timer."""

import argparse
import contextlib
import math
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

import psd.torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
import clicks
import dlrm

__all__ = ["clicks", "dlrm"]

T = TypeVar("T")
PROFILED_STEPS = 10


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--batch", type=dlrm.positive, default=8192, help="for each rank")
    result.add_argument("--width", type=dlrm.positive, default=128)
    result.add_argument("--shrink", type=dlrm.positive, default=1, help="divides the id counts")
    result.add_argument("--warmup", type=dlrm.positive, default=150)
    result.add_argument("--steps", type=dlrm.positive, default=100)
    result.add_argument("--depth", type=int, default=2, help="of look-ahead")
    result.add_argument("--profile", action="store_true", help="of ten more steps, by operation")
    return result


def batch_count(args: argparse.Namespace) -> int:
    return int(args.warmup + args.steps + args.depth + args.profile * PROFILED_STEPS)


def id_counts(args: argparse.Namespace) -> list[int]:
    return [math.ceil(count / args.shrink) for count in clicks.IDS]


@contextlib.contextmanager
def scratch_client(servers: str | None = None, **options: Any) -> Iterator[psd.Client]:
    """A client that saves nothing."""
    with tempfile.TemporaryDirectory() as folder:
        client = psd.torch.connect(
            servers or f"local:{folder}", checkpoint_interval=math.inf, **options
        )
        try:
            yield client
        finally:
            client.abandon()


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def milliseconds_per_step(
    args: argparse.Namespace,
    batches: Sequence[T],
    calls: Callable[[T], Any],
    step: Callable[[T], object],
    at_start_and_end: Callable[[], object],
) -> float:
    """There are batch_count(args) batches."""
    loader = iter(psd.torch.prefetch(batches, calls, args.depth))
    times = []
    for count in args.warmup, args.steps:
        for _ in range(count):
            step(next(loader))
        times.append(now())
        at_start_and_end()
    if args.profile:
        with torch.profiler.profile() as profile:
            for _ in range(PROFILED_STEPS):
                step(next(loader))
            now()
        order = "self_device_time_total" if torch.cuda.is_available() else "self_cpu_time_total"
        print(profile.key_averages().table(sort_by=order, row_limit=30))
    return 1e3 * (times[1] - times[0]) / int(args.steps)
