"""The CUDA driver, through ctypes."""

import contextlib
import ctypes
import functools
import mmap
import threading
from collections.abc import Callable, Iterator
from ctypes import byref, c_int, c_uint64
from typing import Any

from .probe import Skip, on_double

OK = "ok"
NON_BLOCKING, NO_TIMING, PORTABLE, DEVICE_MAP, LAZY_PEER_ACCESS = 1, 2, 1, 2, 1
GLOBAL_CAPTURE, RELAXED_CAPTURE = 0, 2
BUFFER_ID = 7


class IpcHandle(ctypes.Structure):
    _fields_ = [("data", ctypes.c_ubyte * 64)]


class CudaError(Exception):
    """A call failed. The text is its name and its error's."""


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def widen(arguments: tuple[Any, ...]) -> list[Any]:
    """ctypes would cut a plain integer to 32 bits."""
    return [c_uint64(argument) if isinstance(argument, int) else argument for argument in arguments]


def function(name: str) -> Any:
    if not hasattr(library(), name):
        raise Skip(f"{'the CUDA double' if on_double() else 'this driver'} has no {name}")
    return getattr(library(), name)


def attempt(name: str, *arguments: Any) -> str:
    """Makes a call, and returns "ok" or the name of its error."""
    code, text = function(name)(*widen(arguments)), ctypes.c_char_p()
    if code == 0:
        return OK
    library().cuGetErrorName(code, byref(text))
    return f"{(text.value or b'error').decode()} ({code})"


def call(name: str, *arguments: Any) -> None:
    if (result := attempt(name, *arguments)) != OK:
        raise CudaError(f"{name}: {result}")


def get(name: str, *arguments: Any) -> int:
    """Makes a call whose first parameter receives a number, an address or a handle."""
    value = c_uint64()
    call(name, byref(value), *arguments)
    return value.value


def outcome(work: Callable[[], Any]) -> Any:
    """The work's result, "ok" if it has none, or the call in it that failed."""
    try:
        result = work()
    except CudaError as error:
        return str(error)
    return OK if result is None else result


def start() -> None:
    """Makes the first GPU's primary context current on this thread."""
    call("cuInit", 0)
    call("cuCtxSetCurrent", get("cuDevicePrimaryCtxRetain", get("cuDeviceGet", 0)))


def allocate(nbytes: int) -> int:
    return get("cuMemAlloc_v2", nbytes)


def new_stream() -> int:
    return get("cuStreamCreate", NON_BLOCKING)


def address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


_MAPPINGS: list[mmap.mmap] = []


def host_memory(nbytes: int, descriptor: int = -1, advice: int | None = None) -> int:
    """Maps memory for as long as the process lives, and touches each page."""
    memory = mmap.mmap(descriptor, nbytes, mmap.MAP_PRIVATE if descriptor < 0 else mmap.MAP_SHARED)
    _MAPPINGS.append(memory)
    if advice is not None:
        with contextlib.suppress(OSError):
            memory.madvise(advice)
    ctypes.memset(address_of(memory), 0, nbytes)
    return address_of(memory)


def pinned(nbytes: int) -> int:
    address = host_memory(nbytes)
    call("cuMemHostRegister_v2", address, nbytes, PORTABLE | DEVICE_MAP)
    return address


def upload(address: int, data: bytes) -> None:
    call("cuMemcpyHtoD_v2", address, data, len(data))
    call("cuStreamSynchronize", 0)


def download(address: int, nbytes: int) -> bytes:
    data = ctypes.create_string_buffer(nbytes)
    call("cuMemcpyDtoH_v2", data, address, nbytes)
    return data.raw


def attribute(which: int, address: int) -> Any:
    """A pointer's attribute, or the error."""
    return outcome(lambda: get("cuPointerGetAttribute", which, address))


def export(address: int) -> bytes:
    handle = IpcHandle()
    call("cuIpcGetMemHandle", byref(handle), address)
    return bytes(handle)


def open_import(handle: bytes) -> int:
    return get("cuIpcOpenMemHandle_v2", IpcHandle.from_buffer_copy(handle), LAZY_PEER_ACCESS)


@contextlib.contextmanager
def held(stream: int) -> Iterator[None]:
    """Keeps a stream's work from running until the block ends."""
    word = pinned(mmap.PAGESIZE)
    on_gpu = word
    if hasattr(library(), "cuMemHostGetDevicePointer_v2"):
        on_gpu = get("cuMemHostGetDevicePointer_v2", word, 0)
    call("cuStreamWaitValue32_v2", stream, on_gpu, 1, 0)
    try:
        yield
    finally:
        ctypes.c_uint32.from_address(word).value = 1


class Worker:
    """Does some work on a thread of its own, in a given capture mode."""

    def __init__(self, mode: int, work: Callable[[], Any]) -> None:
        function("cuThreadExchangeStreamCaptureMode")
        self._result: Any = None
        self._is_ready = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(mode, work), daemon=True)
        self._thread.start()
        self._is_ready.wait()

    def _run(self, mode: int, work: Callable[[], Any]) -> None:
        try:
            start()
            call("cuThreadExchangeStreamCaptureMode", byref(c_int(mode)))
            self._is_ready.set()
            self._result = outcome(work)
        except Exception as error:
            self._result = error
            self._is_ready.set()

    def ends_within(self, seconds: float) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def result(self) -> Any:
        self._thread.join()
        if isinstance(self._result, Exception):
            raise self._result
        return self._result
