"""DLRM-DCNv2 on multihot: samples a second with every row on the device, and with a tenth."""

import argparse

import torch
from torch_workload import (
    batch_count,
    clicks,
    dlrm,
    id_counts,
    milliseconds_per_step,
    parser,
    scratch_client,
)

import psd.torch

FILL_BATCHES, FILL_BAGS = 64, 1024


def create_rows(
    model: dlrm.DLRM, optimizer: torch.optim.Optimizer, counts: list[int], device: str
) -> None:
    """Pushes every id once, in shuffled order, so that the order says nothing of what is hot."""
    shuffled = [torch.randperm(count, device=device).tensor_split(FILL_BATCHES) for count in counts]
    for parts in zip(*shuffled, strict=True):
        ids = torch.cat(parts)
        lengths = torch.stack([(torch.arange(FILL_BAGS) + len(p)) // FILL_BAGS for p in parts])
        features = psd.torch.KeyedJaggedTensor(clicks.FEATURES, ids, lengths=lengths)
        pooled = model.embeddings(features).values()
        pooled.backward(torch.zeros_like(pooled))
        optimizer.step()


def run(args: argparse.Namespace, share: float) -> float:
    counts = id_counts(args)
    budget = int(sum(counts) * (4 * args.width + 64) * 1.2) + (2 << 30)
    with scratch_client(device_cache_bytes=budget, host_cache_bytes=budget) as client:
        torch.manual_seed(0)
        model = dlrm.DLRM(args.width).to(client.device)
        optimizer = psd.torch.RowwiseAdagrad(model, lr=0.004)
        table, _ = model.embeddings.locate("C1")
        if share < 1:
            table.limit_cache(device_rows=int(share * sum(counts)))
        create_rows(model, optimizer, counts, client.device)
        seeds = range(batch_count(args))
        stats = []
        milliseconds = milliseconds_per_step(
            args,
            [clicks.generate(seed, args.batch, counts, client.device) for seed in seeds],
            lambda batch: {model.embeddings: batch.features},
            lambda batch: dlrm.train_step(model, optimizer, batch),
            lambda: stats.append(table.stats()),
        )
    each = {name: (stats[1][name] - stats[0][name]) / args.steps for name in stats[0]}
    rate: float = args.batch / milliseconds * 1e3
    print(
        f"{stats[1]['device_rows']:>10} of {sum(counts)} rows on {client.device}: "
        f"{milliseconds:.2f} ms a step, {rate:.0f} samples/s; a step has "
        f"{each['distinct_keys']:.0f} distinct keys, {each['host_hits']:.0f} from the host cache, "
        f"{each['new_rows']:.0f} new, and waits {each['wait_ns'] / 1e6:.2f} ms for rows",
        flush=True,
    )
    return rate


if __name__ == "__main__":
    arguments = parser(__doc__).parse_args()
    resident, cached = run(arguments, 1), run(arguments, 0.1)
    print(f"a 10% device cache trains at {cached / resident:.1%} of the resident rate")
