"""Runs DeepSpeed's NVMe offload and FastPersist on gpuferry.

Call `install()` before `deepspeed.initialize`, or set GPUFERRY_DEEPSPEED=1. DeepSpeed's async_io, gds,
pin_memory and utils ops are then replaced: nothing compiles, and libaio is not needed.
"""

from __future__ import annotations

import os
from types import ModuleType

from _gpuferry_switch import when_imported

__all__ = ["install"]


def install() -> None:
    """Replaces the ops in this process and in those that it spawns. This imports no framework."""
    os.environ["GPUFERRY_DEEPSPEED"] = "1"
    # The builders are patched before DeepSpeed's own import goes on to probe them.
    when_imported("deepspeed.ops.op_builder", _patch)


def _patch(builders: ModuleType) -> None:
    from ._builders import patch

    patch(builders)
