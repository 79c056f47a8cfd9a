"""What psd's modules have in common: their tables, look-ahead and state dicts."""

import hashlib
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from psd import Client, Error, Init, InvalidError
from psd.torch._bags import Bags, version
from psd.torch._import import Array, write_parameter, write_rows
from psd.torch._lookup import Fused, Unfused, look_up
from psd.torch._rows import Rows
from psd.torch._session import session_of


def refuse(**given: object) -> None:
    for name, is_given in given.items():
        if is_given:
            raise NotImplementedError(f"psd does not support {name}")


def _identity(value: object) -> object:
    """Equal for the same object, and for equal views of one tensor that has not changed."""
    if not isinstance(value, Tensor) or value.is_nested or value.layout is not torch.strided:
        return id(value)
    base = value if value._base is None else value._base
    return id(base), value.storage_offset(), value.shape, value.stride(), version(value)


class Announced(NamedTuple):
    """A lookup that was started before the call that it is for."""

    inputs: tuple[Any, ...]  # kept, so that their ids are not reused
    identities: list[object]
    training: bool
    bags: Bags
    lookup: Fused | Unfused

    def unchanged(self) -> bool:
        return self.bags.unchanged() and self.identities == list(map(_identity, self.inputs))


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
        inputs += (None,) * (self._arity - len(inputs))
        bags = self._bags(*inputs)
        lookup = look_up(bags, not self.training)
        return Announced(inputs, list(map(_identity, inputs)), self.training, bags, lookup)

    def _claim(self, inputs: tuple[Any, ...]) -> Fused | Unfused | None:
        identities = list(map(_identity, inputs))
        for place, each in enumerate(self._announced):
            if each.identities[0] == identities[0]:
                # With other weights or in another mode, it has still brought the rows.
                del self._announced[place]
                same = each.identities == identities and each.training == self.training
                learns = any(getattr(value, "requires_grad", False) for value in inputs)
                return each.lookup if same and not learns and each.bags.unchanged() else None
        return None

    def _look_up(self, *inputs: Any) -> Tensor:
        session = self._session
        for rows in self._rows.values():
            self._check_placement(rows.parameter.device, rows.parameter.dtype)
        if session.cuda and torch.cuda.is_current_stream_capturing():
            raise NotImplementedError("psd does not support capture in a CUDA graph")
        session.lookups += 1
        lookup = self._claim(inputs) if self._announced else None
        return (lookup or look_up(self._bags(*inputs), not self.training))()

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

    def _stamp(self, rows: Rows, rows_version: str) -> list[int]:
        parts = sorted(part for part, (owner, _) in self._parts.items() if owner is rows)
        named = repr((rows_version, rows.name, parts)).encode()
        return list(hashlib.blake2b(named, digest_size=16).digest())

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Saves only a stamp, by which loading can tell whether it meets the same rows."""
        for parameter, rows in self._rows.items():
            stamp = self._stamp(rows, self._session.versions[0])
            destination[prefix + parameter] = torch.tensor(stamp, dtype=torch.uint8, device="cpu")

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
            if parameter in given:
                stamps = [self._stamp(rows, each) for each in self._session.versions]
                if given[parameter].tolist() not in stamps:
                    error_msgs.append(
                        f'"{prefix}{parameter}" was saved with other rows than table "{rows.name}" '
                        "has now. A state dict holds no rows: keep it with them by psd.torch.save "
                        "and psd.torch.load, or delete this key and load with strict=False"
                    )
                continue
            parts = [part for part, (owner, _) in self._parts.items() if owner is rows]
            if given.keys().isdisjoint(parts):
                missing_keys.append(prefix + parameter)
                continue
            for part in parts:
                if part in given:
                    self._load_parameter(part, given[part])
                else:
                    missing_keys.append(prefix + part)
