"""The time that the binding adds to a step, beyond autograd's and the library's own.

Batches are tiny, so the device never holds the host up. The baseline is an autograd function that
only allocates its output, with a torch optimizer whose step does nothing.
"""

import argparse
import statistics
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch_workload import dlrm, now, scratch_client

import psd.torch
from psd._abi import lib

BATCH, WIDTH = 4, 8
PHASES = ("loader", "forward", "backward", "step", "zero_grad")
CALLS = ("psd_python_prefetch", "psd_python_pull", "psd_python_push", "psd_step")
Step = tuple[list[float], list[tuple[str, float, float]]]  # between phases; each call's start, end
calls: list[tuple[str, float, float]] = []


def time_library_calls() -> None:
    def timed(name: str, function: Any) -> Any:
        def call(*arguments: Any) -> Any:
            start = perf_counter()
            result = function(*arguments)
            calls.append((name, start, perf_counter()))
            return result

        return call

    for name in CALLS:
        setattr(lib, name, timed(name, getattr(lib, name)))


class Allocate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, like: Tensor) -> Tensor:
        ctx.gradient = parameter.detach()
        return torch.empty_like(like)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.gradient, None


class Idle(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> Any:
        return None


def time_step(
    load: Callable[[], object], forward: Callable[[], Tensor], gradient: Tensor, optimizer: Any
) -> Step:
    calls.clear()
    marks = [perf_counter()]
    load()
    marks.append(perf_counter())
    output = forward()
    marks.append(perf_counter())
    output.backward(gradient)
    del output
    marks.append(perf_counter())
    optimizer.step()
    marks.append(perf_counter())
    optimizer.zero_grad()
    marks.append(perf_counter())
    return marks, calls.copy()


def split(step: Step) -> dict[str, float]:
    """The seconds of each phase outside the library, and of each call of the library."""
    marks, made = step
    times = {
        phase: end - start - sum(stop - at for _, at, stop in made if start <= at < end)
        for phase, start, end in zip(PHASES, marks, marks[1:], strict=False)
    }
    return {
        **times,
        **{name: stop - at for name, at, stop in made},
        "total": sum(times.values()),
        "autograd": times["forward"] + times["backward"],
        "library": sum(stop - at for _, at, stop in made),
    }


def microseconds(steps: int, *kinds: tuple[Any, ...]) -> list[dict[str, float]]:
    """The medians for each kind of step. They take turns."""
    samples: list[list[Step]] = [[] for _ in kinds]
    for _ in range(10):
        for kind, kept in zip(kinds, samples, strict=True):
            now()
            kept += [time_step(*kind) for _ in range(steps // 10 + 1)]
    return [
        {name: 1e6 * statistics.median(each[name] for each in times) for name in times[0]}
        for times in (list(map(split, kept)) for kept in samples)
    ]


def measure(client: psd.Client, count: int, args: argparse.Namespace) -> None:
    names = [f"feature{number}" for number in range(count)]
    module = psd.torch.EmbeddingBagCollection(dict.fromkeys(names, WIDTH))
    optimizer = psd.torch.RowwiseAdagrad(module)
    ids = {name: torch.randint(100, (BATCH, 2), device=client.device) for name in names}
    batch = psd.torch.KeyedJaggedTensor.from_dict(ids)
    gradient = torch.randn(BATCH, count * WIDTH, device=client.device)
    parameter = torch.nn.Parameter(torch.empty(0, device=client.device))
    loader = iter(psd.torch.prefetch(iter(lambda: batch, None), lambda each: {module: each}))

    base, plain, ahead = microseconds(
        args.steps,
        (int, lambda: Allocate.apply(parameter, gradient), gradient, Idle([parameter], {})),
        (int, lambda: module(batch).values(), gradient, optimizer),
        (loader.__next__, lambda: module(batch).values(), gradient, optimizer),
    )
    print(f"{count} features on {client.device}:")
    for label, times in ("baseline", base), ("plain", plain), ("look-ahead", ahead):
        total = times["total"]
        if times is base:
            print(f"  baseline: {total:.0f} us, of which autograd {base['autograd']:.0f}")
        else:
            print(
                f"  {label}: adds {total - base['total']:.0f} us to the baseline, "
                f"{total - base['autograd']:.0f} to autograd alone; {times['library']:.0f} more "
                "pass in libpsd, waits included"
            )
        if args.breakdown:
            parts = [name for name in times if name in PHASES or name.startswith("psd_")]
            print("   ", ", ".join(f"{name} {times[name]:.1f}" for name in parts))


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--steps", type=dlrm.positive, default=400)
    options.add_argument("--breakdown", action="store_true", help="by phase and library call")
    arguments = options.parse_args()
    time_library_calls()
    with scratch_client() as opened:
        for features in 26, 100:
            measure(opened, features, arguments)
