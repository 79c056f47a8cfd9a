"""Times each feature of the Python package beside a peer or a floor, at several sizes.

A size is a batch of that many bags, of 0 to 60 ids and 9 on average, out of 25 ids a bag.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch_workload import dlrm, now, scratch_client

import psd.torch
from psd._abi import lib

WIDTH, BATCHES = 48, 4  # a round of that many steps holds one of a shared client's sends
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Action = Callable[[], object]
Results = Iterator[tuple[str, float, str, float]]  # a feature and its reference, with their seconds


def once(action: Action) -> float:
    start = now()
    action()
    return now() - start


def seconds(action: Action, calls: int = BATCHES) -> float:
    """After a round of warm-up, the best of the rounds that start within 20 ms."""
    rounds = (once(lambda: [action() for _ in range(calls)]) / calls for _ in itertools.count())
    next(rounds)
    end, best = now() + 0.02, next(rounds)
    while now() < end:
        best = min(best, next(rounds))
    return best


def bags(size: int, ids: int) -> tuple[Tensor, Tensor]:
    lengths = (torch.rand(size, device=DEVICE) ** 6 * 61).long()
    values = (torch.rand(int(lengths.sum()), device=DEVICE) ** 4 * ids).long()
    return values, lengths.cumsum(0) - lengths


def step_time(forward: Any, optimizer: Any, batches: list[Any], between: Action = int) -> float:
    gradients = [torch.randn_like(forward(*batch)) for batch in batches]
    turns = itertools.cycle(zip(batches, gradients, strict=True))

    def step() -> None:
        batch, gradient = next(turns)
        optimizer.zero_grad()
        forward(*batch).backward(gradient)
        between()
        optimizer.step()

    return seconds(step)


def clip_sparse(module: nn.EmbeddingBag) -> None:
    assert module.weight.grad is not None
    module.weight.grad = gradient = module.weight.grad.coalesce()
    gradient.values().mul_((1 / gradient.values().norm()).clamp(max=1))


def modules(size: int) -> Results:
    ids = 25 * size
    plain = [bags(size, ids) for _ in range(BATCHES)]
    flat = [(values,) for values, _ in plain]
    grids = [(values[: len(values) // 8 * 8].view(-1, 8),) for values, _ in plain]
    narrow = [(values.int(), offsets.int()) for values, offsets in plain]
    weighted = [(*batch, torch.rand(len(batch[0]), device=DEVICE)) for batch in plain]
    learnt = [(*batch[:2], batch[2].clone().requires_grad_()) for batch in weighted]
    optimizers = {"RowwiseAdagrad": "Adagrad", "Adam": "SparseAdam"}

    def compare(label: str, batches: Any, rule: str = "Adagrad", **options: Any) -> Any:
        kind = "EmbeddingBag" if "mode" in options else "Embedding"
        ours = getattr(psd.torch, kind)(WIDTH, name=label.replace(" ", "_"), **options)
        sparse = options.get("mode") != "max"
        theirs = getattr(nn, kind)(ids, WIDTH, sparse=sparse, device=DEVICE, **options)
        their_optimizer = getattr(torch.optim, optimizers.get(rule, rule))(theirs.parameters())
        clips = partial(psd.torch.clip_grad_norm_, ours, 1), partial(clip_sparse, theirs)
        between = clips if label == "clipping" else (int, int)
        our_time = step_time(ours, getattr(psd.torch, rule)(ours), batches, between[0])
        return label, our_time, "torch.nn", step_time(theirs, their_optimizer, batches, between[1])

    with scratch_client():
        yield compare("Embedding", flat)
        for mode in "sum", "mean", "max":
            yield compare(mode, plain, mode=mode)
        yield compare("weights", weighted, mode="sum")
        yield compare("learnt weights", learnt, mode="sum")
        yield compare("padding", plain, mode="mean", padding_idx=0)
        yield compare("2-D input", grids, mode="sum")
        yield compare("int32", narrow, mode="sum")
        for rule in "SGD", "RowwiseAdagrad", "Adam":
            yield compare(rule, plain, rule, mode="sum")
        yield compare("clipping", plain, mode="sum")
        ours = psd.torch.EmbeddingBag(WIDTH, mode="sum", name="sum").eval()
        theirs = nn.EmbeddingBag(ids, WIDTH, mode="sum", device=DEVICE)
        with torch.inference_mode():
            our_time, their_time = (seconds(partial(each, *plain[0])) for each in (ours, theirs))
        yield "evaluation", our_time, "torch.nn", their_time

        count, share = 100, size // 8
        widths = {f"t{number}": 16 * (1 + number % 3) for number in range(count)}
        joined = [bags(count * share, 25 * share) for _ in range(BATCHES)]
        ends = [(v, nn.functional.pad(o, (0, 1), value=len(v))) for v, o in joined]
        jagged = [(psd.torch.KeyedJaggedTensor(list(widths), v, offsets=o),) for v, o in ends]
        many = psd.torch.EmbeddingBagCollection(widths)
        one = psd.torch.EmbeddingBag(32, mode="sum")
        tables = [torch.arange(count, device=DEVICE).repeat_interleave(share) << 40 for _ in ends]
        joined = [
            (v + table.repeat_interleave(o.diff()), o[:-1])
            for table, (v, o) in zip(tables, ends, strict=True)
        ]
        our_time = step_time(lambda each: many(each).values(), psd.torch.Adagrad(many), jagged)
        one_time = step_time(one, psd.torch.Adagrad(one), joined)
        yield "100 tables of 3 widths", our_time, "one table", one_time


def modes(size: int) -> Results:
    batches = [bags(size, 25 * size) for _ in range(BATCHES)]

    def in_mode(mode: str) -> float:
        with scratch_client(mode=mode):
            module = psd.torch.EmbeddingBag(WIDTH, mode="sum")
            return step_time(module, psd.torch.Adagrad(module), batches)

    keys = batches[0][0].unique().cpu().numpy()
    rows = np.ones((len(keys), WIDTH), np.float32)
    with scratch_client() as client:
        table = client.table("t", WIDTH, optimizer="adagrad")
        floor = seconds(partial(table.set, keys, rows)) + seconds(partial(table.get, keys))
    floor += in_mode("exclusive")
    for mode in "shared", "direct", "synchronous":
        yield f"{mode} mode", in_mode(mode), "exclusive + get + set", floor


def dense(size: int) -> Results:
    def perceptron() -> nn.Module:
        widths = [256, size // 16] * 4
        return nn.Sequential(*map(nn.Linear, widths, widths[1:])).to(DEVICE)

    theirs, inputs = perceptron(), [(torch.ones(16, 256, device=DEVICE),)]
    their_time = step_time(theirs, torch.optim.Adam(theirs.parameters()), inputs)
    for mode in "exclusive", "direct":
        with scratch_client(mode=mode):
            ours = perceptron()
            psd.torch.DenseParameters(ours, "adam")
            optimizer = psd.torch.SGD(psd.torch.Embedding(1))  # which ends the steps
            yield f"dense, {mode}", step_time(ours, optimizer, inputs), "torch.optim", their_time


def arrays(size: int) -> Results:
    count = 25 * size
    keys = np.random.default_rng(0).integers(2**63, size=count)
    rows = np.ones((count, WIDTH), np.float32)
    with scratch_client() as client:
        table = client.table("t", WIDTH)
        for part in 1, count:
            some, values = keys[:part], rows[:part]
            c_set = partial(lib.psd_set, table._handle, some.ctypes.data, part, values.ctypes.data)
            c_get = partial(lib.psd_get, *c_set.args, None, None)
            for name, ours, floor in (
                ("set", partial(table.set, some, values), partial(c_set, None)),
                ("get", partial(table.get, some), c_get),
                ("contains", partial(table.contains, some), c_get),
            ):
                yield f"{name}, {part} keys", seconds(ours, 1), "the C call", seconds(floor, 1)
        whole = seconds(c_get, 1)
        yield "get, a list", once(lambda: table.get(keys.tolist())), "the C call", whole
        yield "scan", seconds(lambda: deque(table.scan(), 0), 1), "get in C", whole
        pairs = once(lambda: deque(zip(keys.tolist(), rows, strict=True), 0))
        yield "iteration", once(lambda: deque(table, 0)), "get in C + zip", whole + pairs


def storage(size: int) -> Results:
    count = 25 * size
    theirs = nn.Embedding(count, WIDTH, device=DEVICE)
    their_optimizer = torch.optim.Adagrad(theirs.parameters())
    with scratch_client() as client, tempfile.TemporaryFile() as file:
        ours = psd.torch.Embedding(WIDTH)
        optimizer = psd.torch.Adagrad(ours)
        keys, rows = np.arange(count), np.ones((count, WIDTH), np.float32)
        plain = once(partial(client.table("t", WIDTH, optimizer="adagrad").set, keys, rows))
        client.drop_table("t")
        yield (
            "import weights",
            once(lambda: ours.load_state_dict(theirs.state_dict())),
            "set",
            plain,
        )
        state = their_optimizer.state_dict()
        yield "import sums", once(lambda: optimizer.load_state_dict(state)), "set", plain

        def touch() -> None:
            for ids in torch.arange(count, device=DEVICE).split(1 << 17):
                ours(ids).sum().backward()
                optimizer.step()

        def their_save(content: object) -> None:
            file.seek(0)
            torch.save(content, file)
            file.truncate()
            file.flush()
            os.fsync(file.fileno())
            file.seek(0)

        touch()
        yield "flush", once(ours.table.flush), "set", plain
        touch()
        for label, our_state, their_state in (
            ("rows", ours.state_dict(), [theirs.state_dict(), state]),
            ("dense state", theirs.state_dict(), theirs.state_dict()),
        ):
            our_time = once(partial(psd.torch.save, our_state, label.split()[0]))
            their_time = once(partial(their_save, their_state))
            yield f"save {label}", our_time, "torch.save + fsync", their_time
            yield (
                f"load {label}",
                once(psd.torch.load),
                "torch.load",
                once(partial(torch.load, file)),
            )


def start() -> Results:
    def run(program: str) -> float:
        return once(lambda: subprocess.run([sys.executable, "-c", program], check=True))

    numpy = min(run("import numpy"), run("import numpy"))
    yield "import psd", run("import psd"), "import numpy", numpy
    with tempfile.TemporaryDirectory() as folder:
        program = f"import psd; psd.Client('local:{folder}', device='cpu').table('t', 1)"
        yield "a job, made and saved", run(program), "import numpy", numpy


if __name__ == "__main__":
    topics = {each.__name__: each for each in (modules, modes, dense, arrays, storage)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=dlrm.positive, nargs="+", default=[256, 4096, 40960])
    parser.add_argument("--topics", nargs="+", choices=topics, default=list(topics))
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.sparse.check_sparse_tensor_invariants.disable()
    runs = [(f"size {n}", topics[name](n)) for name in args.topics for n in args.sizes]
    print(f"{'on ' + DEVICE:38}{'ms':>10}{'ratio':>7}{'ms':>10}")
    for title, results in [("", start()), *runs]:
        for label, ours, reference, theirs in results:
            print(
                f"{title:12}{label:26}{ours * 1e3:10.3f}{ours / theirs:7.2f}{theirs * 1e3:10.3f}  "
                f"{reference}",
                flush=True,
            )
