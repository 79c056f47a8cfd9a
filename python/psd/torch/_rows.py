"""A table as autograd and optimizers see it.

The rows are in no tensor. The model gets an empty parameter in their place, which lets freezing,
zero_grad and DDP work unchanged. An optimizer gets a probe, which lets GradScaler work.
"""

import dataclasses
import hashlib
import operator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from psd import Error, Init, InvalidError, NotFoundError, Table, TableSpec, _abi
from psd._abi import lib
from psd.torch._bags import Bags, Layout, Slot, side_by_side
from psd.torch._fused import Ticket
from psd.torch._pooling import Pooling
from psd.torch._session import Session

_PROBE = 2.0**-40  # too small to disturb a norm that includes it
_stored_gradient = Tensor.grad.__get__  # type: ignore[union-attr]
_is_evaluation = operator.attrgetter("evaluate")


def hash_name(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little")


def rows_of(parameter: Tensor) -> "Rows | None":
    return getattr(parameter, "_psd_rows", None)


class _Empty(nn.Parameter):
    """Module.zero_grad(set_to_none=False) leaves no trace on an empty gradient. So Python always
    gets one whose zero_ tells the rows, even where DDP has put in its own."""

    _psd_rows: "Rows"

    @property
    def grad(self) -> Tensor | None:
        return None if _stored_gradient(self) is None else self._psd_rows._nothing

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        Tensor.grad.__set__(self, value)  # type: ignore[union-attr]


class _Probe(nn.Parameter):
    """Its gradient, made only if asked for, is [_PROBE, 0], or [_PROBE, NaN] if a held gradient is
    not finite. Whatever the first number is then multiplied by, the held gradients are too."""

    _psd_rows: "Rows"

    @property
    def grad(self) -> Tensor | None:
        return self._psd_rows.probe_gradient()

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is not None:
            raise NotImplementedError("psd does not support assigning the gradient of rows")
        self._psd_rows.clear()


# A gradient of [bags, columns], with adjacent columns; its version; the stream that made it.
_Held = tuple[Tensor, int, int]


class Rows:
    def __init__(
        self, session: Session, name: str, width: int, default_init: Init, given: dict[str, Any]
    ) -> None:
        self.session, self.name, self.width = session, name, width
        self.given = given  # fields of TableSpec; the others are adopted from a table that exists
        self.padding_key: int | None = given["padding_key"]
        self.optimizer: dict[str, Any] = {}  # TableSpec's optimizer and settings, once it has one
        self._default = TableSpec(width, init=default_init, seed=hash_name(name))
        self.spec(None)._to_c()
        self._table: Table | None = None
        self.imported = False  # an existing model's rows were written
        self.lost = False  # and a load then took them away
        self._unpooled = [Layout(self, [Slot()])]

        with torch.inference_mode(False):
            self._nothing = torch.empty(0, dtype=torch.float32, device=session.device)
            self.parameter = _Empty(self._nothing.clone(), not session.client.read_only)
            self.probe = _Probe(self._nothing.new_zeros(2, dtype=torch.float64))
        self.new_empty = self._nothing.new_empty
        self.parameter._psd_rows = self.probe._psd_rows = self
        vars(self._nothing)["zero_"] = self.clear

        self.held: dict[Ticket, _Held] = {}
        self._held_at = 0  # session.lookups
        self._scale = 1.0  # of the held gradients, besides the probe's and the mean over ranks
        self._probe_gradient: Tensor | None = None

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f'psd does not support copying or pickling a module: the rows of "{self.name}" would '
            "be left behind. Use psd.torch.save, or make a second module with the same name"
        )

    def unpooled(self, keys: Tensor) -> Bags:
        return Bags(self._unpooled, keys, keys.numel(), (*keys.shape, self.width))

    # ---- The table ----

    def spec(self, stored: TableSpec | None) -> TableSpec:
        fields = {"width": self.width, **self.given, **self.optimizer}
        return dataclasses.replace(stored or self._default, **fields)

    def stored(self) -> Table | None:
        try:
            return self.session.client.table(self.name)
        except NotFoundError:
            if self.session.client.read_only:
                raise
            return None

    @property
    def table(self) -> Table:
        if self._table is None or self._table._handle is None:
            stored = self.stored()
            self._table = self.session.client.table(
                self.name, self.spec(stored.spec if stored else None)
            )
        return self._table

    # ---- Gradients ----

    def clear(self) -> None:
        self.held, self._scale, self._probe_gradient = {}, 1.0, None

    def hold(self, ticket: Ticket, gradient: Tensor) -> Tensor | None:
        """Keeps a gradient until the step. The empty parameter gets one only for its hooks."""
        if not self.optimizer:
            raise InvalidError(
                f'a gradient reached table "{self.name}", which has no optimizer: give the module '
                "to one of psd.torch's optimizers, or freeze it with requires_grad_(False)"
            )
        if _stored_gradient(self.parameter) is None:
            self.clear()
            self.parameter.grad = self._nothing
        elif self.held and self.scale() != 1:
            self._multiply()
        if gradient.requires_grad:
            gradient = gradient.detach()
        gradient = side_by_side(gradient)
        if ticket in self.held:
            gradient = self._gradients()[ticket] + gradient
        self.held[ticket] = self._keep(gradient)
        self._held_at = self.session.lookups
        hooked = self.parameter._post_accumulate_grad_hooks or self.parameter._backward_hooks
        return self._nothing if hooked else None

    def _keep(self, gradient: Tensor) -> _Held:
        return gradient, gradient._version, self.session.stream()

    def _gradients(self) -> dict[Ticket, Tensor]:
        """The held gradients, safe to use on the current stream."""
        gradients, current = {}, self.session.stream()
        for ticket, (gradient, version, stream) in self.held.items():
            if gradient._version != version:
                raise InvalidError(
                    f'a gradient of table "{self.name}" was changed in place before the step'
                )
            if stream != current:
                self.session.take_over(gradient, stream)
            gradients[ticket] = gradient
        return gradients

    def has_gradient(self) -> bool:
        if self.held and _stored_gradient(self.parameter) is None:
            if self._held_at == self.session.lookups:
                raise InvalidError(
                    f'the gradients of table "{self.name}" were cleared between backward and step, '
                    "by the zero_grad of the model or of another optimizer: step all optimizers "
                    "before clearing any, or skip a step with this optimizer's own zero_grad"
                )
            self.clear()
        return bool(self.held)

    def probe_gradient(self) -> Tensor | None:
        if not self.has_gradient():
            return None
        if self._probe_gradient is None:
            ends = [end for g in self._gradients().values() if g.numel() for end in g.aminmax()]
            flag = (torch.stack(ends) * 0 if ends else self._nothing).sum()
            if self.session.exchange:
                flag = self.session.exchange.gather(flag).sum()
            self._probe_gradient = torch.stack([torch.full_like(flag, _PROBE), flag]).double()
        return self._probe_gradient

    def scale(self, factor: float = 1.0) -> float:
        """Multiplies the held gradients, lazily, and returns all that they are multiplied by."""
        if self._probe_gradient is not None:
            factor *= self._probe_gradient[0].item() / _PROBE
            self._probe_gradient = None
        self._scale *= factor
        return self._scale

    def _multiply(self) -> None:
        scale = self.scale()
        self.held = {t: self._keep(g * scale) for t, g in self._gradients().items()}
        self._scale = 1.0

    def summed(self) -> tuple[Tensor, Tensor]:
        """The distinct keys, and the sum of each one's held gradients, not yet scaled."""
        gradients = self._gradients()
        for ticket in gradients:
            ticket.bags.check_unchanged()
        poolings = [Pooling(ticket.layout, ticket.bags) for ticket in gradients]
        keys, inverse = torch.cat([p.keys for p in poolings]).unique(return_inverse=True)
        indexes = inverse.split([len(pooling.keys) for pooling in poolings])
        with torch.enable_grad():
            rows = self._nothing.new_zeros(len(keys), self.width).requires_grad_()
            outputs = [pool(rows, index) for pool, index in zip(poolings, indexes, strict=True)]
        own_columns = [
            gradient if gradient.shape == output.shape else gradient[:, ticket.layout.columns]
            for (ticket, gradient), output in zip(gradients.items(), outputs, strict=True)
        ]
        return keys, torch.autograd.grad(outputs, rows, own_columns)[0]

    def ready_to_push(self) -> bool:
        if self.has_gradient() and any(map(_is_evaluation, self.held)):
            raise InvalidError(
                f'table "{self.name}" has a gradient from eval() mode, which never changes rows: '
                "call train() on the module, or freeze it with requires_grad_(False)"
            )
        return bool(self.held)

    def push(self, c_optimizer: bytes) -> None:
        if len(self.held) > 1 and sum(len(t.layout.slots) for t in self.held) > _abi.MAX_SLOTS:
            keys, summed = self.summed()
            self.held = {Ticket(self._unpooled[0], self.unpooled(keys), False): self._keep(summed)}
        if not 1e-30 < abs(self.scale()) < 1e30:  # the library's scale is a float, and never 0
            self._multiply()
        parts = [
            _abi.GRADIENT.pack(
                ticket.reopened(), ticket.layout.address, g.data_ptr(), g.stride()[0]
            )
            for ticket, g in self._gradients().items()
        ]
        session, table = self.session, self.table._handle
        scale, stream = self._scale / session.client.ranks, session.stream()
        session.client._note_change(self.name)
        was_mid_step, session.mid_step = session.mid_step, True
        try:
            session.call(
                lib.psd_python_push, table, c_optimizer, b"".join(parts), len(parts), scale, stream
            )
        except Error:  # it has changed nothing
            session.mid_step = was_mid_step
            raise
        for ticket in self.held:
            ticket.open_in.discard(ticket.number)
        self.clear()
