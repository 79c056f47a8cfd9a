"""Chooses how to look bags up, and has the way that pools in torch."""

from torch import Tensor
from torch._C import _are_functorch_transforms_active

from psd import InvalidError
from psd.torch._bags import BAD_OFFSETS, Bags
from psd.torch._fused import Fused
from psd.torch._pooling import Pooling
from psd.torch._routed import Routed


class Unfused:
    """The rows of each table's distinct keys, pooled by torch."""

    def __init__(self, bags: Bags, evaluate: bool) -> None:
        self._bags, exchange = bags, bags.layouts[0].rows.session.exchange
        self._parts: list[tuple[Pooling, Fused | Routed, Tensor]] = []
        for layout in bags.layouts:
            pooling = Pooling(layout, bags)
            if not exchange and not pooling.valid:
                raise InvalidError(BAD_OFFSETS)
            keys, inverse = pooling.keys.unique(return_inverse=True)
            distinct = layout.rows.unpooled(keys)
            lookup = (
                Routed(distinct, evaluate, exchange, pooling.valid)
                if exchange
                else Fused(distinct, evaluate)
            )
            self._parts.append((pooling, lookup, inverse))

    def send_keys(self) -> None:
        for _, lookup, _ in self._parts:
            lookup.send_keys()

    def read(self) -> Tensor:
        self.send_keys()
        parts = [pool(lookup.read(), inverse) for pool, lookup, inverse in self._parts]
        if len(parts) == 1:
            return parts[0].view(self._bags.shape)
        output = parts[0].new_empty(self._bags.shape)
        for layout, part in zip(self._bags.layouts, parts, strict=True):
            output.index_copy_(1, layout.columns, part)
        return output


Lookup = Fused | Routed | Unfused


def look_up(bags: Bags, evaluate: bool) -> Lookup:
    if _are_functorch_transforms_active():
        raise NotImplementedError("psd does not support torch.func's transforms")
    layout = bags.layouts[0]
    learns_weights = bags.weights is not None and bags.weights.requires_grad
    if learns_weights or "max" in layout.modes:
        return Unfused(bags, evaluate)
    exchange = layout.rows.session.exchange
    return Routed(bags, evaluate, exchange) if exchange else Fused(bags, evaluate)
