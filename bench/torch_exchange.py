"""The multihot step without a dense model, through the exchange between ranks.

torchrun --standalone --nproc-per-node 8 bench/torch_exchange.py
"""

import os
import tempfile
import warnings

import torch
import torch.distributed as dist
from torch_workload import (
    batch_count,
    clicks,
    id_counts,
    milliseconds_per_step,
    parser,
    scratch_client,
)

import psd.torch


def main() -> None:
    cuda = torch.cuda.is_available()
    options = parser(__doc__)
    options.add_argument("--backend", default="nccl" if cuda else "gloo")
    args = options.parse_args()
    if cuda:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(args.backend)
    rank, ranks = dist.get_rank(), dist.get_world_size()

    with tempfile.TemporaryDirectory() as own_folder:
        servers = [f"local:{own_folder}"]
        dist.broadcast_object_list(servers)
        with scratch_client(servers[0], group=dist.group.WORLD) as client:
            module = psd.torch.EmbeddingBagCollection(dict.fromkeys(clicks.FEATURES, args.width))
            optimizer = psd.torch.RowwiseAdagrad(module)
            seeds = range(rank, batch_count(args) * ranks, ranks)
            counts = id_counts(args)
            batches = [
                clicks.generate(s, args.batch, counts, client.device).features for s in seeds
            ]
            gradient = torch.randn(args.batch, len(counts) * args.width, device=client.device)

            def step(features: psd.torch.KeyedJaggedTensor) -> None:
                module(features).values().backward(gradient)
                optimizer.step()

            sent = []
            milliseconds = milliseconds_per_step(
                args,
                batches,
                lambda features: {module: features},
                step,
                lambda: sent.append(psd.torch.exchange_stats()),
            )
            each = {name: (sent[1][name] - sent[0][name]) / args.steps for name in sent[0]}
            report = (
                f"{ranks} {args.backend} ranks on {client.device}: {milliseconds:.2f} ms a step, "
                f"{ranks * args.batch / milliseconds * 1e3:.0f} samples/s; in a step rank 0 gives "
                f"{each['bytes'] / 1e6:.2f} MB to {each['collectives']:.0f} all-to-alls, "
                f"{each['bytes_to_others'] / 1e6:.2f} MB of it for other ranks"
            )
            if cuda:
                torch.cuda.set_sync_debug_mode("warn")
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always")
                    step(batches[0])
                torch.cuda.set_sync_debug_mode("default")
                waits = sum("synchronizing CUDA operation" in str(w.message) for w in caught)
                report += f"; host synchronisations: {waits + each['waits']:.0f}"
        dist.barrier()
    if rank == 0:
        print(report)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
