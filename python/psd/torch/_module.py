"""What psd's modules have in common: their tables, look-ahead and state dicts."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from psd import Client, Error, Init, InvalidError
from psd.torch._bags import Bags
from psd.torch._import import Array, write_parameter, write_rows
from psd.torch._lookup import Lookup, look_up
from psd.torch._rows import Rows
from psd.torch._session import session_of


def refuse(**given: object) -> None:
    for name, is_given in given.items():
        if is_given:
            raise NotImplementedError(f"psd does not support {name}")


def _same(a: object, b: object) -> bool:
    """Whether they are one object, or equal views of one tensor."""
    if a is b or not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return a is b
    return (
        (a if a._base is None else a._base) is (b if b._base is None else b._base)
        and (a.storage_offset(), a.shape, a.dtype) == (b.storage_offset(), b.shape, b.dtype)
        and a.stride() == b.stride()
    )


class Announced:
    """A lookup that was started before the call that it is for."""

    __slots__ = ("bags", "inputs", "lookup", "training")

    def __init__(self, inputs: tuple[Any, ...], bags: Bags, training: bool) -> None:
        self.inputs, self.bags, self.training = inputs, bags, training
        bags.watch(inputs)
        self.lookup = look_up(bags, not training)

    def serves(self, inputs: tuple[Any, ...], training: bool) -> bool:
        weights = self.bags.weights
        if weights is not None and any(getattr(t, "requires_grad", 0) for t in (weights, *inputs)):
            return False
        if training != self.training:
            return False
        same = all(map(operator.is_, inputs, self.inputs)) or all(map(_same, inputs, self.inputs))
        return same and self.bags.unchanged()


class Module(nn.Module):
    _arity = 1  # of forward

    def __init__(
        self, kind: str, client: Client | None, name: str | None, device: Any, dtype: Any
    ) -> None:
        super().__init__()
        self._session = session = session_of(client)
        self._check_placement(torch.device(device or session.device), dtype or torch.float32)
        if name is None:
            name, session.unnamed = f"{kind}{session.unnamed}", session.unnamed + 1
        self.name = name
        self._rows: dict[str, Rows] = {}  # by the name of their parameter
        self._parts: dict[str, tuple[Rows, int]] = {}  # the key_add of each namesake's weight
        self._announced: list[Announced] = []

    def _check_placement(self, device: torch.device, dtype: torch.dtype) -> None:
        ours = self._session.device
        if device != ours and (
            device.type != ours.type or (ours.index is not None and device.index is not None)
        ):
            raise InvalidError(
                f"the module is on {device}, but its client is on {ours}: pass the device to "
                "psd.torch.connect"
            )
        if dtype is not torch.float32:
            raise NotImplementedError(f"psd does not support dtype {dtype}: rows are float32")

    def _add_rows(
        self, parameter: str, table: str, width: int, default_init: Init, **given: Any
    ) -> Rows:
        """Modules that name the same table share its parameter, like tied weights."""
        given = {k: v for k, v in given.items() if v is not None or k == "padding_key"}
        rows = self._session.rows.get(table)
        if rows is None:
            rows = self._session.rows[table] = Rows(
                self._session, table, width, default_init, given
            )
        elif rows.width != width or not given.items() <= rows.given.items():
            raise Error(
                f'another module has table "{table}" with width {rows.width} and {rows.given}, '
                f"not width {width} and {given}",
                "EMISMATCH",
            )
        self._rows[parameter] = rows
        self.register_parameter(parameter, rows.parameter)
        return rows

    # ---- Lookups ----

    def _bags(self, *inputs: Any) -> Bags:
        raise NotImplementedError

    def _announce(self, *inputs: Any) -> Announced:
        if len(inputs) < self._arity:
            inputs += (None,) * (self._arity - len(inputs))
        return Announced(inputs, self._bags(*inputs), self.training)

    def _claim(self, inputs: tuple[Any, ...]) -> Lookup | None:
        for each in self._announced:
            if inputs[0] is each.inputs[0] or _same(inputs[0], each.inputs[0]):
                # With other weights or in another mode, it has still brought the rows.
                self._announced.remove(each)
                return each.lookup if each.serves(inputs, self.training) else None
        return None

    def _look_up(self, *inputs: Any) -> Tensor:
        session = self._session
        for rows in self._rows.values():
            parameter = rows.parameter
            if parameter.device != session.device or parameter.dtype is not torch.float32:
                self._check_placement(parameter.device, parameter.dtype)
            if rows.lost:
                raise InvalidError(
                    f'the checkpoint lacks table "{rows.name}", so loading it removed the rows '
                    "that were written there before: write them after psd.torch.load"
                )
        session.lookups += 1
        lookup = self._claim(inputs) if self._announced else None
        return (lookup or look_up(self._bags(*inputs), not self.training)).read()

    # ---- Existing weights and state dicts ----

    def _load_rows(
        self,
        part: str,
        weight: Array,
        ids: Array | int,
        state: Array | Sequence[Array],
        steps: int | None,
    ) -> None:
        rows, key_add = self._parts[part]
        ids = ids if getattr(ids, "ndim", 0) else operator.index(ids)
        write_rows(rows, ids, key_add, weight, state if isinstance(state, Sequence) else [state])
        if steps is not None:
            rows.table.pushes = int(steps)

    def _load_parameter(self, part: str, weight: Any) -> None:
        write_parameter(*self._parts[part], weight)

    def _parts_in(self, rows: Rows) -> list[str]:
        return sorted(part for part, (owner, _) in self._parts.items() if owner is rows)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for parameter, rows in self._rows.items():
            destination[prefix + parameter] = self._session.stamps.make(
                rows.name, self._parts_in(rows)
            )

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: object,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        given = {k[len(prefix) :]: v for k, v in state_dict.items() if k.startswith(prefix)}
        unexpected_keys += [prefix + key for key in given.keys() - self._rows - self._parts.keys()]
        for parameter, rows in self._rows.items():
            parts = self._parts_in(rows)
            if parameter in given:
                if not self._session.stamps.matches(given[parameter], rows.name, parts):
                    error_msgs.append(
                        f'"{prefix}{parameter}" was saved with other rows than table "{rows.name}" '
                        "has now. A state dict holds no rows: keep it with them by psd.torch.save "
                        "and psd.torch.load, or delete this key and load with strict=False"
                    )
                continue
            if given.keys().isdisjoint(parts):
                missing_keys.append(prefix + parameter)
                continue
            for part in parts:
                if part in given:
                    self._load_parameter(part, given[part])
                else:
                    missing_keys.append(prefix + part)
