"""Finds the tensors of a model that share memory. A file stores one name for each such group."""

from collections.abc import Collection, Container, Mapping
from typing import Any

import torch

from .._storages import extent


def identity(tensor: torch.Tensor) -> object:
    """Equal for two tensors exactly if they have the same elements in the same places."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def by_storage(state: Mapping[str, Any]) -> list[list[str]]:
    """The names of the tensors in each storage. Meta, sparse and wrapped tensors have none."""
    groups: dict[object, list[str]] = {}
    for name, tensor in state.items():
        if not isinstance(tensor, torch.Tensor):
            continue
        try:
            storage = tensor.untyped_storage()
            address, nbytes = storage.data_ptr(), storage.nbytes()
        except RuntimeError:
            continue
        if address and nbytes:
            groups.setdefault((tensor.device, address, nbytes), []).append(name)
    return list(groups.values())


def fills_its_storage(tensor: torch.Tensor) -> bool:
    return not tensor.storage_offset() and tensor.nbytes == tensor.untyped_storage().nbytes()


def aliases(state: Mapping[str, Any], stored: Container[str] = ()) -> dict[str, str]:
    """Maps each name that a file need not store to the name that covers it.

    As in the safetensors library, that is the first in sorted order that fills the storage, and preferably
    a `stored` one. If none fills it, only identical views cover each other.
    """
    found: dict[str, str] = {}
    for names in by_storage(state):
        if len(names) == 1:
            continue
        ranked = sorted(names, key=lambda name: (name not in stored, name))
        whole = next((name for name in ranked if fills_its_storage(state[name])), None)
        first: dict[object, str] = {}
        for name in ranked:
            first.setdefault(identity(state[name]), name)
        for name in sorted(names):
            if (kept := first[identity(state[name])] if whole is None else whole) != name:
                found[name] = kept
    return found


def overlapping(state: Mapping[str, torch.Tensor]) -> set[str]:
    """The names of the tensors whose memory, from first element to last, meets that of another."""
    extents = [(tensor.data_ptr(), extent(tensor), name) for name, tensor in state.items() if tensor.nbytes]
    # The host and all GPUs share one address space.
    found: set[str] = set()
    end, furthest = 0, ""
    for start, nbytes, name in sorted(extents):
        if start < end:
            found.update((name, furthest))
        if start + nbytes > end:
            end, furthest = start + nbytes, name
    return found


def repeats_elements(tensor: torch.Tensor) -> bool:
    """Whether two of the tensor's elements may be at one address, as after `expand` or `unfold`."""
    if tensor.is_contiguous():
        return False
    reach = 0
    for stride, length in sorted(zip(tensor.stride(), tensor.shape)):
        if length > 1 and stride <= reach:
            return True
        reach += stride * (length - 1)
    return False


def agree(targets: Collection[tuple[torch.Tensor, torch.Tensor]]) -> bool:
    """Given views of one storage and the values for each, whether all can hold their values at once."""
    if any(view.shape != values.shape for view, values in targets):
        return False
    wanted = [values.to("cpu", view.dtype) for view, values in targets]
    if len({identity(view) for view, _ in targets}) == 1:
        return all(_are_equal(it, wanted[0]) for it in wanted[1:])
    # Copy the values in turn into a stand-in for the storage, and see whether any was overwritten.
    scratch = torch.UntypedStorage(max(view.untyped_storage().nbytes() for view, _ in targets), device="cpu")
    mirrors = []
    for (view, _), values in zip(targets, wanted):
        mirror = values.new_empty(0).set_(scratch, view.storage_offset(), view.shape, view.stride())
        mirrors.append(mirror.copy_(values))
    return all(map(_are_equal, mirrors, wanted))


def _are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Compares bits, since NaN does not equal itself. Wider integers are faster to compare."""
    kind = {1: torch.int8, 2: torch.int16, 4: torch.int32}.get(one.itemsize, torch.int64)
    return torch.equal(one.unsqueeze(-1).view(kind), other.unsqueeze(-1).view(kind))
