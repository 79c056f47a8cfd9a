"""Chooses how to look bags up, and has the ways that pool in torch."""

from collections.abc import Callable

from torch import Tensor
from torch._C import _are_functorch_transforms_active

from psd import InvalidError
from psd.torch._bags import BAD_OFFSETS, Bags, Layout
from psd.torch._exchange import Exchange, Route
from psd.torch._fused import Fused
from psd.torch._pooling import Pooling


class _Distinct:
    """The rows of one table's distinct keys, pooled by torch."""

    def __init__(self, layout: Layout, bags: Bags, evaluate: bool) -> None:
        self._pooling = Pooling(layout, bags)
        if not self._pooling.valid:
            raise InvalidError(BAD_OFFSETS)
        keys, self._inverse = self._pooling.keys.unique(return_inverse=True)
        self._rows = Fused(layout.rows.unpooled(keys), evaluate)

    def read(self) -> Tensor:
        return self._pooling(self._rows.read(), self._inverse)


class _Exchanged:
    """The same, with the rows from whichever rank owns them. Every method is collective."""

    def __init__(self, layout: Layout, bags: Bags, evaluate: bool, exchange: Exchange) -> None:
        self._table, self._evaluate, self._exchange = layout.rows, evaluate, exchange
        self._pooling = pooling = Pooling(layout, bags)
        self._send_keys: Callable[[], Route | None] | None = exchange.route(
            pooling.keys, pooling.valid, layout.rows.session.stream()
        )
        self._started: tuple[Route, Fused] | None = None

    def send_keys(self) -> None:
        send_keys, self._send_keys = self._send_keys, None
        if send_keys and (route := send_keys()):
            self._started = route, Fused(self._table.unpooled(route.owned), self._evaluate)

    def read(self) -> Tensor:
        if not self._started:
            raise InvalidError(f"on every rank, {BAD_OFFSETS}")
        route, rows = self._started
        return self._pooling(self._exchange.reply(rows.read(), route), route.inverse)


class Unfused:
    def __init__(self, bags: Bags, evaluate: bool) -> None:
        self._bags, exchange = bags, bags.layouts[0].rows.session.exchange
        self._parts = [
            _Exchanged(each, bags, evaluate, exchange)
            if exchange
            else _Distinct(each, bags, evaluate)
            for each in bags.layouts
        ]

    def send_keys(self) -> None:
        """Between ranks, rows are fetched only after this, which waits for the device."""
        for part in self._parts:
            if isinstance(part, _Exchanged):
                part.send_keys()

    def read(self) -> Tensor:
        self.send_keys()
        parts = [part.read() for part in self._parts]
        if len(parts) == 1:
            return parts[0].view(self._bags.shape)
        output = parts[0].new_empty(self._bags.shape)
        for layout, part in zip(self._bags.layouts, parts, strict=True):
            output.index_copy_(1, layout.columns, part)
        return output


def look_up(bags: Bags, evaluate: bool) -> Fused | Unfused:
    if _are_functorch_transforms_active():
        raise NotImplementedError("psd does not support torch.func's transforms")
    layout = bags.layouts[0]
    learns_weights = bags.weights is not None and bags.weights.requires_grad
    if layout.rows.session.exchange or learns_weights or "max" in layout.modes:
        return Unfused(bags, evaluate)
    return Fused(bags, evaluate)
