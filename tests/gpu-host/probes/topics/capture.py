"""What another thread may do while a job captures a graph, or has work queued."""

import functools
import mmap
from collections.abc import Callable
from ctypes import byref, c_uint64
from typing import Any

from .. import driver, vmm
from ..driver import GLOBAL_CAPTURE, RELAXED_CAPTURE, Worker, attempt, call, get
from ..probe import MIB, Answer, probe


def _calls() -> dict[str, Callable[[], Any]]:
    """Each call, with what it needs made beforehand."""
    stream, event = driver.new_stream(), get("cuEventCreate", driver.NO_TIMING)
    call("cuEventRecord", event, stream)
    call("cuStreamSynchronize", stream)
    memory, spare, source = driver.allocate(2 * MIB), driver.allocate(2 * MIB), driver.pinned(MIB)
    unpinned, spare_pinned, spare_stream = driver.host_memory(MIB), driver.pinned(MIB), driver.new_stream()
    chunk = vmm.map_at(vmm.reserve(1), vmm.create())
    arguments: dict[str, tuple[Any, ...]] = {
        "cuEventQuery": (event,),
        "cuEventSynchronize": (event,),
        "cuStreamQuery": (stream,),
        "cuStreamSynchronize": (stream,),
        "cuStreamWaitEvent": (stream, event, 0),
        "cuEventRecord": (event, stream),
        "cuMemcpyHtoDAsync_v2": (memory, source, mmap.PAGESIZE, stream),
        "cuStreamCreate": (byref(c_uint64()), driver.NON_BLOCKING),
        "cuStreamDestroy_v2": (spare_stream,),
        "cuPointerGetAttribute": (byref(c_uint64()), driver.BUFFER_ID, memory),
        "cuIpcGetMemHandle": (byref(driver.IpcHandle()), memory),
        "cuMemRetainAllocationHandle": (byref(c_uint64()), chunk),
        "cuMemAlloc_v2": (byref(c_uint64()), 2 * MIB),
        "cuMemFree_v2": (spare,),
        "cuMemHostRegister_v2": (unpinned, MIB, driver.PORTABLE),
        "cuMemHostUnregister": (spare_pinned,),
        "cuCtxSynchronize": (),
    }
    return {name: functools.partial(attempt, name, *values) for name, values in arguments.items()}


def _beside_a_capture(mode: int) -> Answer:
    driver.start()
    target = driver.allocate(2 * MIB)
    for name, work in _calls().items():
        stream = driver.new_stream()
        call("cuStreamBeginCapture_v2", stream, GLOBAL_CAPTURE)
        call("cuMemsetD8Async", target, 1, 16, stream)
        result = Worker(mode, work).result()
        is_intact = attempt("cuStreamEndCapture", stream, byref(c_uint64())) == driver.OK
        yield {name: {"result": result, "capture_is_intact": is_intact}}


@probe("Which calls on a thread in the default mode break another thread's global capture?", may_crash=True)
def capture_beside_a_default_thread() -> Answer:
    yield from _beside_a_capture(GLOBAL_CAPTURE)


@probe("Which calls on a thread in the relaxed mode break another thread's global capture?", may_crash=True)
def capture_beside_a_relaxed_thread() -> Answer:
    yield from _beside_a_capture(RELAXED_CAPTURE)


@probe("Which calls on a relaxed thread wait for the work that is queued on another stream?", may_crash=True)
def waits_for_other_streams() -> Answer:
    driver.start()
    target, source, stream = driver.allocate(2 * MIB), driver.pinned(MIB), driver.new_stream()
    for name, work in _calls().items():
        with driver.held(stream):
            call("cuMemcpyHtoDAsync_v2", target, source, MIB, stream)
            worker = Worker(RELAXED_CAPTURE, work)
            waits = not worker.ends_within(0.5)
        yield {name: {"result": worker.result(), "waits": waits}}
        call("cuStreamSynchronize", stream)
