"""Moves bytes between files and GPU or host memory, through the gpuferry daemon.

    with gpuferry.connect() as ferry:
        buffer = ferry.alloc(1 << 30)
        ferry.read("/mnt/nvme0/shard", buffer).result()

The modules `safetensors`, `checkpoint` and `deepspeed` load on first use. PyTorch and NumPy are optional.
"""

import importlib
from types import ModuleType

from . import _native
from ._client import Client, Registration, Stats, Traffic, connect, default_client
from ._native import Buffer, Completion, Future, Handle, Timing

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
]


def __getattr__(name: str) -> ModuleType:
    if name in ("checkpoint", "deepspeed", "safetensors"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
