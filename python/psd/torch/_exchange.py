"""Moves distinct keys to the ranks that own them, rows back, and gradients there again."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from psd import Client

T = TypeVar("T")
STATS = ("collectives", "bytes", "bytes_to_others", "waits")


class Route(NamedTuple):
    owned: Tensor  # the keys that all ranks sent to this one, in the order of the ranks
    sent: list[int]  # keys, by rank
    received: list[int]


def _wire(group: dist.ProcessGroup, device: torch.device) -> torch.device:
    return torch.device("cpu") if "cuda:gloo" in dist.get_backend_config(group) else device


def barrier(group: dist.ProcessGroup, device: torch.device) -> None:
    token = torch.zeros(1, device=_wire(group, device))
    dist.all_reduce(token, group=group)
    token.item()


class Exchange:
    """Every method is collective."""

    def __init__(self, client: Client, group: dist.ProcessGroup) -> None:
        self.client = client
        self.group = group
        self.stats = dict.fromkeys(STATS, 0)
        self._device = torch.device(client.device)
        self._wire = _wire(group, self._device)
        self.routers: dict[str, list[int]] = {}  # idle ones, by table; they end with the client

    def all_to_all(self, data: Tensor, sent: list[int], received: list[int]) -> Tensor:
        data = data.contiguous().to(self._wire)
        result = data.new_empty((sum(received), *data.shape[1:]))
        dist.all_to_all_single(result, data, received, sent, group=self.group)
        item_bytes = data.shape[1:].numel() * data.element_size()
        self.stats["collectives"] += 1
        self.stats["bytes"] += sum(sent) * item_bytes
        self.stats["bytes_to_others"] += (sum(sent) - sent[self.client.rank]) * item_bytes
        return result.to(self._device)

    def gather(self, value: Tensor) -> Tensor:
        """Every rank's scalar."""
        ones = [1] * self.client.ranks
        return self.all_to_all(value.expand(len(ones)), ones, ones)

    def route(self, keys: Tensor, counts: Tensor) -> Callable[[], Route | None]:
        """Queues the exchange of how many of the keys, which are in order of rank, are each rank's.
        The function that it returns waits for that, and sends the keys; its result is None, on
        every rank, if any rank's counts are negative."""
        ones = [1] * self.client.ranks
        counts = torch.stack([counts, self.all_to_all(counts, ones, ones)])
        counts, arrived = counts.to("cpu", non_blocking=True), None
        if keys.is_cuda:
            arrived = torch.cuda.current_stream(self._device).record_event()

        def send_keys() -> Route | None:
            if arrived is not None:
                arrived.synchronize()
                self.stats["waits"] += 1
            sent, received = counts.tolist()
            if min(received) < 0:
                return None
            return Route(self.all_to_all(keys[: sum(sent)], sent, received), sent, received)

        return send_keys

    def reply(self, rows: Tensor, route: Route) -> Tensor:
        """Turns the rows of route.owned into those of the keys that this rank sent."""
        result: Tensor = _Reply.apply(rows, self, route)
        return result

    def barrier(self) -> None:
        barrier(self.group, self._device)

    def on_first_rank(self, action: Callable[[], T]) -> T:
        """Runs once all ranks are here, and gives each its result or its exception."""
        self.barrier()
        outcome: list[Any] = [None, None]
        if self.client.rank == 0:
            try:
                outcome[0] = action()
            except Exception as error:
                outcome[1] = error
        source = dist.get_global_rank(self.group, 0)
        dist.broadcast_object_list(outcome, source, self.group, self._wire)
        if outcome[1]:
            raise outcome[1]
        result: T = outcome[0]
        return result


class _Reply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, exchange: Exchange, route: Route) -> Tensor:
        ctx.exchange, ctx.counts = exchange, (route.sent, route.received)
        return exchange.all_to_all(rows, route.received, route.sent)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.exchange.all_to_all(gradient, *ctx.counts), None, None
