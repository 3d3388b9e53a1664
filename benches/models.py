"""A model of random weights to load and save. PyTorch is imported only in workers."""

import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from data import WrongBytes

Tensors = dict[str, Any]


@cache
def model(size: int) -> Tensors:
    """About that many bytes, in the shapes of a transformer."""
    import torch

    width = 1536 if size >= 1 << 28 else 256
    layer = {"attention": (4 * width, width), "up": (8 * width // 3, width), "norm": (width,)}
    layer["down"] = layer["up"][::-1]
    shapes: dict[str, tuple[int, ...]] = {"embedding": (20 * width, width)}
    layers = round((size / 2 - 20 * width**2) / (28 / 3 * width**2))
    shapes |= {f"{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    generator = np.random.default_rng(0)
    return {
        name: torch.from_numpy(generator.integers(1 << 16, size=shape, dtype=np.uint16)).view(torch.bfloat16)
        for name, shape in shapes.items()
    }


def digest(tensors: Tensors) -> dict[str, int]:
    """The sum of each tensor's words."""
    import torch

    return {
        name: int(tensor.cpu().view(-1).view(torch.uint8).numpy().view(np.uint64).sum())
        for name, tensor in tensors.items()
    }


def check(tensors: Tensors, expected: dict[str, int], what: str) -> None:
    if digest(tensors) != expected:
        raise WrongBytes(what)


def create(file: Path, size: int, count: int = 0) -> dict[str, int]:
    """Saves the model, or else `count` small tensors, in the format that the file's name says."""
    import safetensors.torch
    import torch

    tensors = {f"layer.{index}": torch.randn(256) for index in range(count)} or model(size)
    (torch.save if file.suffix == ".pt" else safetensors.torch.save_file)(tensors, file)
    os.sync()
    model.cache_clear()
    return digest(tensors)
