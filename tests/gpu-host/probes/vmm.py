"""The driver's virtual memory calls, used as PyTorch's expandable segments use them."""

import ctypes
from ctypes import byref, c_int, c_ubyte, c_void_p

from .driver import call, get
from .probe import MIB

CHUNK = 2 * MIB
_PINNED, _DESCRIPTOR, _DEVICE, _READ_WRITE = 1, 1, 1, 3


class _Properties(ctypes.Structure):
    _fields_ = [
        ("type", c_int),
        ("handle_types", c_int),
        ("location_type", c_int),
        ("location", c_int),
        ("windows_only", c_void_p),
        ("compression", c_ubyte),
        ("is_for_rdma", c_ubyte),
        ("unused", c_ubyte * 6),
    ]


def create(is_for_rdma: bool = False) -> int:
    properties = _Properties(_PINNED, _DESCRIPTOR, _DEVICE, 0, None, 0, is_for_rdma)
    return get("cuMemCreate", CHUNK, byref(properties), 0)


def reserve(chunks: int) -> int:
    return get("cuMemAddressReserve", chunks * CHUNK, 0, 0, 0)


def map_at(address: int, handle: int) -> int:
    call("cuMemMap", address, CHUNK, 0, handle, 0)
    call("cuMemSetAccess", address, CHUNK, (c_int * 3)(_DEVICE, 0, _READ_WRITE), 1)
    return address


def export(handle: int) -> int:
    descriptor = c_int(-1)
    call("cuMemExportToShareableHandle", byref(descriptor), handle, _DESCRIPTOR, 0)
    return descriptor.value


def open_import(descriptor: int) -> int:
    """Maps an exported chunk, and returns its address."""
    return map_at(reserve(1), get("cuMemImportFromShareableHandle", descriptor, _DESCRIPTOR))


def retained(address: int) -> int:
    """The value of the handle that is mapped at an address."""
    handle = get("cuMemRetainAllocationHandle", address)
    call("cuMemRelease", handle)
    return handle
