"""Batches of clicks for dlrm.py: read from files in the form of Criteo's logs, or generated."""

import csv
import gzip
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from psd.torch import KeyedJaggedTensor

COUNTS = 13
FEATURES = [f"C{number}" for number in range(1, 27)]
CELLS = 1 + COUNTS + len(FEATURES)
DIGITS = np.array(["0123456789abcdef".find(chr(byte).lower()) % 256 for byte in range(256)], "u1")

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


Line = tuple[Path, int, str, Callable[[str], list[str]]]  # file, number, text, and how to split it


def _lines(path: Path) -> Iterator[Line]:
    """The samples, without any title, header or empty rows. Splitting drops an id column."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as file:
        head = list(itertools.islice(file, 1000))
        separator = max("\t,;|", key="".join(head).count)
        rows = csv.reader(head, delimiter=separator)
        first = int(any("".join(cells[CELLS:]).strip() for cells in rows))

        def split(text: str) -> list[str]:
            return [cell.strip() for cell in next(csv.reader([text], delimiter=separator))[first:]]

        started = False
        for number, text in enumerate(itertools.chain(head, file), 1):
            started = started or any(map(_is_number, split(text)))
            if not started:
                _check_header(f"{path}:{number}", split(text))
            elif (text[0].isdigit() and not first) or any(split(text)):
                yield path, number, text, split
        if not started:
            raise ValueError(f"{path} has no samples")


def _tidy(path: Path, number: int, text: str, split: Callable[[str], list[str]]) -> str:
    """The line as Criteo would have written it."""
    cells = split(text)
    cells += [""] * (CELLS - len(cells))
    try:
        if any(cells[CELLS:]) or not cells[0] or _whole(cells[0]) not in (0, 1):
            raise ValueError(f"expected a 0 or 1, {COUNTS} counts and 26 hex strings")
        numbers = [str(max(_whole(cell or "0"), 0)) for cell in cells[: 1 + COUNTS]]
        ids = [cell and format(int(cell, 16), "x") for cell in cells[1 + COUNTS : CELLS]]
        if any(len(cell) > 16 or cell.startswith("-") for cell in numbers + ids):
            raise ValueError("a cell has more than 16 digits, or an id is negative")
    except ValueError as error:
        raise ValueError(f"{path}:{number}: {error}") from None
    return "\t".join(numbers + ids) + "\n"


def _parse(texts: Sequence[str], total: int) -> Batch | None:
    """Reads all cells at once, a digit at a time. None unless the lines are as Criteo's."""
    data = np.frombuffer("".join(texts).encode(), np.uint8)
    stops = np.flatnonzero((data == ord("\t")) | (data == ord("\n")))
    if len(stops) != CELLS * len(texts) or (data[stops[CELLS - 1 :: CELLS]] != ord("\n")).any():
        return None
    lengths, ends = np.diff(stops, prepend=-1).reshape(-1, CELLS) - 1, stops.reshape(-1, CELLS)
    is_number = np.arange(CELLS) <= COUNTS
    negative = (data[ends - lengths] == ord("-")) & (lengths > 1) & is_number
    lengths -= negative
    if lengths.max(initial=0) > 16:
        return None
    bases, values = np.where(is_number, 10, 16).astype(np.uint8), np.zeros(ends.shape, np.uint64)
    for place in range(lengths.max(initial=0), 0, -1):
        digits = DIGITS.take(data.take(ends - place)) * (lengths >= place)
        if (digits >= bases).any():
            return None
        values = values * bases + digits
    if ((lengths[:, 0] == 0) | negative[:, 0] | (values[:, 0] > 1)).any():
        return None

    numbers = torch.from_numpy((values * ~negative)[:, is_number].astype(np.float32))
    present = lengths[:, ~is_number].T > 0
    ids = torch.from_numpy(values[:, ~is_number].T[present].view(np.int64))
    features = KeyedJaggedTensor(FEATURES, ids, lengths=torch.from_numpy(present))
    return Batch(numbers[:, 1:].log1p(), features, numbers[:, 0], total)


def read(paths: Sequence[Path], size: int, skip: int, rank: int, ranks: int) -> Iterator[Batch]:
    """This rank's share of each batch, after `skip` samples. The last share may be empty."""
    lines = itertools.islice(itertools.chain(*map(_lines, paths)), skip, None)
    while joined := list(itertools.islice(lines, size * ranks)):
        share = joined[rank::ranks]
        batch = _parse([text for _, _, text, _ in share], len(joined))
        batch = batch or _parse([_tidy(*line) for line in share], len(joined))
        assert batch
        yield batch
