"""Recognises a module whose `load_state_dict` would do nothing but copy into its tensors."""

from __future__ import annotations

from collections.abc import Container, Iterable

import torch
from torch.nn.modules import batchnorm, instancenorm

from .._memory import is_dense

_METHODS = frozenset(
    ("load_state_dict", "_load_from_state_dict", "set_extra_state")
    + ("state_dict", "_save_to_state_dict", "get_extra_state")
)
# The norm layers override `_load_from_state_dict`, but only for files that lack or add these buffers.
_STATISTICS = "running_mean", "running_var", "num_batches_tracked"
_OWN_SOURCES = vars(torch.nn.modules.module), vars(batchnorm), vars(instancenorm)


def _has_own_methods(kind: type) -> bool:
    """Whether PyTorch defines them all. A function's globals show that even if a patch copied its name."""
    methods = (vars(base)[name] for base in kind.__mro__ for name in _METHODS & vars(base).keys())
    return all(any(getattr(it, "__globals__", None) is own for own in _OWN_SOURCES) for it in methods)


def _is_plain_tensor(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.nn.Parameter, torch.Tensor)
        and (tensor.is_cpu or tensor.is_cuda or tensor.is_meta)
        and is_dense(tensor)
        and (not tensor.is_inference() or torch.is_inference_mode_enabled())
    )


def plain_state(model: object, stored: Container[str]) -> dict[str, torch.Tensor] | None:
    """The tensors that `load_state_dict` would fill, in its order, or None if it might do anything else."""
    if not isinstance(model, torch.nn.Module) or torch.__future__.get_swap_module_params_on_conversion():
        return None
    state, kinds = {}, set()
    for prefix, module in _walk(model):
        kinds.add(type(module))
        if (
            not _METHODS.isdisjoint(vars(module))
            or module._load_state_dict_pre_hooks
            or module._load_state_dict_post_hooks
            or module._state_dict_pre_hooks
            or module._state_dict_hooks
        ):
            return None
        if isinstance(module, batchnorm._NormBase) and any(
            (prefix + name in stored) != bool(module.track_running_stats) for name in _STATISTICS
        ):
            return None
        buffers = [it for it in module._buffers.items() if it[0] not in module._non_persistent_buffers_set]
        for name, tensor in (*module._parameters.items(), *buffers):
            if tensor is not None:
                if "." in name or not _is_plain_tensor(tensor):
                    return None
                state[prefix + name] = tensor
    return state if all(map(_has_own_methods, kinds)) else None


def _walk(module: torch.nn.Module, prefix: str = "") -> Iterable[tuple[str, torch.nn.Module]]:
    """Unlike `named_modules`, this cannot be overridden, and `load_state_dict` walks the same way."""
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from _walk(child, f"{prefix}{name}.")


def as_reported(model: torch.nn.Module, unexpected: list[str]) -> list[str]:
    """Orders names as `load_state_dict` does: by module. It ignores those below a child that is None."""
    if not unexpected:
        return []
    modules = {prefix: (place, module) for place, (prefix, module) in enumerate(_walk(model))}
    ranked: list[tuple[int, bool, int, str]] = []
    for name in unexpected:
        prefix, (head, dot, rest) = "", name.partition(".")
        while dot and f"{prefix}{head}." in modules:
            prefix, (head, dot, rest) = f"{prefix}{head}.", rest.partition(".")
        place, module = modules[prefix]
        if not (dot and head in module._modules):
            ranked.append((place, name != f"{prefix}_extra_state", len(ranked), name))
    return [it[-1] for it in sorted(ranked)]
