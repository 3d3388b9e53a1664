"""Moves bytes between files and GPU or host memory, through the gpuferry daemon.

    with gpuferry.connect() as ferry:
        buffer = ferry.alloc(1 << 30)
        ferry.read("/mnt/nvme0/shard", buffer).result()

`install()` sends an unchanged job's checkpoints and models through the daemon, and `open` gives a file
object. The modules `torch`, `numpy`, `safetensors`, `checkpoint`, `lightning` and `deepspeed` load on first
use. The libraries that they are for are optional.
"""

import importlib
from typing import TYPE_CHECKING, Any

from _gpuferry_switch import install

from . import _native
from ._client import Client, Registration, Stats, Traffic, connect, default_client
from ._native import Buffer, Completion, Future, Handle, Timing

if TYPE_CHECKING:
    # It is not in `__all__`, since `from gpuferry import *` must not replace the built-in function.
    from ._file import open as open

__version__: str = _native.VERSION

__all__ = [
    "Buffer",
    "Client",
    "Completion",
    "Future",
    "Handle",
    "Registration",
    "Stats",
    "Timing",
    "Traffic",
    "connect",
    "default_client",
    "install",
]


def __getattr__(name: str) -> Any:
    if name == "open":
        return importlib.import_module("._file", __name__).open
    if name in ("checkpoint", "deepspeed", "lightning", "numpy", "safetensors", "torch"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
