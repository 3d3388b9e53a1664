"""The ways to load a model into GPU memory. These functions run in workers."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import data
import models
from models import Tensors

from . import loading
from .gpu_movers import PATHS

DEVICE = "cuda:0"
PEERS = {
    "safetensors": loading.SETTINGS["safetensors"],
    "fastsafetensors": loading.SETTINGS["fastsafetensors"],
    "InstantTensor": [""],
    "torch.load": ["read", "mmap"],
}
SETTINGS = {name: [""] for name in ("auto", *PATHS)} | PEERS


def loader(name: str, setting: str, clean_up: ExitStack) -> Callable[[str], Tensors]:
    if name not in PATHS:
        return loading.loader("gpuferry" if name == "auto" else name, setting, DEVICE, clean_up)
    import gpuferry.safetensors

    way = PATHS[name]
    return lambda path: gpuferry.safetensors.load_file(path, DEVICE, route=way.route, copy=way.copy)


def spoil(tensors: Tensors) -> None:
    """PyTorch gives the same memory to the next load, which must not pass its check by leaving it alone."""
    import torch

    for tensor in tensors.values():
        tensor.copy_(torch.zeros(tensor.shape, dtype=tensor.dtype))


def rate(name: str, file: Path, digest: dict[str, int], is_cold: bool, setting: str) -> float:
    with ExitStack() as clean_up:
        load = loader(name, setting, clean_up)
        if is_cold:
            data.evict(file)
        started = time.perf_counter()
        tensors = load(str(file))
        loading.arrive(tensors, DEVICE)
        seconds = time.perf_counter() - started
        models.check(tensors, digest, f"what {name} loaded")
        spoil(tensors)
    return file.stat().st_size / seconds
