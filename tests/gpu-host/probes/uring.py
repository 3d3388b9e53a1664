"""As much of io_uring as the probes need."""

import ctypes
import errno
import mmap
import os
import struct
from ctypes import c_int, c_uint64
from typing import Any

from .driver import widen
from .probe import Skip

READ, _WRITE, CANCEL, READ_FIXED = 22, 23, 14, 4
REGISTER_BUFFERS, UNREGISTER_BUFFERS, REGISTER_FILES, _REGISTER_PROBE, REGISTER_TABLE = 0, 1, 2, 8, 15
_SETUP, _ENTER, _REGISTER = 425, 426, 427
_ENTRIES, _ENTRIES_OFFSET = 8, 0x1000_0000
_LIBC = ctypes.CDLL(None, use_errno=True)


def system_call(number: int, *arguments: Any) -> int:
    result: int = _LIBC.syscall(*widen((number, *arguments)))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def error_name(code: int | None) -> str:
    return errno.errorcode.get(code or 0, str(code))


class Ring:
    """It takes at most eight requests, and stays open for as long as the process lives."""

    def __init__(self) -> None:
        parameters = (ctypes.c_uint32 * 30)()
        try:
            self._descriptor = system_call(_SETUP, _ENTRIES, parameters)
        except OSError as error:
            raise Skip(f"io_uring is not available ({error.strerror})") from None
        operations = ctypes.create_string_buffer(16 + 8 * 256)
        self.register(_REGISTER_PROBE, operations, 256)
        if not all(operations.raw[16 + 8 * code + 2] & 1 for code in (READ, _WRITE)):
            raise Skip("io_uring is not available (it has no plain reads and writes here)")
        self._tail, self._indexes = parameters[11], parameters[16]
        self._completed, self._completions = parameters[21], parameters[25]
        size = max(self._indexes + 4 * _ENTRIES, self._completions + 16 * parameters[1])
        self._rings = mmap.mmap(self._descriptor, size)
        self._requests = mmap.mmap(self._descriptor, 64 * _ENTRIES, offset=_ENTRIES_OFFSET)
        self._count = 0

    def register(self, what: int, argument: Any, count: int) -> str:
        """Returns "ok" or the name of the error."""
        try:
            system_call(_REGISTER, self._descriptor, what, argument, count)
        except OSError as error:
            return error_name(error.errno)
        return "ok"

    def register_buffer(self, address: int, nbytes: int) -> str:
        return self.register(REGISTER_BUFFERS, (c_uint64 * 2)(address, nbytes), 1)

    def register_file(self, descriptor: int) -> str:
        return self.register(REGISTER_FILES, (c_int * 1)(descriptor), 1)

    def submit(self, operation: int, descriptor: int, address: int, nbytes: int) -> int:
        """Returns the request's number, which is the address to give to CANCEL."""
        number, self._count = self._count, self._count + 1
        fields = operation, descriptor, 0, address, nbytes, number
        struct.pack_into("=B3xiQQI4xQ", self._requests, 64 * number, *fields)
        struct.pack_into("I", self._rings, self._indexes + 4 * number, number)
        struct.pack_into("I", self._rings, self._tail, self._count)
        system_call(_ENTER, self._descriptor, 1, 0, 0, 0, 0)
        return number

    def results(self, count: int) -> dict[int, int]:
        """Waits for that many requests in all, and returns each one's result, in the order they ended."""
        system_call(_ENTER, self._descriptor, 0, count, 1, 0, 0)
        [ended] = struct.unpack_from("I", self._rings, self._completed)
        places = range(self._completions, self._completions + 16 * ended, 16)
        return dict(struct.unpack_from("Qi", self._rings, place) for place in places)
