"""From bags to outputs. Making a lookup starts to fetch its rows, and read() gives them."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active

from psd import InvalidError
from psd._abi import lib
from psd.torch._bags import BAD_OFFSETS, Bags, Layout, Pooling
from psd.torch._exchange import Exchange, Route

_Number = ctypes.c_uint64 * 1


class Ticket:
    """A psd_ticket, released when the last graph or held gradient that refers to it goes."""

    __slots__ = ("_table", "bags", "evaluate", "layout", "number", "open_in")

    def __init__(self, layout: Layout, bags: Bags, evaluate: bool) -> None:
        self.layout, self.bags, self.evaluate = layout, bags, evaluate
        self.number = 0
        self._prefetch()

    def _prefetch(self) -> None:
        rows = self.layout.rows
        table = self._table = rows.table
        bags, stream, number = self.bags.pack(self.evaluate), rows.session.stream(), _Number()
        try:
            rows.session.call(
                lib.psd_python_prefetch, table._handle, self.layout.address, bags, stream, number
            )
        finally:
            self.number, self.open_in = number[0], table._tickets
            if self.number:
                self.open_in.add(self.number)

    def reopened(self) -> int:
        """The number, after a new prefetch if a step or a restore has ended the ticket."""
        if self.number not in self.open_in:
            self.bags.check_unchanged()
            self._prefetch()
        return self.number

    def __del__(self) -> None:
        if self.number and self.number in self.open_in:
            self._table._release(self.open_in, self.number)


def _pull(tickets: list[Ticket]) -> Tensor:
    rows, shape = tickets[0].layout.rows, tickets[0].bags.shape
    output: Tensor = rows.new_empty(*shape)
    data, stream = output.data_ptr(), rows.session.stream()
    for ticket in tickets:
        number, layout, table = ticket.reopened(), ticket.layout.address, ticket._table._handle
        rows.session.call(lib.psd_python_pull, table, number, layout, data, shape[-1], stream)
    return output


class _Pull(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tickets: tuple[list[Ticket], list[Ticket]], *parameters: Tensor) -> Any:
        every, ctx.learning = tickets
        return _pull(every)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *[ticket.layout.rows.hold(ticket, gradient) for ticket in ctx.learning]


# Function.apply spends a third of its time on torch.func's transforms, which psd refuses.
_apply_pull = super(torch.autograd.Function, _Pull).apply  # type: ignore[misc]


class Fused:
    """The library pools, and will sum the gradients."""

    __slots__ = ("_tickets",)

    def __init__(self, bags: Bags, evaluate: bool) -> None:
        self._tickets = [Ticket(layout, bags, evaluate) for layout in bags.layouts]

    def read(self) -> Tensor:
        learning, parameters = [], []
        if torch.is_grad_enabled():
            for ticket in self._tickets:
                if (parameter := ticket.layout.rows.parameter).requires_grad:
                    learning.append(ticket)
                    parameters.append(parameter)
        if not learning:
            return _pull(self._tickets)
        output: Tensor = _apply_pull((self._tickets, learning), *parameters)
        return output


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
