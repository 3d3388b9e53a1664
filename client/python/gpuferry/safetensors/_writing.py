"""Writes a file's header and tensors, atomically."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._client import Client, Priority
from .._memory import describe_all
from .._rewriting import retry_after_restart
from .._routing import Routing, cancel_and_wait
from ._files import unambiguous


def write(
    ferry: Client, path: str, parts: Sequence[tuple[int, Any]], priority: Priority, routing: Routing
) -> None:
    path = unambiguous(ferry, path)
    by_gpu: dict[torch.device | None, list[tuple[int, Any]]] = {}
    for offset, memory in parts:
        gpu = memory.device if isinstance(memory, torch.Tensor) and memory.is_cuda else None
        by_gpu.setdefault(gpu, []).append((offset, memory))
    first_gpu = next(filter(None, by_gpu), None)
    if first_gpu is None:
        ferry._submit(
            path,
            describe_all(parts, fills=False)[0],
            ("write", "atomic", priority, "auto"),
            replace_name=True,
        ).result()
        return

    # A transfer's memory must be on one device, and the header is on the host, so this takes several.
    transfers = [describe_all(segments, fills=False) for segments in by_gpu.values()]
    size = sum(it[1][1] for ranges, _ in transfers for it in ranges)

    def write_file() -> None:
        with ferry.open(path, "atomic", expected_size=size, device=first_gpu, replace_name=True) as handle:
            futures = []
            try:
                for ranges, stream in transfers:
                    futures.append(routing.submit(ferry, handle, ranges, "write", priority, stream))
                for future in futures:
                    future.result()
            finally:
                cancel_and_wait(futures)

    retry_after_restart(write_file)
