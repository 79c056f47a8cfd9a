"""Batches of clicks for dlrm.py: read from files in the form of Criteo's logs, or generated."""

import csv
import gzip
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from psd.torch import KeyedJaggedTensor

COUNTS = 13
FEATURES = [f"C{number}" for number in range(1, 27)]
CELLS = 1 + COUNTS + len(FEATURES)

# The shape of MLPerf's multi-hot Criteo data, with at most 10 million ids in a feature.
# fmt: off
IDS = [10_000_000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 10_000_000, 3067956, 405282, 10,
       2209, 11938, 155, 4, 976, 14, 10_000_000, 10_000_000, 10_000_000, 590152, 12973, 108, 36]
BAG_SIZES = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
# fmt: on


class Batch(NamedTuple):
    counts: Tensor
    features: KeyedJaggedTensor
    labels: Tensor
    total: int  # samples of all ranks together


def generate(seed: int, size: int, ids: Sequence[int] = IDS, device: str = "cpu") -> Batch:
    """Ids follow a power law with exponent 1.05, and two features decide the label."""
    generator = torch.Generator(device).manual_seed(seed)
    features, power = {}, 1 - 1.05
    for name, count, bag in zip(FEATURES, ids, BAG_SIZES, strict=True):
        u = torch.rand(size, bag, generator=generator, device=device, dtype=torch.float64)
        ranks = (((count + 1) ** power - 1) * u + 1) ** (1 / power)
        features[name] = (ranks.long() - 1).clamp(0, count - 1)
    counts = torch.rand(size, COUNTS, generator=generator, device=device)
    chance = 0.05 + 0.6 * (features["C3"][:, 0] % 2) + 0.3 * (features["C7"][:, 0] % 2)
    labels = torch.bernoulli(chance, generator=generator)
    return Batch(counts, KeyedJaggedTensor.from_dict(features), labels, size)


def _is_number(cell: str) -> bool:
    return cell.replace(".", "", 1).isdigit()


def _whole(cell: str) -> int:
    if not float(cell).is_integer():
        raise ValueError(f"{cell!r} is not a whole number")
    return int(float(cell))


def _check_header(place: str, cells: list[str]) -> None:
    names = [cell.upper() for cell in cells if cell]
    usual = [*(f"I{number}" for number in range(1, 1 + COUNTS)), *FEATURES]
    if len(names) > COUNTS and (len(names) != CELLS or ("C1" in names and names[1:] != usual)):
        raise ValueError(f"{place}: the columns must be a label, I1 to I13 and C1 to C26")


def _records(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Each sample's place and cells, without any title, header, empty rows or id column."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
        head = list(itertools.islice(file, 1000))
        separator = max("\t,;|", key="".join(head).count)
        rows = csv.reader(head, delimiter=separator)
        first = int(any("".join(cells[CELLS:]).strip() for cells in rows))
        reader = csv.reader(itertools.chain(head, file), delimiter=separator)
        started = False
        for record in reader:
            cells = [cell.strip() for cell in record[first:]]
            started = started or any(map(_is_number, cells))
            if not started:
                _check_header(f"{path}:{reader.line_num}", cells)
            elif any(cells):
                yield f"{path}:{reader.line_num}", cells
        if not started:
            raise ValueError(f"{path} has no samples")


def _parse(records: Sequence[tuple[str, list[str]]], total: int) -> Batch:
    labels, counts = [], []
    ids: list[list[int]] = [[] for _ in FEATURES]
    lengths: list[list[int]] = [[] for _ in FEATURES]
    for place, cells in records:
        try:
            if any(cells[CELLS:]) or not cells[0] or _whole(cells[0]) not in (0, 1):
                raise ValueError(f"expected a 0 or 1, {COUNTS} counts and 26 hex strings")
            cells = cells + [""] * (CELLS - len(cells))
            labels.append(float(cells[0]))
            for cell in cells[1 : 1 + COUNTS]:
                counts.append(math.log1p(max(_whole(cell or "0"), 0)))
            for feature, cell in enumerate(cells[1 + COUNTS : CELLS]):
                lengths[feature].append(1 if cell else 0)
                if cell:
                    ids[feature].append(
                        int.from_bytes(int(cell, 16).to_bytes(8, "big"), "big", signed=True)
                    )
        except (ValueError, OverflowError) as error:
            raise ValueError(f"{place}: {error}") from None
    values = torch.tensor(list(itertools.chain(*ids)), dtype=torch.int64)
    features = KeyedJaggedTensor(FEATURES, values, lengths=torch.tensor(lengths, dtype=torch.int64))
    return Batch(torch.tensor(counts).view(-1, COUNTS), features, torch.tensor(labels), total)


def read(paths: Sequence[Path], size: int, skip: int, rank: int, ranks: int) -> Iterator[Batch]:
    """This rank's share of each batch, after `skip` batches. The last share may be empty."""
    records = itertools.islice(itertools.chain(*map(_records, paths)), skip * size * ranks, None)
    while joined := list(itertools.islice(records, size * ranks)):
        yield _parse(joined[rank::ranks], len(joined))
