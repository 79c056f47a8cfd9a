"""Writes the weights and optimizer state of an existing model into a table, in chunks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from psd import InvalidError
from psd.torch._bags import signed
from psd.torch._rows import Rows

_CHUNK_BYTES = 32 << 20

Array = Tensor | NDArray[Any]


def _chunk(array: Array, start: int, stop: int) -> Tensor:
    part = array[start:stop]
    return part.detach().cpu() if isinstance(part, Tensor) else torch.tensor(np.array(part))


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
    size = max(1, _CHUNK_BYTES // (4 * sum(widths) + 8))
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
        values = torch.cat(
            [
                _chunk(array, start, stop).float().reshape(stop - start, width)
                for array, width in zip(arrays, widths, strict=True)
            ],
            dim=1,
        )
        if rows.padding_key is not None:
            stored = keys != signed(rows.padding_key)
            keys, values = keys[stored], values[stored]
        if exchange:
            valid = torch.tensor(True, device=device)
            route = exchange.route(keys.to(device), valid, rows.session.stream())()
            assert route
            ordered = values.new_empty(sum(route.sent), values.shape[1])
            ordered[route.inverse.cpu()] = values
            keys = route.owned.cpu()
            values = exchange.all_to_all(ordered, route.sent, route.received).cpu()
        if weight is not None:
            weights = values[:, : rows.width].numpy()
        elif table.contains(keys).all():
            weights = table.get(keys)
        else:
            raise InvalidError(f'load the weights of "{rows.name}" before its optimizer state')
        table.set(keys.numpy(), weights, values[:, -state_width:].numpy() if state else None)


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
