"""cuFile, through ctypes."""

import ctypes
import functools
import os
import sys
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64
from pathlib import Path
from typing import Any

from .driver import OK, widen
from .probe import Skip

NAME = "libcufile.so.0"
_ALLOW_COMPAT_MODE, _DESCRIPTOR = 1, 1


class _Status(ctypes.Structure):
    _fields_ = [("code", c_int), ("cuda_code", c_int)]


class _Properties(ctypes.Structure):
    _fields_ = [
        ("nvfs_major", c_uint),
        ("nvfs_minor", c_uint),
        ("sizes", c_size_t * 2),
        ("status_flags", c_uint),
        ("control_flags", c_uint),
        ("feature_flags", c_uint),
        ("unused", c_uint * 64),
    ]


def copies() -> list[Path]:
    """Those of NVIDIA's wheels and of the toolkit."""
    in_wheels = [copy for folder in sys.path for copy in Path(folder).glob(f"nvidia/*/lib/{NAME}")]
    return [*in_wheels, *Path("/usr/local").glob(f"cuda*/lib64/{NAME}")]


@functools.cache
def library() -> ctypes.CDLL:
    for name in NAME, *map(str, copies()):
        try:
            return ctypes.CDLL(name, use_errno=True)
        except OSError:
            continue
    raise Skip(f"this host has no {NAME}")


def attempt(name: str, *arguments: Any) -> str:
    """Makes a call, and returns "ok" or its error."""
    if not hasattr(library(), name):
        raise Skip(f"this cuFile has no {name}")
    function = getattr(library(), name)
    function.restype = _Status
    status = function(*widen(arguments))
    return f"error {status.code}" if status.code else OK


def open_driver(allows_compat_mode: bool) -> str:
    try:
        os.close(os.open("/proc/modules", os.O_RDONLY))
    except OSError:
        raise Skip("this kernel has no /proc/modules, without which cuFile hangs") from None
    attempt("cuFileSetParameterBool", _ALLOW_COMPAT_MODE, int(allows_compat_mode))
    return attempt("cuFileDriverOpen")


def properties() -> dict[str, int]:
    found = _Properties()
    if (result := attempt("cuFileDriverGetProperties", byref(found))) != OK:
        raise RuntimeError(f"cuFileDriverGetProperties: {result}")
    return {name: getattr(found, name) for name in ("nvfs_major", "status_flags", "control_flags")}


def register(descriptor: int) -> tuple[str, int]:
    """The result, and the file's handle."""
    handle, description = c_uint64(), (c_uint64 * 3)(_DESCRIPTOR, descriptor, 0)
    return attempt("cuFileHandleRegister", byref(handle), description), handle.value


def new_file(path: str, data: bytes) -> int:
    """Writes a file, and opens it for direct I/O where the filesystem has that."""
    Path(path).write_bytes(data)
    try:
        return os.open(path, os.O_RDWR | os.O_DIRECT)
    except OSError:
        return os.open(path, os.O_RDWR)


def open_with_gds(descriptor: int) -> int:
    """Opens cuFile and returns the file's handle, or skips where it would not use GPUDirect Storage."""
    if (result := open_driver(allows_compat_mode=False)) != OK:
        raise Skip(f"this host has no GPUDirect Storage: without compatibility mode, opening gave {result}")
    if not (properties()["nvfs_major"] or properties()["status_flags"]):
        raise Skip("this host has no GPUDirect Storage: cuFile reports neither nvidia-fs nor P2PDMA")
    result, handle = register(descriptor)
    if result != OK:
        raise Skip(f"this folder has no GPUDirect Storage: registering a file gave {result}")
    return handle


def transfer(name: str, handle: int, address: int, nbytes: int) -> str:
    """Calls cuFileRead or cuFileWrite from the start of the file, and again after a short count."""
    function, done = getattr(library(), name), 0
    function.restype = ctypes.c_ssize_t
    while done < nbytes:
        count = function(*widen((handle, address, nbytes - done, done, done)))
        if count <= 0:
            return f"returned {count}, with errno {ctypes.get_errno()}"
        done += count
    return OK
