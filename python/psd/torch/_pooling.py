"""Pooling as torch operations, for what the fused kernels do not do."""

import torch
from torch import Tensor
from torch.nn import functional

from psd.torch._bags import Bags, Layout, signed


class Pooling:
    """One table's part of the bags. `keys` are in slot order; `valid` tells of the offsets."""

    def __init__(self, layout: Layout, bags: Bags) -> None:
        self._layout, self._bags = layout, bags
        keys, bounds = bags.ids.view(-1).long(), bags.bounds()
        lengths = bounds.diff()
        self.valid = (bounds[0] == 0) & (bounds[-1] == len(keys)) & (lengths >= 0).all()
        self._chosen: Tensor | None = None
        if not layout.whole:
            lengths = lengths * self.valid  # so that bad offsets choose nothing
            starts, lengths = (
                each.view(layout.features, bags.size)[layout.feature_index].view(-1)
                for each in (bounds[:-1], lengths)
            )
            bounds = functional.pad(lengths.cumsum(0), (1, 0))
            shifts = (starts - bounds[:-1]).repeat_interleave(lengths)
            self._chosen = shifts + torch.arange(len(shifts), device=keys.device)
            keys = keys[self._chosen]
        if len(keys) and any(slot.key_add for slot in layout.slots):
            slot_starts = bounds[bags.size : -1 : bags.size].contiguous()
            positions = torch.arange(len(keys), device=keys.device)
            keys = keys + layout.key_adds[torch.bucketize(positions, slot_starts, right=True)]
        self.keys, self._starts, self._lengths = keys, bounds[:-1], lengths

    def __call__(self, rows: Tensor, index: Tensor) -> Tensor:
        """Pools rows[index] into [bags, slots * width]."""
        layout, weights = self._layout, self._bags.weights
        slots, size, width = len(layout.slots), self._bags.size, layout.rows.width
        if not len(index):
            # Other ranks wait for this one's backward, so the graph must reach the rows.
            zero = rows.sum() if weights is None else rows.sum() + weights.view(-1)[:0].sum()
            return zero + rows.new_zeros(size, slots * width)
        if weights is not None:
            weights = weights.view(-1) if self._chosen is None else weights.view(-1)[self._chosen]
        padding = None
        if layout.rows.padding_key is not None:
            padding = len(rows)
            index = index.masked_fill(self.keys == signed(layout.rows.padding_key), padding)
            rows = functional.pad(rows, (0, 0, 0, 1))
        mixed = len(layout.modes) > 1
        pooled = functional.embedding_bag(
            index,
            rows,
            self._starts,
            mode="sum" if mixed else layout.slots[0].mode,
            per_sample_weights=weights,
            padding_idx=padding,
        ).view(slots, size, width)
        if mixed:
            lengths = self._lengths.view(slots, size, 1).clamp(min=1)
            pooled = pooled / lengths.masked_fill(~layout.means.view(slots, 1, 1), 1)
        return pooled.transpose(0, 1).reshape(size, slots * width)
