"""Counts the CUDA graph captures that PyTorch has in progress.

A transfer of memory with no known stream waits for all streams, which invalidates any capture in progress.
CUDA cannot report whether there is one, so this module wraps PyTorch's `capture_begin` and `capture_end`.
"""

import functools
import sys
from typing import Any

from . import _native


def watch() -> None:
    """Starts counting, if PyTorch has been imported."""
    if (graph := getattr(sys.modules.get("torch.cuda.graphs"), "CUDAGraph", None)) is not None:
        _wrap(graph)


@functools.cache
def _wrap(graph: Any) -> None:
    begin, end = graph.capture_begin, graph.capture_end

    @functools.wraps(begin)
    def capture_begin(*arguments: Any, **keywords: Any) -> None:
        _native.count_capture(True)
        try:
            begin(*arguments, **keywords)
        except BaseException:
            _native.count_capture(False)
            raise

    @functools.wraps(end)
    def capture_end(*arguments: Any, **keywords: Any) -> None:
        try:
            end(*arguments, **keywords)
        finally:
            _native.count_capture(False)

    graph.capture_begin, graph.capture_end = capture_begin, capture_end
