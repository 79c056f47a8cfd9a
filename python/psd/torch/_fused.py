"""Lookups in the library's kernels. Making one starts to fetch its rows, and read() gives them."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from psd._abi import lib
from psd.torch._bags import Bags, Layout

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

    def send_keys(self) -> None:
        """No other rank needs them."""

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
