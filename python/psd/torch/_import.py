"""Writes the weights and optimizer state of an existing model into a table, in chunks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from psd import InvalidError
from psd._abi import lib
from psd._table import CHUNK_BYTES
from psd.torch._bags import signed
from psd.torch._exchange import Exchange
from psd.torch._rows import Rows
from psd.torch._session import Session

Array = Tensor | NDArray[Any]


def _chunk(array: Array, start: int, stop: int) -> Tensor:
    part = array[start:stop]
    return part.detach().cpu() if isinstance(part, Tensor) else torch.from_numpy(np.array(part))


def write_rows(
    rows: Rows, ids: Array | int, key_add: int, weight: Array | None, state: Sequence[Array]
) -> None:
    """`ids` are those of the arrays' rows, or the first. Without `weight`, the rows keep theirs."""
    table, exchange, device = rows.table, rows.session.exchange, rows.session.device
    arrays = [*state] if weight is None else [weight, *state]
    count = len(arrays[0])
    if weight is not None and tuple(weight.shape) != (count, rows.width):
        raise InvalidError(f"the weight has shape {tuple(weight.shape)}, not (rows, {rows.width})")
    if any(len(each) != count for each in (state if isinstance(ids, int) else [ids, *state])):
        raise InvalidError("the ids, the weight and the state must have the same number of rows")
    widths = [int(np.prod(array.shape[1:])) for array in arrays]
    state_width = sum(widths) - (0 if weight is None else rows.width)
    if state and state_width != table.state_width:
        raise InvalidError(
            f"the state has {state_width} floats a row, but the {table.spec.optimizer} optimizer "
            f'of table "{rows.name}" has {table.state_width}: create the right optimizer first'
        )

    rows.imported, rows.lost = True, False
    size = max(1, CHUNK_BYTES // (4 * sum(widths) + 8))
    longest = int(exchange.gather(torch.tensor(count, device=device)).max()) if exchange else count
    for start in range(0, longest, size):
        start, stop = min(start, count), min(start + size, count)
        if isinstance(ids, int):
            keys = torch.arange(start, stop) + signed(ids + key_add)
        else:
            keys = _chunk(ids, start, stop)
            if keys.is_floating_point() or keys.dim() != 1:
                raise InvalidError("the ids must be a one-dimensional array of integers")
            keys = keys.long() + signed(key_add)
        parts = [
            _chunk(array, start, stop).float().reshape(stop - start, width)
            for array, width in zip(arrays, widths, strict=True)
        ]
        if rows.padding_key is not None and not (stored := keys != signed(rows.padding_key)).all():
            keys, parts = keys[stored], [part[stored] for part in parts]
        if exchange:
            keys, parts = _to_owners(exchange, rows.session, keys, parts)
        if weight is not None:
            weights = parts.pop(0).numpy()
        else:
            (_, weights, _), found = table._get(keys.numpy(), with_state=False)
            if not found.all():
                raise InvalidError(f'load the weights of "{rows.name}" before its optimizer state')
        parts = [torch.cat(parts, dim=1)] if len(parts) > 1 else parts
        table.set(keys.numpy(), weights, parts[0].numpy() if parts else None)


def _to_owners(
    exchange: Exchange, session: Session, keys: Tensor, parts: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """The keys that this rank owns among those of all ranks, and their rows of each part."""
    keys, ranks = keys.to(session.device), session.client.ranks
    owners = torch.empty_like(keys, dtype=torch.int32)
    session.client._call(
        lib.psd_route, keys.data_ptr(), len(keys), ranks, owners.data_ptr(), session.stream()
    )
    order = owners.cpu().argsort(stable=True)
    route = exchange.route(keys[order], owners.bincount(minlength=ranks))()
    assert route
    owned = [exchange.all_to_all(part[order], route.sent, route.received).cpu() for part in parts]
    return route.owned.cpu(), owned


def write_replicated(rows: Rows, key_add: int, weight: Tensor | None, *state: Tensor) -> None:
    """Writes whole arrays that every rank has. The first rank's count, as under DDP."""
    if rows.session.client.shares:
        raise InvalidError(
            f'importing "{rows.name}" would undo what other trainers have learnt: import it once, '
            "with an exclusive client"
        )
    stop = 0 if rows.session.client.rank else None
    weight = None if weight is None else weight[:stop]
    write_rows(rows, 0, key_add, weight, [array[:stop] for array in state])


def write_parameter(rows: Rows, key_add: int, weight: Any) -> None:
    """Writes a `weight` from a state dict: a tensor, or this rank's part of a ShardedTensor."""
    if hasattr(weight, "device_mesh"):
        raise NotImplementedError("psd does not support a DTensor here: load its full_tensor()")
    if not hasattr(weight, "local_shards"):
        write_replicated(rows, key_add, weight)
        return
    shards = [(shard.metadata.shard_offsets[0], shard.tensor) for shard in weight.local_shards()]
    if any(tensor.shape[1] != rows.width for _, tensor in shards):
        raise NotImplementedError(f"psd does not support shards that are not {rows.width} wide")
    session = rows.session
    if session.exchange:
        most = session.exchange.gather(torch.tensor(len(shards), device=session.device)).max()
        shards += [(0, torch.empty(0, rows.width))] * (int(most) - len(shards))
    for first, tensor in shards:
        write_rows(rows, first, key_add, tensor, [])
