"""DeepSpeed's page-locked tensors, in memory that the daemon can reach. All handles share this registry."""

import sys
import weakref

import torch

from .. import _native
from .._client import tensor_in
from .._pinning import pin_if_possible

_LOCKED: weakref.WeakValueDictionary[int, _native.Buffer] = weakref.WeakValueDictionary()


def new_locked(count: int, dtype: torch.dtype, for_cuda: bool = False) -> torch.Tensor:
    if not 0 <= count * dtype.itemsize <= sys.maxsize:
        raise ValueError(f"cannot allocate {count} elements; check the count")
    buffer = _native.alloc(count * dtype.itemsize, "cpu")
    buffer._on_fork("copy_if_small")
    if for_cuda:
        pin_if_possible(buffer, torch.cuda.current_device())
    _LOCKED[buffer.address] = buffer
    return tensor_in(buffer, 0, (count,), dtype)


def free(address: int) -> bool:
    """Forgets the tensor. Its memory is freed with its last view, so a stale view is harmless."""
    return _LOCKED.pop(address, None) is not None


def is_locked(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and _native.shared_start(tensor.data_ptr(), 1) in _LOCKED


class pin_handle:
    """The handle of DeepSpeed's pin_memory op."""

    def new_cpu_locked_tensor(self, num_elem: int, example_tensor: torch.Tensor) -> torch.Tensor:
        return new_locked(num_elem, example_tensor.dtype)

    def free_cpu_locked_tensor(self, locked_tensor: torch.Tensor) -> bool:
        return free(locked_tensor.data_ptr())

    def free_cpu_locked_tensor_by_ptr(self, address: int) -> bool:
        return free(address)

    def is_pinned(self, buffer: torch.Tensor) -> bool:
        return is_locked(buffer) or buffer.is_pinned()
