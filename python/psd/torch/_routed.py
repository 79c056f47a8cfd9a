"""Lookups whose rows come from the ranks that own them. Every method is collective."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from psd import InvalidError
from psd._abi import lib
from psd.torch._bags import BAD_OFFSETS, Bags, Layout, side_by_side
from psd.torch._exchange import Exchange, Route
from psd.torch._fused import Fused

_MOST_IDLE = 16  # routers of one table
_ROW_UNIT = 4  # floats, in which a router's rows lie


class _Router:
    """A psd_router with one table's part of a batch. It is idle again once no graph needs it."""

    def __init__(self, layout: Layout, exchange: Exchange) -> None:
        self._handle = 0
        self._layout, self._exchange, self._home = layout, exchange, exchange.routers
        rows = layout.rows
        self._idle = self._home.setdefault(rows.name, [])
        while len(self._idle) > _MOST_IDLE:
            rows.session.call(lib.psd_router_close, self._idle.pop())
        if not self._idle:
            handle = ctypes.c_void_p()
            rows.table._call(lib.psd_router_open, ctypes.byref(handle))
            self._idle.append(handle.value or 0)
        self._handle = self._idle.pop(0)

    def __del__(self) -> None:
        if self._handle:
            self._idle.append(self._handle)

    @property
    def ended(self) -> bool:
        return self._home is not self._exchange.routers

    def _call(self, function: Any, *arguments: Any) -> None:
        if self.ended:
            raise InvalidError("psd.torch.load came between this lookup and its backward")
        session = self._layout.rows.session
        session.call(function, self._handle, self._layout.address, *arguments, session.stream())

    def plan(self, bags: Bags, evaluate: bool) -> tuple[Tensor, Tensor]:
        """Room that begins with the distinct keys, by owner; and the owners' counts."""
        room = bags.ids.numel() * max(self._layout.key_uses, 1)
        keys = bags.ids.new_empty(room, dtype=torch.int64)
        counts = keys.new_empty(self._exchange.client.ranks)
        self._call(
            lib.psd_python_router_plan, bags.pack(evaluate), keys.data_ptr(), counts.data_ptr()
        )
        return keys, counts

    def run(self, rows: Tensor, data: Tensor, stride: int, *, sums: bool) -> None:
        """Pools `rows` into `data`, or overwrites them with the sums of its gradients."""
        matrices = rows.data_ptr(), rows.shape[1], data.data_ptr(), stride
        self._call(lib.psd_python_router_pass, *matrices, sums)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, routers: list[_Router], shape: tuple[int, ...], evaluate: bool, *tables: Tensor
    ) -> Tensor:
        ctx.routers, ctx.evaluate = routers, evaluate
        ctx.shapes = [rows.shape for rows in tables]
        output = tables[0].new_empty(shape)
        for router, rows in zip(routers, tables, strict=True):
            router.run(rows, output, shape[-1], sums=False)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradient = side_by_side(gradient)
        results: list[Tensor | None] = []
        for router, shape, needed in zip(
            ctx.routers, ctx.shapes, ctx.needs_input_grad[3:], strict=True
        ):
            sums = gradient.new_empty(shape) if needed else None
            if sums is not None and ctx.evaluate:  # the owners refuse to step with it
                sums.zero_()
            elif sums is not None:
                router.run(sums, gradient, gradient.stride(0), sums=True)
            results.append(sums)
        return None, None, None, *results


class Routed:
    """The library pools and sums here, around an unpooled lookup on each owner. If `valid` is false
    on any rank, all of them fail as for bad offsets."""

    def __init__(
        self, bags: Bags, evaluate: bool, exchange: Exchange, valid: Tensor | None = None
    ) -> None:
        self._bags, self._evaluate, self._exchange, self._valid = bags, evaluate, exchange, valid
        self._plan()

    def _plan(self) -> None:
        self._routers = [_Router(layout, self._exchange) for layout in self._bags.layouts]
        self._senders: list[Callable[[], Route | None]] = []
        self._owners: list[tuple[Route, Fused]] = []
        for router in self._routers:
            keys, counts = router.plan(self._bags, self._evaluate)
            if self._valid is not None:
                counts.masked_fill_(~self._valid, -1)
            self._senders.append(self._exchange.route(keys, counts))

    def send_keys(self) -> None:
        """Rows are fetched only after this, which waits for the device."""
        if self._routers[0].ended:
            self._plan()
        senders, self._senders = self._senders, []
        for layout, send in zip(self._bags.layouts, senders, strict=False):
            if route := send():
                lookup = Fused(layout.rows.unpooled(route.owned), self._evaluate)
                self._owners.append((route, lookup))

    def read(self) -> Tensor:
        self.send_keys()
        if len(self._owners) < len(self._routers):
            raise InvalidError(f"on every rank, {BAD_OFFSETS}")
        tables = []
        for route, lookup in self._owners:
            rows = self._exchange.reply(lookup.read(), route)
            padding = -rows.shape[1] % _ROW_UNIT
            tables.append(functional.pad(rows, (0, padding)) if padding else rows)
        output: Tensor = _Pool.apply(self._routers, self._bags.shape, self._evaluate, *tables)
        return output
