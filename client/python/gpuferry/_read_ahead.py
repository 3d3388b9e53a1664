"""Reads ahead of a caller that asks for one item of a file at a time."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

from ._fetching import PIECE_BYTES, Fetch

V = TypeVar("V")
# Starts to read these items, and returns a value for each that is complete once the reads have ended.
Start = Callable[[list[str]], tuple[Fetch, Sequence[V]]]

# How much may have been read and not yet asked for, in all of the process's files together.
BUDGET_BYTES = 256 << 20
# A caller that has asked for a run of consecutive items is read ahead of by their size divided by this. That
# bounds what is read in vain when the run ends, and a caller that skips items causes no read-ahead at all.
_RUN_DIVISOR = 4

# The bytes that each `ReadAhead` holds, by its id.
_held: dict[int, int] = {}


class _Order:
    """An order in which the caller may ask for items, and the runs in it that the caller has asked for."""

    def __init__(self, names: Sequence[str], sizes: Mapping[str, int]) -> None:
        self.names, self._places = names, {name: place for place, name in enumerate(names)}
        self._offsets = [0, *itertools.accumulate(sizes[name] for name in names)]
        self._start_by_end: dict[int, int] = {}
        self._end_by_start: dict[int, int] = {}

    def add(self, name: str) -> tuple[int, int]:
        """Returns the bytes and the end of the item's run. Several threads may ask slightly out of order."""
        place = self._places[name]
        start, end = self._start_by_end.pop(place, place), self._end_by_start.pop(place + 1, place + 1)
        self._start_by_end[end], self._end_by_start[start] = start, end
        return self._offsets[end] - self._offsets[start], end


class ReadAhead(Generic[V]):
    """`orders` are those that the caller is likely to follow. Each names every item. Threads may share it."""

    def __init__(self, sizes: Mapping[str, int], orders: Sequence[Sequence[str]]) -> None:
        self._sizes, self._orders = sizes, [_Order(names, sizes) for names in orders]
        self._asked: set[str] = set()
        self._bytes_since_refill = 0
        self.forget()

    def forget(self) -> None:
        """Drops what has been read ahead."""
        self._lock, self._process = threading.Lock(), os.getpid()
        self._pending: dict[str, tuple[Fetch, V]] = {}
        _held.pop(id(self), None)

    def take(self, name: str, start: Start[V], wants_all: bool = False) -> V:
        """Waits for an item. With `wants_all`, the caller is known to ask for the following ones too."""
        if self._process != os.getpid():
            self.forget()
        with self._lock:
            pending, wanted = self._pending, [] if name in self._pending else [name]
            held = _held.pop(id(self), 0) - (0 if wanted else self._sizes[name])
            if name not in self._asked:
                self._asked.add(name)
                wanted += self._predict(name, wants_all, BUDGET_BYTES - held - sum(list(_held.values())))
            try:
                for group in self._groups(wanted):
                    fetch, values = start(group)
                    pending.update((it, (fetch, value)) for it, value in zip(group, values))
                    held += sum(self._sizes[it] for it in group if it != name)
            finally:
                if held > 0:
                    _held[id(self)] = held
            fetch, value = pending.pop(name)
        fetch.wait()
        return value

    def _predict(self, name: str, wants_all: bool, room: int) -> list[str]:
        runs = [(*order.add(name), order) for order in self._orders]
        run_bytes, end, order = runs[0] if wants_all else max(runs, key=lambda run: run[0])
        window = BUDGET_BYTES if wants_all else min(BUDGET_BYTES, run_bytes // _RUN_DIVISOR)
        # Refilling in steps keeps small items together in one transfer.
        self._bytes_since_refill += self._sizes[name]
        if self._bytes_since_refill < min(window // 2, PIECE_BYTES) and name in self._pending:
            return []
        self._bytes_since_refill, names = 0, []
        for place in range(end, len(order.names)):
            following = order.names[place]
            size = self._sizes[following]
            is_new = following not in self._pending and following not in self._asked
            window, room = window - size, room - size * is_new
            if min(window, room) < 0:
                break
            if is_new:
                names.append(following)
        return names

    def _groups(self, names: list[str]) -> Iterator[list[str]]:
        group: list[str] = []
        size = 0
        for name in names:
            if group and size + self._sizes[name] > PIECE_BYTES:
                yield group
                group, size = [], 0
            group.append(name)
            size += self._sizes[name]
        if group:
            yield group

    def __del__(self, held: dict[int, int] = _held) -> None:
        held.pop(id(self), None)
