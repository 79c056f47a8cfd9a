"""From bags to outputs. Making a lookup starts to fetch its rows, and calling it reads them."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from psd import InvalidError
from psd._abi import lib
from psd.torch._bags import BAD_OFFSETS, Bags, Layout, Pooling


class Ticket:
    """A psd_ticket, released when the last graph or held gradient that refers to it goes."""

    __slots__ = ("_open_in", "_table", "bags", "evaluate", "layout", "number")

    def __init__(self, layout: Layout, bags: Bags, evaluate: bool) -> None:
        self.layout, self.bags, self.evaluate = layout, bags, evaluate
        self.number = 0
        self._prefetch()

    def _prefetch(self) -> None:
        rows = self.layout.rows
        table = self._table = rows.table
        bags, number = self.bags.pack(self.evaluate), ctypes.c_uint64()
        stream = rows.session.stream()
        try:
            table._call(
                lib.psd_python_prefetch, self.layout.address, bags, stream, ctypes.byref(number)
            )
        finally:
            self.number, self._open_in = number.value, table._tickets
            if self.number:
                self._open_in.add(self.number)

    def reopened(self) -> int:
        """The number, after a new prefetch if a step or a restore has ended the ticket."""
        if self.number not in self._open_in:
            self.bags.check_unchanged()
            self._prefetch()
        return self.number

    def pull(self, output: Tensor, stream: int) -> None:
        number, data, stride = self.reopened(), output.data_ptr(), self.bags.shape[-1]
        self._table._call(lib.psd_python_pull, number, self.layout.address, data, stride, stream)

    def pushed(self) -> None:
        self._open_in.discard(self.number)

    def release(self) -> None:
        if self.number:
            self._table._release(self._open_in, self.number)

    __del__ = release


def _pull(tickets: list[Ticket]) -> Tensor:
    rows = tickets[0].layout.rows
    output, stream = rows.new_empty(tickets[0].bags.shape), rows.session.stream()
    for ticket in tickets:
        ticket.pull(output, stream)
    return output


class _Pull(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tickets: list[Ticket], *parameters: Tensor) -> Tensor:
        ctx.tickets = [t for t in tickets if t.layout.rows.parameter.requires_grad]
        return _pull(tickets)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *[ticket.layout.rows.hold(ticket, gradient) for ticket in ctx.tickets]


class Fused:
    """The library pools, and will sum the gradients."""

    def __init__(self, bags: Bags, evaluate: bool) -> None:
        self._tickets = [Ticket(layout, bags, evaluate) for layout in bags.layouts]

    def __call__(self) -> Tensor:
        parameters = [p for t in self._tickets if (p := t.layout.rows.parameter).requires_grad]
        if parameters and torch.is_grad_enabled():
            output: Tensor = _Pull.apply(self._tickets, *parameters)
            return output
        return _pull(self._tickets)


class _Distinct:
    """The rows of one table's distinct keys, from whichever rank owns them, pooled by torch."""

    def __init__(self, layout: Layout, bags: Bags, evaluate: bool) -> None:
        session = layout.rows.session
        self._exchange = session.exchange
        self._pooling = pooling = Pooling(layout, bags)
        if self._exchange:
            route = self._exchange.route(pooling.keys, pooling.valid, session.stream())
            if route is None:
                raise InvalidError(f"on every rank, {BAD_OFFSETS}")
            self._route, keys, self._inverse = route, route.owned, route.inverse
        elif pooling.valid:
            keys, self._inverse = pooling.keys.unique(return_inverse=True)
        else:
            raise InvalidError(BAD_OFFSETS)
        self._rows = Fused(layout.rows.unpooled(keys), evaluate)

    def __call__(self) -> Tensor:
        rows = self._rows()
        if self._exchange:
            rows = self._exchange.reply(rows, self._route)
        return self._pooling(rows, self._inverse)


class Unfused:
    def __init__(self, bags: Bags, evaluate: bool) -> None:
        self._bags = bags
        self._parts = [_Distinct(layout, bags, evaluate) for layout in bags.layouts]

    def __call__(self) -> Tensor:
        parts = [part() for part in self._parts]
        if len(parts) == 1:
            return parts[0].view(self._bags.shape)
        output = parts[0].new_empty(self._bags.shape)
        for layout, part in zip(self._bags.layouts, parts, strict=True):
            output.index_copy_(1, layout.columns, part)
        return output


def look_up(bags: Bags, evaluate: bool) -> Fused | Unfused:
    layout = bags.layouts[0]
    learns_weights = bags.weights is not None and bags.weights.requires_grad
    if layout.rows.session.exchange or learns_weights or "max" in layout.modes:
        return Unfused(bags, evaluate)
    return Fused(bags, evaluate)
