"""What the native module needs of PyTorch to protect a tensor during a transfer."""

from __future__ import annotations

import ctypes
import logging
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

from . import _native

# A `StorageImpl` has these fields after its reference counts: the address, the deleter, its context, the
# device, the size, whether the size is symbolic, and whether the storage can be resized.
_FIELDS = struct.Struct("QQQQQBB")
# The reference counts take two words in older releases of PyTorch, and one in newer ones.
_OFFSETS = 16, 24


def _find_fields(torch: Any) -> int | None:
    """The offset at which two sample storages have the expected fields, if there is one."""
    whole = torch.UntypedStorage(1234, device="cpu")
    part, start = whole[7:], whole.data_ptr()

    def fields(storage: Any, offset: int) -> tuple[int, ...]:
        address, _, context, _, *rest = _FIELDS.unpack(
            ctypes.string_at(storage._cdata + offset, _FIELDS.size)
        )
        return address, context, *rest

    # A slice cannot be resized, and its context is the storage that it is part of.
    expected = (start, start, 1234, 0, 1), (start + 7, whole._cdata, 1227, 0, 0)
    return next((at for at in _OFFSETS if (fields(whole, at), fields(part, at)) == expected), None)


def prepare() -> Callable[[Sequence[Any]], None]:
    """Returns a function that tells autograd of changed tensors. The native module calls this once."""
    torch = sys.modules["torch"]
    if (offset := _find_fields(torch)) is not None:
        _native.set_storage_fields_offset(offset)
    else:
        logging.getLogger("gpuferry").warning(
            "gpuferry: the storages of PyTorch %s are unknown to this release, so nothing stops a resize "
            "during a transfer; upgrade gpuferry, or wait for a transfer before resizing its tensor",
            torch.__version__,
        )
    increment: Callable[[Any], None] = getattr(torch._C, "_increment_version", lambda _: None)

    def increment_each(tensors: Sequence[Any]) -> None:
        for tensor in tensors:
            if not tensor.is_inference():
                increment(tensor)

    try:
        increment(())
    except (TypeError, RuntimeError):
        # In PyTorch 2.4, it takes one tensor and refuses an inference tensor.
        return increment_each
    return increment


def _tensor_count(storage: Any) -> int:
    """How many tensors use a storage. Its Python object holds one of the references."""
    # Older builds without CUDA lack that function. The count follows the pointer to the virtual table.
    count = getattr(sys.modules["torch"]._C, "_storage_Use_Count", None)
    return (count(storage._cdata) if count else ctypes.c_uint32.from_address(storage._cdata + 8).value) - 1


def has_tensors(storage: Any) -> bool:
    return _tensor_count(storage) > 0


def has_aliases(tensor: Any, storage: Any) -> bool:
    """Whether the storage has a tensor beyond this one's base and its views, as it has for `p.data`."""
    if (count := _tensor_count(storage)) == 1:
        return False
    # A base has one reference from its Python object, and one from each view.
    return bool(count > (tensor if (base := tensor._base) is None else base)._use_count())


def is_abandoned(tensor: Any, storage: Any, had_aliases: bool) -> bool:
    """Whether a tensor that only a read keeps was made from another, which has since left the storage."""
    base = tensor._base
    if not had_aliases and base is None:
        return False
    has_base = base is not None and base.untyped_storage()._cdata == storage._cdata
    if _tensor_count(storage) > 1 + has_base or tensor._use_count() > 1:
        return False
    if not has_base:
        return True
    if not had_aliases or base._use_count() > 2:
        return False
    # The references to a base that only its view keeps differ between releases of PyTorch.
    with sys.modules["torch"].inference_mode(False):
        view = sys.modules["torch"].empty(1, device="cpu")[:]
    unkept = view._base
    return sys.getrefcount(base) <= sys.getrefcount(unkept)


def extent(tensor: Any) -> int:
    """The bytes from a dense tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return int(tensor.nbytes)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return int((last + 1) * tensor.itemsize)


def check_allocated(tensor: Any) -> None:
    """Raises if a tensor's storage no longer holds its elements. PyTorch would crash on copying it."""
    nbytes = extent(tensor)
    if nbytes and tensor.storage_offset() * tensor.itemsize + nbytes > tensor.untyped_storage().nbytes():
        raise ValueError("the tensor's storage has been freed or shrunk; gather or allocate it first")
