"""Where a box-shaped part of a row-major array lies in a file."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ._memory import Range, Span


class Box(NamedTuple):
    """A slice of an array at file `offset`: in each dimension, `lengths` elements from index `starts`."""

    offset: int
    itemsize: int
    shape: Sequence[int]
    starts: Sequence[int]
    lengths: Sequence[int]

    @property
    def nbytes(self) -> int:
        return self.itemsize * math.prod(self.lengths)

    def _stride(self, dimension: int) -> int:
        return self.itemsize * math.prod(self.shape[dimension + 1 :])

    def _last_sliced(self) -> int:
        """The innermost dimension that is not taken whole, or -1."""
        sliced = [index for index, length in enumerate(self.lengths) if length != self.shape[index]]
        return sliced[-1] if sliced else -1

    @property
    def first_byte(self) -> int:
        if self.lengths is self.shape:
            return self.offset
        return self.offset + sum(start * self._stride(index) for index, start in enumerate(self.starts))

    @property
    def is_contiguous(self) -> bool:
        """Whether the box is a single range of the file."""
        return self.lengths is self.shape or math.prod(self.lengths[: max(self._last_sliced(), 0)]) <= 1

    def ranges(self, memory: Span) -> Iterator[Range]:
        """Maps the box's file ranges onto `memory`, which is contiguous and has the box's size."""
        if self.is_contiguous:
            yield self.first_byte, memory
            return
        sliced, first = self._last_sliced(), self.first_byte
        # One strided range covers dimensions `even` to `sliced - 1`, whose runs are evenly spaced.
        even = sliced - 1
        while even > 0 and self.lengths[even] == self.shape[even]:
            even -= 1
        run = self.lengths[sliced] * self._stride(sliced)
        size = run * math.prod(self.lengths[even:sliced])
        address, _, on_gpu, owner = memory
        for number, index in enumerate(itertools.product(*map(range, self.lengths[:even]))):
            offset = first + sum(
                position * self._stride(dimension) for dimension, position in enumerate(index)
            )
            yield offset, (address + number * size, size, on_gpu, owner), run, self._stride(sliced - 1)
