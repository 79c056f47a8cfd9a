"""The time that the binding adds to a step, beyond autograd's and the library's own.

Batches are tiny, so the device never holds the host up. The baseline is an autograd function that
only allocates its output, with a torch optimizer whose step does nothing.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_workload import dlrm, now, scratch_client

import psd.torch
from psd._abi import lib

BATCH, WIDTH = 4, 8
in_library = [0.0]


def time_library_calls() -> None:
    def timed(function: Any) -> Any:
        def call(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            in_library[0] += time.perf_counter() - start
            return result

        return call

    for name in "python_prefetch", "python_pull", "python_push", "step":
        setattr(lib, f"psd_{name}", timed(getattr(lib, f"psd_{name}")))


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


def microseconds(steps: int, *kinds: Callable[[], object]) -> list[tuple[float, float]]:
    """For each kind of step, the median time outside the library and in it. They take turns."""
    samples: list[list[tuple[float, float]]] = [[] for _ in kinds]
    for _ in range(10):
        for step, kept in zip(kinds, samples, strict=True):
            now()
            for _ in range(steps // 10 + 1):
                in_library[0], start = 0.0, time.perf_counter()
                step()
                kept.append((time.perf_counter() - start - in_library[0], in_library[0]))
    return [
        (1e6 * statistics.median(s[0] for s in kept), 1e6 * statistics.median(s[1] for s in kept))
        for kept in samples
    ]


def measure(client: psd.Client, count: int, steps: int) -> None:
    names = [f"feature{number}" for number in range(count)]
    module = psd.torch.EmbeddingBagCollection(dict.fromkeys(names, WIDTH))
    optimizer = psd.torch.RowwiseAdagrad(module)
    ids = {name: torch.randint(100, (BATCH, 2), device=client.device) for name in names}
    batch = psd.torch.KeyedJaggedTensor.from_dict(ids)
    gradient = torch.randn(BATCH, count * WIDTH, device=client.device)
    parameter = torch.nn.Parameter(torch.empty(0, device=client.device))
    idle = Idle([parameter], {})
    loader = iter(psd.torch.prefetch(iter(lambda: batch, None), lambda each: {module: each}))

    def autograd() -> None:
        Allocate.apply(parameter, gradient).backward(gradient)

    def baseline() -> None:
        autograd()
        idle.step()
        idle.zero_grad()

    def plain() -> None:
        module(batch).values().backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

    def ahead() -> None:
        next(loader)
        plain()

    (bare, _), (base, _), *results = microseconds(steps, autograd, baseline, plain, ahead)
    print(
        f"{count} features on {client.device}: baseline {base:.0f} us, of which autograd {bare:.0f}"
    )
    for label, (python, library) in zip(("plain", "look-ahead"), results, strict=True):
        print(
            f"  {label}: adds {python - base:.0f} us to the baseline, {python - bare:.0f} to "
            f"autograd alone; {library:.0f} more pass in libpsd, waits included"
        )


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--steps", type=dlrm.positive, default=400)
    args = options.parse_args()
    time_library_calls()
    with scratch_client() as opened:
        for features in 26, 100:
            measure(opened, features, args.steps)
