"""The counterparts of torch.nn.Embedding and torch.nn.EmbeddingBag."""

from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from psd import Client, Init, InvalidError, Table, _abi, normal
from psd.torch._bags import BAD_OFFSETS, Bags, Layout, Slot, id_weights, integers
from psd.torch._import import Array
from psd.torch._module import Module, refuse

_Self = TypeVar("_Self", bound="_OneTable")


class _OneTable(Module):
    def __init__(
        self,
        embedding_dim: int,
        *,  # so that a vocabulary size, left in by mistake, is not taken for the width
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = True,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: Any = None,
        name: str | None = None,
        client: Client | None = None,
        init: Init | None = None,
        seed: int | None = None,
        admit_after: int | None = None,
    ) -> None:
        refuse(
            max_norm=max_norm is not None,
            norm_type=norm_type != 2.0,
            scale_grad_by_freq=scale_grad_by_freq,
        )
        if padding_idx is not None and padding_idx < 0:
            if _weight is None or padding_idx < -len(_weight):
                raise InvalidError(
                    f"padding_idx is {padding_idx}, but there is no last row to count back from: "
                    f"give the id itself, or 2**64 - {-padding_idx} for the id {padding_idx}"
                )
            padding_idx += len(_weight)
        super().__init__("embedding", client, name, device, dtype)
        self.embedding_dim, self.padding_idx = embedding_dim, padding_idx
        self._own = rows = self._add_rows(
            "rows",
            self.name,
            embedding_dim,
            normal(),
            padding_key=padding_idx,
            init=init,
            seed=seed,
            admit_after=admit_after,
        )
        self._parts["weight"] = rows, 0
        if _freeze:
            self.requires_grad_(False)
        if _weight is not None and not self._session.client.read_only:
            # Like any initial value, these give way to rows that were trained or loaded.
            stored = rows.stored()
            if not stored or not (stored.pushes or self._session.stamps.holds_loaded(self.name)):
                self._load_parameter("weight", _weight)

    @classmethod
    def from_pretrained(
        cls: type[_Self], embeddings: Tensor, freeze: bool = True, **arguments: Any
    ) -> _Self:
        """Row i of `embeddings` becomes the row of id i."""
        if embeddings.dim() != 2:
            raise InvalidError(f"embeddings must have 2 dimensions, not {embeddings.dim()}")
        return cls(embeddings.shape[1], _weight=embeddings, _freeze=freeze, **arguments)

    @property
    def table(self) -> Table:
        return self._own.table

    @property
    def weight(self) -> NoReturn:
        raise NotImplementedError(
            "psd does not support .weight, since no tensor holds the rows: use init=, "
            "load_rows() or .table"
        )

    def load_rows(
        self,
        weight: Array,
        ids: Array | int = 0,
        *,
        state: Array | Sequence[Array] = (),
        steps: int | None = None,
    ) -> None:
        """Writes weight[i] as the row of ids[i], or of ids + i. Collective: ranks give any rows.

        `state` is the optimizer's: Adagrad's sums, or Adam's two moments. `steps` is the number of
        steps that it has taken.
        """
        self._load_rows("weight", weight, ids, state, steps)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.embedding_dim}, name={self.name!r}{padding}"


class Embedding(_OneTable):
    """torch.nn.Embedding without a vocabulary size: every int64 is an id."""

    def _bags(self, *inputs: Any) -> Bags:
        (ids,) = inputs
        return self._own.unpooled(integers("the input", ids, self._session.device))

    def _load_parameter(self, part: str, weight: Any) -> None:
        padding = self.padding_idx
        whole = not hasattr(weight, "local_shards")
        if whole and padding is not None and padding < len(weight) and weight[padding].any():
            raise NotImplementedError("psd does not support a padding_idx row that is not zero")
        super()._load_parameter(part, weight)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: Tensor) -> Tensor:
        return self._look_up(input)


class EmbeddingBag(_OneTable):
    """torch.nn.EmbeddingBag without a vocabulary size: every int64 is an id."""

    _arity = 3

    def __init__(
        self,
        embedding_dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        **arguments: Any,
    ) -> None:
        _abi.choice("mode", mode, ("sum", "mean", "max"))
        super().__init__(embedding_dim, **arguments)
        self.mode, self.include_last_offset = mode, include_last_offset
        self._layouts = {m: [Layout(self._own, [Slot(m)])] for m in ("sum", "mean", "max")}

    def _bags(self, *inputs: Any) -> Bags:
        ids, offsets, weights = inputs
        ids = integers("the input", ids, self._session.device)
        closed = self.include_last_offset
        if weights is not None:
            if self.mode != "sum":
                refuse(**{f'per_sample_weights with mode="{self.mode}"': True})
            weights = id_weights(weights, ids)
        if ids.dim() == 2 and offsets is None:
            size, closed = ids.shape[0], True
            if size and not ids.numel():
                offsets = ids.new_zeros(size + 1)
        elif ids.dim() == 1 and offsets is not None:
            offsets = integers("offsets", offsets, self._session.device)
            if offsets.dim() != 1:
                raise InvalidError(f"offsets must have 1 dimension, not {offsets.dim()}")
            size = offsets.numel() - closed
            if size < 0 or (not size and len(ids)):
                raise InvalidError(BAD_OFFSETS)
            if not size:
                offsets, closed = None, True
        else:
            raise InvalidError(
                "the input must have 1 dimension and offsets, or 2 dimensions and none; it has "
                f"{ids.dim()} and {'none' if offsets is None else 'offsets'}"
            )
        shape = size, self.embedding_dim
        return Bags(self._layouts[self.mode], ids, size, shape, offsets, closed, weights)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return self._look_up(input, offsets, per_sample_weights)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"
