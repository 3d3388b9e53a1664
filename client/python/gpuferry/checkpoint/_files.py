"""Writes one rank's data files, several at once."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path

import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.planner import SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from .._appender import new_file
from .._client import Priority
from .._rewriting import retry_after_restart
from .._routing import Routing
from . import _items, _stock

# Each file that is being written takes descriptors in the daemon, and buffers here.
MAX_FILES_AT_ONCE = 8

File = tuple[Path, list[WriteItem]]


def split(settings: FileSystemWriter, items: list[WriteItem]) -> list[list[WriteItem]]:
    """The items of each file, as the stock writer divides them. A file may have none."""
    if not settings.single_file_per_rank:
        return [[item] for item in items]
    return filesystem._split_by_size_and_type(settings.thread_count, items)


def write(
    settings: FileSystemWriter,
    files: list[File],
    planner: SavePlanner,
    is_async: bool,
    priority: Priority | None,
    routing: Routing,
) -> list[WriteResult]:
    """Writes each file atomically and durably, in the format that `settings` asks for."""
    chosen = priority or ("bulk" if is_async else "normal")
    # An async save's snapshot is in host memory.
    device = "cuda" if not is_async and torch.cuda.is_initialized() else None

    def write_file(path: Path, items: list[WriteItem]) -> list[WriteResult]:
        size = sum(map(_items.max_stored_bytes, items)) if _stock.has_plain_format(settings) else 0
        with new_file(path, size, chosen, routing, device) as file:
            return _items.DataFile(file, path.name, planner, settings).write(items, is_async)

    # Another thread would not see this one's current CUDA streams.
    return _on_threads(write_file, files, 1 if device else min(settings.thread_count, MAX_FILES_AT_ONCE))


def _on_threads(
    write_file: Callable[[Path, list[WriteItem]], list[WriteResult]], files: list[File], threads: int
) -> list[WriteResult]:
    waiting = deque(files)
    results: list[WriteResult] = []
    errors: list[BaseException] = []

    def work() -> None:
        while not errors:
            try:
                file = waiting.popleft()
            except IndexError:
                return
            try:
                results.extend(retry_after_restart(functools.partial(write_file, *file)))
            except BaseException as error:
                errors.append(error)

    # An executor would refuse the work of an async save that is still running when the program ends.
    helpers = []
    # Early releases of Python 3.12 start no thread then either, and this one writes all the files.
    with contextlib.suppress(RuntimeError):
        for _ in range(1, min(threads, len(files))):
            (helper := threading.Thread(target=work)).start()
            helpers.append(helper)
    work()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors.pop(0)
    return results
