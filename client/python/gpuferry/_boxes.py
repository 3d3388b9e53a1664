"""Where a box-shaped part of a row-major array lies in a file."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ._memory import Range, Span


class Box(NamedTuple):
    """`lengths` elements from `starts` on, in each dimension of an array that begins at `offset`."""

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

    def _last_cut(self) -> int:
        """The innermost dimension that is not taken whole, or -1."""
        cut = [index for index, length in enumerate(self.lengths) if length != self.shape[index]]
        return cut[-1] if cut else -1

    @property
    def first_byte(self) -> int:
        if self.lengths is self.shape:
            return self.offset
        return self.offset + sum(start * self._stride(index) for index, start in enumerate(self.starts))

    @property
    def is_unbroken(self) -> bool:
        """Whether it is one range of the file."""
        return self.lengths is self.shape or math.prod(self.lengths[: max(self._last_cut(), 0)]) <= 1

    def ranges(self, memory: Span) -> Iterator[Range]:
        """Pairs its bytes with contiguous memory of its size."""
        if self.is_unbroken:
            yield self.first_byte, memory
            return
        cut, first = self._last_cut(), self.first_byte
        # Rows are evenly spaced up to the next dimension that is cut, and that one included.
        even = cut - 1
        while even > 0 and self.lengths[even] == self.shape[even]:
            even -= 1
        run = self.lengths[cut] * self._stride(cut)
        size = run * math.prod(self.lengths[even:cut])
        address, _, on_gpu, owner = memory
        for number, index in enumerate(itertools.product(*map(range, self.lengths[:even]))):
            offset = first + sum(
                position * self._stride(dimension) for dimension, position in enumerate(index)
            )
            yield offset, (address + number * size, size, on_gpu, owner), run, self._stride(cut - 1)
