"""A module's input, and where each table's part of it lies."""

import ctypes
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from psd import InvalidError, _abi

if TYPE_CHECKING:
    from psd.torch._rows import Rows

_ID_TYPES = (torch.int64, torch.int32)
BAD_OFFSETS = "offsets must start at 0, never decrease, and end at the number of ids"


def signed(key: int) -> int:
    return ctypes.c_int64(key).value


def _version(tensors: Iterable[Tensor | None]) -> int:
    """Goes up when any is changed in place, except in inference mode."""
    total = 0
    for tensor in tensors:
        if tensor is not None and not tensor.is_inference():
            total += tensor._version
    return total


def integers(what: str, tensor: Tensor, device: torch.device) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{what} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in _ID_TYPES:
        raise InvalidError(f"{what} must be int32 or int64, not {tensor.dtype}")
    if tensor.is_nested or tensor.layout is not torch.strided:
        raise NotImplementedError(f"psd does not support nested or sparse tensors as {what}")
    return (tensor if tensor.device == device else tensor.to(device)).contiguous()


def id_weights(weights: Tensor, ids: Tensor) -> Tensor:
    if weights.shape != ids.shape or not weights.is_floating_point():
        raise InvalidError(
            f"per_sample_weights must be floats of the ids' shape, {tuple(ids.shape)}, "
            f"not {weights.dtype} of shape {tuple(weights.shape)}"
        )
    return weights.to(ids.device, torch.float32).contiguous()


def side_by_side(gradient: Tensor) -> Tensor:
    """As [bags, columns], with adjacent columns and rows that do not overlap."""
    if gradient.dim() != 2:
        gradient = gradient.reshape(-1, gradient.shape[-1])
    row_stride, column_stride = gradient.stride()
    if column_stride != 1 or row_stride < gradient.shape[1]:
        return gradient.clone(memory_format=torch.contiguous_format)
    return gradient


class Bags:
    """Contiguous ids on the client's device, in `size` bags for each feature in turn."""

    __slots__ = (
        "_version",
        "_watched",
        "closed",
        "ids",
        "layouts",
        "offsets",
        "shape",
        "size",
        "weights",
    )

    def __init__(
        self,
        layouts: Sequence["Layout"],
        ids: Tensor,
        size: int,
        shape: tuple[int, ...],  # of the output
        offsets: Tensor | None = None,  # without them, the bags are equal and not empty
        closed: bool = True,  # the offsets include the end of the last bag
        weights: Tensor | None = None,
    ) -> None:
        self.layouts, self.ids, self.size, self.shape = layouts, ids, size, shape
        self.offsets, self.closed, self.weights = offsets, closed, weights
        self._watched: tuple[Tensor | None, ...] = ids, offsets, weights
        self._version = _version(self._watched)

    def watch(self, inputs: Iterable[object]) -> None:
        """Adds the tensors that the caller gave, where the bags hold copies."""
        for value in inputs:
            if value is not self.ids and value is not self.offsets and isinstance(value, Tensor):
                self._watched += (value,)
                self._version += _version((value,))

    def unchanged(self) -> bool:
        return self._version == _version(self._watched)

    def check_unchanged(self) -> None:
        if not self.unchanged():
            raise InvalidError(
                "ids, offsets or weights were changed in place while psd needed them"
            )

    def pack(self, evaluate: bool) -> bytes:
        ids, offsets, weights = self.ids, self.offsets, self.weights
        return _abi.BAGS.pack(
            ids.data_ptr(),
            ids.numel(),
            0 if offsets is None else offsets.data_ptr(),
            self.size,
            0 if weights is None else weights.data_ptr(),
            ids.dtype is torch.int32,
            offsets is not None and offsets.dtype is torch.int32,
            not self.closed,
            evaluate,
        )

    def bounds(self) -> Tensor:
        """The start of every bag, and the end of the last."""
        count = self.ids.numel()
        if self.offsets is None:
            return torch.arange(self.size + 1, device=self.ids.device) * (
                count // max(self.size, 1)
            )
        bounds = self.offsets.long()
        return bounds if self.closed else functional.pad(bounds, (0, 1), value=count)


class Slot(NamedTuple):
    mode: str = "sum"
    feature: int = 0  # of the input
    column: int = 0  # of the output
    key_add: int = 0


class Layout:
    """The slots that one table serves. A step does nothing in Python for each of them."""

    def __init__(self, rows: "Rows", slots: Sequence[Slot], features: int = 1) -> None:
        self.rows = rows
        self.slots = slots
        self.features = features  # in the input
        self.modes = {slot.mode for slot in slots}
        used = [slot.feature for slot in slots]
        self.whole = used == list(range(features))
        c_slots = [_abi.Slot(s.feature, s.column, s.key_add, s.mode == "mean") for s in slots]
        self.key_uses = 0 if len(slots) == features == 1 else max(Counter(used).values())
        self._c_layout = _abi.Layout((_abi.Slot * len(slots))(*c_slots), len(slots), self.key_uses)
        self.address = ctypes.addressof(self._c_layout)

    def _tensor(self, values: Sequence[int]) -> Tensor:
        with torch.inference_mode(False):  # it is kept, and autograd may save it later
            return torch.tensor(values, device=self.rows.session.device)

    @cached_property
    def feature_index(self) -> Tensor:
        return self._tensor([slot.feature for slot in self.slots])

    @cached_property
    def key_adds(self) -> Tensor:
        return self._tensor([signed(slot.key_add) for slot in self.slots])

    @cached_property
    def means(self) -> Tensor:
        return self._tensor([slot.mode == "mean" for slot in self.slots])

    @cached_property
    def columns(self) -> Tensor:
        return self._tensor([s.column + i for s in self.slots for i in range(self.rows.width)])
