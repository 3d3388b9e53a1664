"""Runs DeepSpeed's NVMe offload and FastPersist on gpuferry.

Call `install()` before `deepspeed.initialize`, or set GPUFERRY_DEEPSPEED=1. DeepSpeed's async_io, gds,
pin_memory and utils ops are then replaced: nothing compiles, and libaio is not needed.
"""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType

__all__ = ["install"]

_BUILDERS = "deepspeed.ops.op_builder"


def install() -> None:
    """Replaces the ops in this process and in those that it spawns. This imports no framework."""
    os.environ["GPUFERRY_DEEPSPEED"] = "1"
    if _BUILDERS in sys.modules:
        _patch(sys.modules[_BUILDERS])
    elif not any(isinstance(finder, _Hook) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Hook())


def _patch(builders: ModuleType) -> None:
    from ._builders import patch

    patch(builders)


class _Hook(importlib.abc.MetaPathFinder):
    """Patches the op builders as soon as they are imported, before DeepSpeed's import probes them."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != _BUILDERS:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == _BUILDERS:
                    _patch(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec
