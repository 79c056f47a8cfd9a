"""The input and output of a collection, shaped like TorchRec's so that either can be used."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from psd import InvalidError


def offsets_of(lengths: Tensor) -> Tensor:
    return functional.pad(lengths.reshape(-1).cumsum(0), (1, 0))


class KeyedJaggedTensor:
    """The ids of all bags of the first feature, then those of the second, and so on.

    Give each bag's length in that order, or `offsets`, which end with the number of ids.
    """

    def __init__(
        self,
        keys: Sequence[str],
        values: Tensor,
        weights: Tensor | None = None,
        lengths: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> None:
        if offsets is None:
            if lengths is None:
                raise InvalidError("a KeyedJaggedTensor needs lengths or offsets")
            offsets = offsets_of(lengths)
        self._keys, self._values, self._weights, self._offsets = keys, values, weights, offsets

    @classmethod
    def from_dict(cls, features: Mapping[str, Tensor]) -> "KeyedJaggedTensor":
        """From each feature's ids, of shape [batch] or [batch, ids in a bag]."""
        tensors = list(features.values())
        if not tensors or any(t.dim() not in (1, 2) or len(t) != len(tensors[0]) for t in tensors):
            raise InvalidError("every feature must be [batch] or [batch, n], with the same batch")
        lengths = torch.cat([t.new_full(t.shape[:1], t.shape[1:].numel()) for t in tensors])
        return cls(list(features), torch.cat([t.reshape(-1) for t in tensors]), lengths=lengths)

    def keys(self) -> Sequence[str]:
        return self._keys

    def values(self) -> Tensor:
        return self._values

    def offsets(self) -> Tensor:
        return self._offsets

    def weights_or_none(self) -> Tensor | None:
        return self._weights

    def _map(self, function: Callable[[Tensor], Tensor]) -> "KeyedJaggedTensor":
        weights = None if self._weights is None else function(self._weights)
        values, offsets = function(self._values), function(self._offsets)
        if values is self._values and offsets is self._offsets and weights is self._weights:
            return self
        return KeyedJaggedTensor(self._keys, values, weights, offsets=offsets)

    def to(self, device: Any, non_blocking: bool = False) -> "KeyedJaggedTensor":
        if self._weights is None and self._values.device == device == self._offsets.device:
            return self
        return self._map(lambda tensor: tensor.to(device, None, non_blocking))

    def pin_memory(self) -> "KeyedJaggedTensor":
        return self._map(Tensor.pin_memory)


class KeyedTensor:
    """Every feature's pooled rows, side by side in one [batch, columns] tensor."""

    def __init__(self, columns: Mapping[str, slice], values: Tensor) -> None:
        self._columns, self._values = columns, values

    def keys(self) -> list[str]:
        return list(self._columns)

    def values(self) -> Tensor:
        return self._values

    def length_per_key(self) -> list[int]:
        return [columns.stop - columns.start for columns in self._columns.values()]

    def __getitem__(self, key: str) -> Tensor:
        return self._values[:, self._columns[key]]

    def to_dict(self) -> dict[str, Tensor]:
        return dict(zip(self._columns, self._values.split(self.length_per_key(), 1), strict=True))
