"""Many features in one call. Tables of one width share a psd table, and so one kernel."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from psd import Client, Init, InvalidError, Table, _abi, uniform
from psd.torch._bags import Bags, Layout, Slot, id_weights, integers
from psd.torch._import import Array
from psd.torch._jagged import KeyedTensor, offsets_of
from psd.torch._module import Module, refuse
from psd.torch._rows import Rows, hash_name


@dataclass
class EmbeddingBagConfig:
    name: str
    embedding_dim: int
    feature_names: Sequence[str] = ()  # default: the table's name
    pooling: str = "sum"


def _label(value: Any) -> str:
    """TorchRec's settings are enums."""
    return str(getattr(value, "name", value)).lower()


def _part(table: str) -> str:
    return f"embedding_bags.{table}.weight"


class EmbeddingBagCollection(Module):
    """TorchRec's module of this name. `tables` are its configs or psd's, or {name: width}."""

    def __init__(
        self,
        tables: Sequence[Any] | Mapping[str, int],
        is_weighted: bool = False,
        device: Any = None,
        *,
        name: str | None = None,
        client: Client | None = None,
        init: Init | None = None,
        seed: int | None = None,
        admit_after: int | None = None,
    ) -> None:
        super().__init__("collection", client, name, device, None)
        if isinstance(tables, Mapping):
            tables = [EmbeddingBagConfig(*item) for item in tables.items()]
        if not tables or len({config.name for config in tables}) < len(tables):
            raise InvalidError("a collection needs one or more tables, each with its own name")
        self._weighted = is_weighted
        self._columns: dict[str, slice] = {}
        self._slots: dict[Rows, list[tuple[str, Slot]]] = {}
        self._width = 0
        self._known: tuple[Sequence[str], list[Layout]] | None = None  # for the last input's keys

        features = [config.feature_names or [config.name] for config in tables]
        uses = Counter(feature for names in features for feature in set(names))
        for config, names in zip(tables, features, strict=True):
            mode, width = _label(config.pooling), config.embedding_dim
            _abi.choice("pooling", mode, ("sum", "mean"))
            if isinstance(names, str) or len(set(names)) < len(names):
                raise InvalidError(f'feature_names of "{config.name}" must list distinct names')
            refuse(
                data_type=_label(getattr(config, "data_type", "fp32")) != "fp32",
                weight_init_min=getattr(config, "weight_init_min", None) is not None,
                weight_init_max=getattr(config, "weight_init_max", None) is not None,
                **{"is_weighted with mean pooling": is_weighted and mode == "mean"},
            )
            rows = self._add_rows(
                f"rows_{width}",
                f"{self.name}.{width}",
                width,
                uniform(-0.01, 0.01),
                padding_key=None,
                init=init,
                seed=seed,
                admit_after=admit_after,
            )
            key_add = hash_name(config.name)
            self._parts[_part(config.name)] = rows, key_add
            for feature in names:
                key = feature if uses[feature] == 1 else f"{feature}@{config.name}"
                self._columns[key] = slice(self._width, self._width + width)
                slot = Slot(mode, column=self._width, key_add=key_add)
                self._slots.setdefault(rows, []).append((feature, slot))
                self._width += width

    def _layouts(self, keys: Sequence[str]) -> list[Layout]:
        known = self._known
        if known is None or (known[0] != keys and known[0] != list(keys)):
            places = {key: place for place, key in enumerate(keys)}
            if len(places) < len(keys):
                raise InvalidError("the input names a feature twice")
            try:
                layouts = [
                    Layout(rows, [slot._replace(feature=places[f]) for f, slot in slots], len(keys))
                    for rows, slots in self._slots.items()
                ]
            except KeyError as missing:
                raise InvalidError(f"the input has no feature {missing}") from None
            known = self._known = list(keys), layouts
        return known[1]

    def _bags(self, *inputs: Any) -> Bags:
        (features,) = inputs
        has_offsets = hasattr(features, "offsets")
        if not has_offsets and not hasattr(features, "lengths"):
            raise TypeError(f"the input must be a KeyedJaggedTensor, not {type(features).__name__}")
        if hasattr(features, "variable_stride_per_key") and features.variable_stride_per_key():
            refuse(variable_stride_per_key=True)
        keys, device = features.keys(), self._session.device
        layouts = self._layouts(keys)
        ids = integers("the values", features.values(), device)
        given = features.offsets() if has_offsets else offsets_of(features.lengths())
        offsets = integers("the offsets", given, device)
        size, rest = divmod(offsets.numel() - 1, len(keys))
        if rest or size < 0 or (not size and ids.numel()) or ids.dim() != 1 or offsets.dim() != 1:
            raise InvalidError(
                f"values of shape {tuple(ids.shape)} and offsets of shape {tuple(offsets.shape)} "
                f"are not the same number of bags for each of {len(keys)} features"
            )
        weights = None
        if self._weighted:
            weights = features.weights_or_none()
            if weights is None:
                raise InvalidError("the collection is_weighted, but the input has no weights")
            weights = id_weights(weights, ids)
        return Bags(layouts, ids, size, (size, self._width), offsets, True, weights)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, features: Any) -> KeyedTensor:
        return KeyedTensor(self._columns, self._look_up(features))

    def _checked_part(self, table: str) -> str:
        if _part(table) not in self._parts:
            raise InvalidError(f'the collection has no table "{table}"')
        return _part(table)

    def locate(self, table: str) -> tuple[Table, int]:
        """The psd table that holds these rows, and what is added to an id, modulo 2^64, there."""
        rows, key_add = self._parts[self._checked_part(table)]
        return rows.table, key_add

    def load_rows(
        self,
        table: str,
        weight: Array,
        ids: Array | int = 0,
        *,
        state: Array | Sequence[Array] = (),
        steps: int | None = None,
    ) -> None:
        """EmbeddingBag.load_rows, for one of the tables."""
        self._load_rows(self._checked_part(table), weight, ids, state, steps)

    def extra_repr(self) -> str:
        return f"{len(self._parts)} tables, {len(self._columns)} features, name={self.name!r}"
