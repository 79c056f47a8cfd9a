"""Models, data and references that several tests share."""

import faulthandler
import multiprocessing
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import psd.torch

ROOT = Path(__file__).resolve().parents[2]
IDS, WIDTH = 300, 6


def open_client(folder, device, **options):
    budgets = {"device_cache_bytes": 256 << 20, "host_cache_bytes": 256 << 20, "threads": 2}
    return psd.torch.connect(f"local:{folder}", device=device, **budgets, **options)


def close(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=1e-5, atol=1e-5)


def weights(module, count=IDS):
    return torch.from_numpy(module.table.get(range(count)))


def initial(seed=0, count=IDS, width=WIDTH):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(seed))


def bags(seed, size=16):
    """Ids, offsets and per-sample weights, with repeats and empty bags."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(5, (size,), generator=generator)
    ids = (torch.rand(int(lengths.sum()), generator=generator) ** 3 * IDS).long()
    return ids, lengths.cumsum(0) - lengths, torch.rand(len(ids), generator=generator)


def loss_of(output, seed):
    target = torch.randn(output.shape, generator=torch.Generator().manual_seed(seed))
    return (output - target.to(output.device)).square().mean(-1).sum() / 16


class RowwiseAdagrad(torch.optim.Optimizer):
    """FBGEMM's rule, for sparse gradients."""

    def __init__(self, params, lr, eps=1e-8):
        super().__init__(params, {"lr": lr, "eps": eps})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                gradient = weight.grad.to_dense()
                total = self.state[weight].setdefault("sum", torch.zeros(len(weight)))
                total += gradient.square().mean(1)
                weight -= group["lr"] / (total.sqrt() + group["eps"])[:, None] * gradient


OPTIMIZERS = {
    "sgd": (psd.torch.SGD, torch.optim.SGD, {"lr": 0.1}),
    "adagrad": (
        psd.torch.Adagrad,
        torch.optim.Adagrad,
        {"lr": 0.05, "lr_decay": 0.01, "initial_accumulator_value": 1e-3},
    ),
    "rowwise": (psd.torch.RowwiseAdagrad, RowwiseAdagrad, {"lr": 0.05}),
    "adam": (psd.torch.Adam, torch.optim.SparseAdam, {"lr": 0.01, "betas": (0.8, 0.99)}),
}


class Pair:
    """A psd module and its torch.nn namesake on the CPU, from the same rows, with optimizers."""

    def __init__(self, optimizer="adagrad", kind="EmbeddingBag", sparse=True, **options):
        if kind == "EmbeddingBag":
            options.setdefault("mode", "sum")
        rows = initial()
        if options.get("padding_idx") is not None:
            rows[options["padding_idx"]] = 0
        ours, theirs, settings = OPTIMIZERS[optimizer]
        self.ours = getattr(psd.torch, kind).from_pretrained(rows, False, **options)
        self.theirs = getattr(nn, kind).from_pretrained(rows, False, sparse=sparse, **options)
        self.our_optimizer = ours(self.ours.parameters(), **settings)
        self.their_optimizer = theirs(self.theirs.parameters(), **settings)

    def __iter__(self):
        return iter([(self.ours, self.our_optimizer), (self.theirs, self.their_optimizer)])

    def check(self):
        close(weights(self.ours), self.theirs.weight.detach())
        assert (self.theirs.weight != initial()).any()


class Model(nn.Module):
    def __init__(self, device, **options):
        super().__init__()
        torch.manual_seed(0)
        self.bag = psd.torch.EmbeddingBag(WIDTH, name="bag", **options)
        self.linear = nn.Linear(WIDTH, 2).to(device)

    def forward(self, *inputs):
        return self.linear(self.bag(*inputs).tanh())


def train(model, optimizer, seeds):
    for seed in seeds:
        optimizer.zero_grad()
        loss_of(model(*bags(seed)[:2]), seed).backward()
        optimizer.step()


def state_of(model, optimizer, **more):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), **more}


def resume(model, optimizer, *arguments, **options):
    state = psd.torch.load(*arguments, **options)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return state


def fingerprint(model):
    return model.bag.table.digest(), [p.tolist() for p in psd.torch.dense_parameters(model)]


def python(*arguments, program=sys.executable, check=True, **options):
    command = [program, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def _rank_main(function, rank, ranks, backend, rendezvous, arguments):
    faulthandler.dump_traceback_later(20)  # shows where ranks wait for each other
    if backend:
        dist.init_process_group(backend, f"file://{rendezvous}", rank=rank, world_size=ranks)
    function(*arguments)
    if backend:
        dist.destroy_process_group()


def start_ranks(function, ranks, folder, *arguments, backend="gloo"):
    """Starts function(folder, *arguments) in processes that have torch imported already."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["psd.torch"])
    rendezvous = folder / f"rendezvous-{len(list(folder.iterdir()))}"
    rendezvous.touch()
    processes = [
        context.Process(
            target=_rank_main,
            args=(function, rank, ranks, backend, rendezvous, (folder, *arguments)),
            daemon=True,
        )
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    return processes


def exit_codes(processes, seconds=90):
    """Like torchrun, ends the other ranks when one has failed."""
    running = {process.sentinel: process for process in processes}
    while running and not any(process.exitcode for process in processes):
        ended = multiprocessing.connection.wait(running, seconds)
        for sentinel in ended:
            running.pop(sentinel).join()
        if not ended:
            break
    for process in running.values():
        process.kill()
        process.join()
    return [process.exitcode for process in processes]


def run_ranks(function, ranks, *arguments, **options):
    assert exit_codes(start_ranks(function, ranks, *arguments, **options)) == [0] * ranks
