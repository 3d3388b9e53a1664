"""Decides which of a load's tensors are read in place.

The stock reader fills tensors one after another, so where they share memory the last one wins. Transfers
are unordered, so such tensors are copied from temporaries instead, in the stock reader's order. The
exception is tied tensors, which cover the very same bytes: only the last of them is read.
"""

from __future__ import annotations

import dataclasses
import enum
import itertools

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlanner, ReadItem

from .._memory import is_dense
from .._storages import extent
from ._locating import Stored
from ._plain import check_allocated, inherits, is_plain


class Fill(enum.Enum):
    IN_PLACE = enum.auto()
    BY_COPY = enum.auto()
    # A later item overwrites every byte.
    NOT_NEEDED = enum.auto()


@dataclasses.dataclass
class _Overlap:
    """One tensor, or several whose memory overlaps."""

    start: int
    end: int
    # The position of the last of them in the load.
    last: int
    needs_order: bool = False


class Targets:
    """The tensors that a load's items go to. `items` is in the stock reader's order."""

    def __init__(self, items: list[ReadItem], planner: LoadPlanner) -> None:
        self._tensors: dict[int, torch.Tensor] = {}
        self._overlaps: dict[int, _Overlap] = {}
        self._positions = itertools.count()
        # Another planner may return one scratch tensor for every item, or change what it commits.
        hooks = "resolve_tensor", "transform_tensor", "commit_tensor", "load_bytes"
        if not inherits(planner, DefaultLoadPlanner, *hooks):
            return
        places = []
        for position, item in enumerate(items):
            if item.type == LoadItemType.TENSOR:
                tensor = self._tensors[position] = planner.resolve_tensor(item).detach()
                if is_dense(tensor) and (nbytes := extent(tensor)):
                    places.append((start := tensor.data_ptr(), start + nbytes, position))
        # CUDA gives the host and all GPUs one address space.
        overlap = _Overlap(0, 0, 0)
        for start, end, position in sorted(places):
            if start >= overlap.end:
                overlap = _Overlap(start, end, position)
            else:
                tensors = self._tensors[position], self._tensors[overlap.last]
                is_tied = (start, end) == (overlap.start, overlap.end) and all(map(_is_one_range, tensors))
                overlap.needs_order |= not is_tied
                overlap.end, overlap.last = max(end, overlap.end), max(position, overlap.last)
            self._overlaps[position] = overlap

    def take(self, item: ReadItem, stored: Stored | None) -> tuple[Fill, torch.Tensor | None]:
        """How to fill the next item's tensor, and that tensor if it is filled in place."""
        position = next(self._positions)
        tensor, overlap = self._tensors.pop(position, None), self._overlaps.pop(position, None)
        if tensor is None:
            return Fill.BY_COPY, None
        overlap = overlap or _Overlap(0, 0, position)
        overlap.needs_order |= stored is None or not _can_fill(tensor, item, stored)
        if overlap.needs_order:
            if stored is None:
                # The stock reader will copy into it, with no check.
                check_allocated(tensor)
            return Fill.BY_COPY, None
        if position == overlap.last:
            return Fill.IN_PLACE, tensor
        # Tied tensors need not share the counter by which autograd sees a change.
        torch.autograd.graph.increment_version(tensor)
        return Fill.NOT_NEEDED, None


def _is_one_range(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _can_fill(tensor: torch.Tensor, item: ReadItem, stored: Stored) -> bool:
    return _is_one_range(tensor) and (tensor.dtype, tensor.shape) == (stored.dtype, item.lengths)
