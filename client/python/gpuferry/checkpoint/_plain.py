"""Tests for what is plain enough to bypass PyTorch's own code."""

from typing import Any

import torch

from .. import _storages
from .._memory import is_dense

_HOOKS = "__torch_function__", "__reduce_ex__"


def inherits(instance: object, base: type, *methods: str) -> bool:
    """Whether neither the instance nor its class overrides these methods of `base`."""

    def function(owner: object, name: str) -> Any:
        method = getattr(owner, name, None)
        return getattr(method, "__func__", method)

    return isinstance(instance, base) and all(function(instance, it) is function(base, it) for it in methods)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a detached tensor is just its bytes, in memory that a transfer can reach."""
    has_no_hooks = type(tensor) is torch.Tensor or inherits(tensor, torch.Tensor, *_HOOKS)
    return has_no_hooks and is_dense(tensor) and (tensor.is_cpu or tensor.is_cuda)


def check_allocated(tensor: torch.Tensor) -> None:
    """Refuses a tensor that reaches beyond its storage, if it has a storage of its own."""
    if is_dense(tensor) and not tensor.is_meta:
        _storages.check_allocated(tensor)
