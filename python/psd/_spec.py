"""What the servers record about a table, to and from its C form."""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from psd import _abi


class Init(NamedTuple):
    """The weights of a row before its first update. See constant, uniform and normal."""

    kind: str
    a: float
    b: float


def constant(value: float) -> Init:
    return Init("constant", value, 0.0)


def uniform(low: float, high: float) -> Init:
    return Init("uniform", low, high)


def normal(mean: float = 0.0, std: float = 1.0) -> Init:
    return Init("normal", mean, std)


def c_optimizer(kind: str, settings: Mapping[str, float]) -> Any:
    optimizer = _abi.Optimizer()
    number = _abi.choice("the optimizer", kind, _abi.OPTIMIZERS)
    _abi.lib.psd_optimizer_defaults(number, ctypes.byref(optimizer))
    for name, value in settings.items():
        _abi.choice("an optimizer setting", name, _abi.SETTINGS)
        setattr(optimizer, name, value)
    return optimizer


@dataclass(frozen=True)
class TableSpec:
    """`settings` overrides the optimizer's defaults, by the member names of psd_optimizer."""

    width: int
    optimizer: str = "sgd"
    settings: Mapping[str, float] = field(default_factory=dict)
    init: Init = field(default_factory=normal)
    seed: int = 0
    padding_key: int | None = None
    admit_after: int = 1

    def _to_c(self) -> Any:
        if not isinstance(self.init, Init):
            raise TypeError("init must come from psd.constant, psd.uniform or psd.normal")
        kind = _abi.choice("the initializer", self.init.kind, _abi.INITIALIZERS)
        return _abi.TableSpec(
            size=ctypes.sizeof(_abi.TableSpec),
            width=_abi.unsigned("the width", self.width, 32),
            optimizer=c_optimizer(self.optimizer, self.settings),
            initializer=_abi.Initializer(kind, self.init.a, self.init.b),
            seed=_abi.unsigned("the seed", self.seed),
            has_padding_key=self.padding_key is not None,
            padding_key=_abi.unsigned("the padding key", self.padding_key or 0),
            admit_after=_abi.unsigned("admit_after", self.admit_after, 32),
        )

    @classmethod
    def _from_c(cls, spec: Any) -> "TableSpec":
        kind = _abi.OPTIMIZERS[spec.optimizer.kind]
        default = c_optimizer(kind, {})
        init = spec.initializer
        return cls(
            width=spec.width,
            optimizer=kind,
            settings={
                name: getattr(spec.optimizer, name)
                for name in _abi.SETTINGS
                if getattr(spec.optimizer, name) or getattr(default, name)
            },
            init=Init(_abi.INITIALIZERS[init.kind], init.a, init.b),
            seed=spec.seed,
            padding_key=spec.padding_key if spec.has_padding_key else None,
            admit_after=spec.admit_after,
        )
