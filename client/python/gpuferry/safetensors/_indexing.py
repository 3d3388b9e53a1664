"""Which part of a stored tensor an index selects."""

import operator
from typing import Any

from ._errors import SafetensorError, both
from ._format import Entry


def bounds(entry: Entry, index: Any) -> tuple[list[int], list[int], Any]:
    """Returns the starts and lengths of the index's bounding box, and the index relative to that box."""
    starts, lengths = [0] * len(entry.shape), list(entry.shape)
    items = index if isinstance(index, tuple) else (index,)
    if not (lengths and all(it is None or it is ... or type(it) in (int, slice) for it in items)):
        return starts, lengths, index
    spare = len(lengths) - sum(it is not None and it is not ... for it in items)
    if spare < 0:
        raise IndexError(f"too many indices for tensor {entry.name!r} of shape {entry.shape}")
    if items.count(...) > 1:
        return starts, lengths, index
    rest, dimension = list(items), 0
    for place, item in enumerate(items):
        if item is ...:
            dimension += spare
        elif item is not None:
            if type(item) is int and not -lengths[dimension] <= item < lengths[dimension]:
                raise IndexError(_out_of_range(entry, item, dimension))
            chosen = range(lengths[dimension])[item]
            if isinstance(chosen, int):
                starts[dimension], lengths[dimension], rest[place] = chosen, 1, 0
            elif chosen.step < 0:
                raise ValueError("a slice's step must be above 0")
            else:
                starts[dimension], lengths[dimension] = (
                    (chosen[0], chosen[-1] - chosen[0] + 1) if chosen else (0, 0)
                )
                rest[place] = slice(None, None, chosen.step)
            dimension += 1
    return starts, lengths, tuple(rest)


def _out_of_range(entry: Entry, item: object, dimension: int) -> str:
    return f"{item} is out of range for dimension {dimension} of tensor {entry.name!r} of shape {entry.shape}"


def without_clamping(entry: Entry, index: Any) -> Any:
    """Reads an index as the safetensors library does wherever PyTorch does not index for it.

    Anything that converts to an integer is one, and a slice that reaches past its dimension is an error.
    """
    try:
        items = [
            it if it is ... or isinstance(it, slice) else operator.index(it)
            for it in (index if isinstance(index, tuple) else (index,))
        ]
    except TypeError:
        return index
    spare, dimension = len(entry.shape) - len(items) + 1, 0
    for item in items if items.count(...) < 2 else ():
        if isinstance(item, slice) and 0 <= dimension < len(entry.shape):
            start, stop = (-1 if it is None else operator.index(it) for it in (item.start, item.stop))
            if start >= entry.shape[dimension] or stop > entry.shape[dimension]:
                raise both(SafetensorError, IndexError)(_out_of_range(entry, item, dimension))
        dimension += spare if item is ... else 1
    return tuple(items)
