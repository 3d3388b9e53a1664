"""Counts the CUDA graph captures that PyTorch has under way.

Memory that names no stream follows all streams, and waiting for all streams ends any capture. CUDA has no
call that says whether one is under way, so this wraps the two methods by which PyTorch begins and ends them.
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
