"""A thread pool that still works during interpreter shutdown, when Python starts no new threads."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")


class Threads:
    """With a count of 0, or once the main thread has ended, work runs at once on the caller's thread."""

    def __init__(self, count: int) -> None:
        self._pool = ThreadPoolExecutor(count, "gpuferry-load") if count else None

    def submit(self, work: Callable[[], T]) -> Future[T]:
        if self._pool is not None:
            with contextlib.suppress(RuntimeError):
                return self._pool.submit(work)
        done: Future[T] = Future()
        done.set_result(work())
        return done

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool is not None:
            self._pool.shutdown()
