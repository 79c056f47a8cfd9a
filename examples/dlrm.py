"""Trains DLRM-DCNv2 on Criteo-form files, or on generated clicks if none are named.

Run it again with the same --servers to resume. For several GPUs, start it with torchrun.
"""

import argparse
import csv
import itertools
import os
import sys
import time
from pathlib import Path

import clicks
import torch
import torch.distributed as dist
from torch import Tensor, nn

import psd.torch


def perceptron(*widths: int) -> nn.Sequential:
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*(layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())))


class DLRM(nn.Module):
    """With a width of 128, this is MLPerf's model. The other layers scale with the width."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        joined = (len(clicks.FEATURES) + 1) * width
        tables = dict.fromkeys(clicks.FEATURES, width)
        self.embeddings = psd.torch.EmbeddingBagCollection(tables, name="dlrm")
        self.bottom = perceptron(clicks.COUNTS, 4 * width, 2 * width, width)
        self.cross = nn.ModuleList(
            nn.Sequential(nn.Linear(joined, 4 * width, bias=False), nn.Linear(4 * width, joined))
            for _ in range(3)
        )
        self.top = perceptron(joined, 8 * width, 8 * width, 4 * width, 2 * width)
        self.score = nn.Linear(2 * width, 1)

    def forward(self, counts: Tensor, features: psd.torch.KeyedJaggedTensor) -> Tensor:
        dense = self.bottom(counts)
        first = x = torch.cat([dense, self.embeddings(features).values().to(dense.dtype)], 1)
        for layer in self.cross:
            x = torch.addcmul(x, first, layer(x))
        logits: Tensor = self.score(self.top(x))
        return logits[:, 0]


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, batch: clicks.Batch, ranks: int = 1
) -> Tensor:
    device = batch.labels.device.type
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        logits = model(batch.counts, batch.features)
    losses = nn.functional.binary_cross_entropy_with_logits(
        logits.float(), batch.labels, reduction="none"
    )
    loss = losses.sum() * (ranks / batch.total)  # so that the mean over ranks is the batch's
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def train(args: argparse.Namespace, client: psd.Client) -> None:
    torch.manual_seed(0)
    dlrm = DLRM(args.width).to(client.device)
    optimizer = psd.torch.RowwiseAdagrad(dlrm, lr=args.rate)
    done, seen = 0, 0  # steps, and samples: --batch and the number of ranks may have changed
    if psd.torch.latest():
        state = psd.torch.load()
        dlrm.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done, seen = state["step"], state["samples"]
    rank, ranks = client.rank, client.ranks
    model = nn.parallel.DistributedDataParallel(dlrm) if ranks > 1 else dlrm

    def save() -> None:
        state = {"model": dlrm.state_dict(), "optimizer": optimizer.state_dict()}
        psd.torch.save({**state, "step": step, "samples": seen + samples}, keep=2)

    if args.files:
        batches = clicks.read(args.files, args.batch, seen, rank, ranks)
        batches = itertools.islice(batches, args.steps and max(args.steps - done, 0))
    else:
        seeds = range(done * ranks + rank, (args.steps or 200) * ranks, ranks)
        generated = (clicks.generate(seed, args.batch, device=client.device) for seed in seeds)
        batches = (batch._replace(total=args.batch * ranks) for batch in generated)

    step, samples, started = done, 0, time.perf_counter()
    for batch in psd.torch.prefetch(batches, lambda batch: {dlrm.embeddings: batch.features}):
        loss = train_step(model, optimizer, batch, ranks)
        step, samples = step + 1, samples + batch.total
        if step % args.save_every == 0:
            save()
        if step % 20 == 0 and rank == 0:
            rate = samples / (time.perf_counter() - started)
            print(f"step {step}: loss {loss.item():.4f}, {rate:.0f} samples/s", flush=True)
    if step > done and step % args.save_every:
        save()
    if rank == 0:
        print(f"trained from step {done} to step {step}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="plain or .gz; read once, in order")
    parser.add_argument("--servers", default="local:dlrm-rows", help="default: %(default)s")
    parser.add_argument("--job")
    parser.add_argument("--batch", type=positive, default=512, help="samples for each rank")
    parser.add_argument("--width", type=positive, default=128)
    parser.add_argument("--rate", type=float, default=0.004)
    parser.add_argument("--steps", type=positive, help="default: all files, or 200 generated")
    parser.add_argument("--save-every", type=positive, default=1000, metavar="STEPS")
    args = parser.parse_args()

    if "WORLD_SIZE" in os.environ:
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    try:
        with psd.torch.connect(args.servers, job=args.job) as client:
            train(args, client)
    except (psd.Error, ValueError, OSError, EOFError, csv.Error) as error:
        sys.exit(f"{parser.prog}: {error}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
