#!/usr/bin/env python3
"""Times psd-bench's workloads with PyTorch, and with FBGEMM where fbgemm_gpu is installed.

PyTorch is a sparse nn.EmbeddingBag with element-wise Adagrad; in the host regime it runs on the
CPU. FBGEMM uses row-wise Adagrad, as psd does. Both get dense row numbers, so neither pays for a
hash table.
"""

import argparse
import importlib
import importlib.util
import json
import math
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

# MLPerf DLRM's features: their rows, capped at ten million, and their keys in a bag.
# fmt: off
DLRM_ROWS = [10000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 10000000, 3067956, 405282, 10,
             2209, 11938, 155, 4, 976, 14, 10000000, 10000000, 10000000, 590152, 12973, 108, 36]
DLRM_BAGS = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
# fmt: on
SKEW = 1.05
RATE = 0.01
EPSILON = 1e-8
HOST_REGIME_SHARE = 0.1
SCATTER = 2654435761  # a prime above any slot's rows, so that hot rows are not neighbours


@dataclass(frozen=True)
class Workload:
    rows: list[int]
    bag_sizes: list[int]
    batch: int
    width: int
    varying_bags: bool = False


WORKLOADS = {
    "multihot": Workload(DLRM_ROWS, DLRM_BAGS, 8192, 128),
    "onehot": Workload(DLRM_ROWS, [1] * 26, 16384, 128),
    "narrow": Workload([500000] * 100, [4] * 100, 4096, 8, varying_bags=True),
    "small": Workload(DLRM_ROWS, [1] * 26, 1024, 32),
}

Batch = tuple[torch.Tensor, torch.Tensor]  # row numbers, and offsets with the last one
Step = Callable[[Batch], None]


@dataclass(frozen=True)
class Case:
    load: Workload
    rows: list[int]  # scaled
    device: torch.device
    cached: bool

    def draw(self, one_table: bool) -> Batch:
        """Bags go slot after slot. Row numbers count within their slot, or through all."""
        load, indices, lengths, first_row = self.load, [], [], 0
        for rows, most in zip(self.rows, load.bag_sizes, strict=True):
            least = 0 if load.varying_bags else most
            lengths.append(torch.randint(least, most + 1, (load.batch,), device=self.device))
            u = torch.rand(int(lengths[-1].sum()), dtype=torch.float64, device=self.device)
            place = (((rows + 1) ** (1 - SKEW) - 1) * u + 1) ** (1 / (1 - SKEW))
            rank = (place.long() - 1).clamp(0, rows - 1)
            indices.append(rank * SCATTER % rows + first_row)
            first_row += rows if one_table else 0
        offsets = torch.nn.functional.pad(torch.cat(lengths).cumsum(0), (1, 0))
        kind = torch.int64 if one_table else torch.int32
        return torch.cat(indices).to(kind), offsets.to(kind)

    def gradient(self, rows: int) -> torch.Tensor:
        floats = self.load.batch * len(self.rows) * self.load.width
        return torch.empty(rows, floats // rows, device=self.device).uniform_(-1, 1)


def pytorch_step(case: Case) -> Step:
    weights = torch.full((sum(case.rows), case.load.width), 0.01, device=case.device)
    table = torch.nn.EmbeddingBag.from_pretrained(
        weights, freeze=False, mode="sum", sparse=True, include_last_offset=True
    )
    optimizer = torch.optim.Adagrad(table.parameters(), lr=RATE, eps=EPSILON)
    gradient = case.gradient(case.load.batch * len(case.rows))

    def step(batch: Batch) -> None:
        optimizer.zero_grad()
        table(*batch).backward(gradient)
        optimizer.step()

    return step


def fbgemm_step(case: Case) -> Step:
    ops = importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    if case.device.type == "cpu":
        place = (ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)
    elif case.cached:
        place = (ops.EmbeddingLocation.MANAGED_CACHING, ops.ComputeDevice.CUDA)
    else:
        place = (ops.EmbeddingLocation.DEVICE, ops.ComputeDevice.CUDA)
    table = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, case.load.width, *place) for rows in case.rows],
        optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=RATE,
        eps=EPSILON,
        cache_load_factor=HOST_REGIME_SHARE,
        uvm_host_mapped=case.cached,
        bounds_check_mode=ops.BoundsCheckMode.NONE,
        embedding_table_index_type=torch.int32,
        embedding_table_offset_type=torch.int32,
        device=case.device,
    )
    gradient = case.gradient(case.load.batch)

    def step(batch: Batch) -> None:
        table(*batch).backward(gradient)

    return step


def time_steps(system: str, case: Case, steps: int, warmup: int) -> float:
    """Returns milliseconds a step, on batches that were drawn beforehand and are used once."""
    one_table = system == "PyTorch"
    step = pytorch_step(case) if one_table else fbgemm_step(case)
    batches = [case.draw(one_table) for _ in range(steps)]
    for _ in range(warmup):
        step(case.draw(one_table))
    wait = torch.get_device_module(case.device).synchronize
    wait(case.device)
    start = time.perf_counter()
    for batch in batches:
        step(batch)
    wait(case.device)
    return (time.perf_counter() - start) / steps * 1e3


def run_psd(args: argparse.Namespace, workload: str) -> str:
    command = [args.psd, "--json", "--workload", workload, "--regime", args.regime]
    command += ["--device", args.device, "--scale", str(args.scale), "--steps", str(args.steps)]
    command += ["--warmup", str(args.warmup)] if args.warmup else []
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    installed = ["PyTorch"] + (["FBGEMM"] if importlib.util.find_spec("fbgemm_gpu") else [])
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--regime", choices=["resident", "host"], default="resident")
    add("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    add("--system", nargs="+", choices=installed, default=installed)
    add("--scale", type=float, default=1.0, help="multiplies the rows of each slot")
    add("--steps", type=positive, default=100)
    add("--warmup", type=positive, help="default: 150 where there is a cache, otherwise 3")
    add("--threads", type=positive, help="of PyTorch on the CPU; default: one for each core")
    add("--psd", metavar="PSD_BENCH", help="also run this psd-bench, and compare")
    add("--json", action="store_true", help="print an object for each result, one on a line")
    args = parser.parse_args()
    if not 0 < args.scale <= 50:
        parser.error("--scale must be above 0, and at most 50")
    return args


def main() -> None:
    args = parse_arguments()
    if args.threads:
        torch.set_num_threads(args.threads)
    for name in args.workload:
        load = WORKLOADS[name]
        rows = [math.ceil(count * args.scale) for count in load.rows]
        results = [json.loads(run_psd(args, name))] if args.psd else []
        for system in args.system:
            on_cpu = system == "PyTorch" and args.regime == "host"
            device = torch.device("cpu" if on_cpu else args.device)
            case = Case(load, rows, device, args.regime == "host" and device.type != "cpu")
            torch.manual_seed(0)
            ms = time_steps(system, case, args.steps, args.warmup or (150 if case.cached else 3))
            torch.cuda.empty_cache()
            where = {"workload": name, "regime": args.regime, "device": str(device)}
            results.append({"system": system, **where, "ms_per_step": ms})
        for result in results:
            ms = result["ms_per_step"]
            line = f"{args.regime:9}{name:9}{result['system']:8}{result['device']:7}{ms:10.3f} ms"
            if args.psd and result is not results[0]:
                line += f"  {ms / results[0]['ms_per_step']:.1f}x psd's time"
            print(json.dumps(result) if args.json else line, flush=True)


if __name__ == "__main__":
    main()
