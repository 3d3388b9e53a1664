"""What copies cost, and which forms the driver accepts."""

import ctypes
import functools
import random
import time
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from .. import driver, vmm
from ..driver import call, download, get, outcome
from ..peer import Channel, Peer
from ..probe import KIB, MIB, Answer, gb_per_second, microseconds, need_kernels, probe, seconds_of

PIECE, PIECES = 4 * KIB, 2000
_HOST, _DEVICE, _IN_STREAM_ORDER, _OVERLAP_WITH_COMPUTE = 1, 2, 1, 1

# Each thread spins for a number of nanoseconds.
_SPIN = b"""
.version 7.0
.target sm_52
.address_size 64
.visible .entry spin(.param .u64 nanoseconds) {
    .reg .u64 %end, %now;
    .reg .pred %is_early;
    ld.param.u64 %end, [nanoseconds];
    mov.u64 %now, %globaltimer;
    add.u64 %end, %end, %now;
again:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %is_early, %now, %end;
    @%is_early bra again;
    ret;
}
"""


class _Side(ctypes.Structure):
    """The source or the destination of a 2D copy."""

    _fields_ = [
        ("x", c_size_t),
        ("y", c_size_t),
        ("kind", c_int),
        ("host", c_uint64),
        ("device", c_uint64),
        ("array", c_void_p),
        ("pitch", c_size_t),
    ]


class _Copy2D(ctypes.Structure):
    _fields_ = [("source", _Side), ("target", _Side), ("width", c_size_t), ("height", c_size_t)]


def _side(kind: int, address: int, pitch: int) -> _Side:
    return _Side(0, 0, kind, address * (kind == _HOST), address * (kind == _DEVICE), None, pitch)


def _batch(targets: list[int], sources: list[int], size: int, flags: int, stream: int) -> Callable[[], None]:
    count = len(targets)
    lists = [(c_uint64 * count)(*values) for values in (targets, sources, [size] * count)]
    arguments = *lists, count, (c_int * 6)(_IN_STREAM_ORDER, 0, 0, 0, 0, flags), (c_size_t * 1)(0), 1
    if hasattr(driver.library(), "cuMemcpyBatchAsync_v2"):
        return lambda: call("cuMemcpyBatchAsync_v2", *arguments, stream)
    return lambda: call("cuMemcpyBatchAsync", *arguments, byref(c_size_t()), stream)


def _until_done(work: Callable[[], object], stream: int, repeats: int = 5) -> float:
    def run() -> None:
        work()
        call("cuStreamSynchronize", stream)

    return seconds_of(run, repeats)


def _cost(work: Callable[[], object], stream: int, pieces: int) -> dict[str, float]:
    whole = _until_done(work, stream, 3)
    queueing = seconds_of(work)
    call("cuStreamSynchronize", stream)
    return {
        "queueing_us_per_piece": microseconds(queueing / pieces),
        "us_per_piece": microseconds(whole / pieces),
    }


def _noise(nbytes: int) -> tuple[int, bytes]:
    address, data = driver.pinned(nbytes), random.randbytes(nbytes)
    ctypes.memmove(address, data, nbytes)
    return address, data


@probe("How fast are pinned copies in each direction, both at once, and within the GPU?", is_timed=True)
def copy_rates() -> Answer:
    driver.start()
    size, up, down = 64 * MIB, driver.new_stream(), driver.new_stream()
    host, other_host = driver.pinned(size), driver.pinned(size)
    gpu, other_gpu = driver.allocate(size), driver.allocate(size)
    copies = {
        "to_gpu": ("cuMemcpyHtoDAsync_v2", gpu, host),
        "from_gpu": ("cuMemcpyDtoHAsync_v2", host, gpu),
        "within_gpu": ("cuMemcpyDtoDAsync_v2", gpu, other_gpu),
    }
    for name, copy in copies.items():
        rates = {}
        for nbytes in 256 * KIB, 2 * MIB, 16 * MIB, size:
            seconds = _until_done(functools.partial(call, *copy, nbytes, up), up)
            rates[f"{nbytes // KIB} KiB"] = gb_per_second(nbytes, seconds)
        yield {f"{name}_gb_per_second": rates}

    def both() -> None:
        call("cuMemcpyDtoHAsync_v2", other_host, other_gpu, size, down)
        call("cuMemcpyHtoDAsync_v2", gpu, host, size, up)
        call("cuStreamSynchronize", down)

    yield {"both_directions_gb_per_second": gb_per_second(2 * size, _until_done(both, up))}


@probe("How long do twenty fills of 8 MiB keep a stream busy?", is_timed=True)
def duration_of_fills() -> Answer:
    driver.start()
    memory, stream = driver.allocate(8 * MIB), driver.new_stream()

    def fill() -> None:
        for value in range(20):
            call("cuMemsetD8Async", memory, value, 8 * MIB, stream)

    yield {"us": microseconds(_until_done(fill, stream))}


@probe("What does a piece of 4 KiB cost alone and in a batch, also across allocations?", is_timed=True)
def batched_copies() -> Answer:
    driver.start()
    stream, (host, data) = driver.new_stream(), _noise(PIECE * PIECES)
    sources = [host + index * PIECE for index in range(PIECES)]
    one, several = driver.allocate(2 * PIECE * PIECES), [driver.allocate(2 * MIB) for _ in range(8)]
    within = [one + 2 * index * PIECE for index in range(PIECES)]
    across = [several[index % 8] + index // 8 * 2 * PIECE for index in range(PIECES)]

    # Most of the cost of these calls is Python's, so that of a call that does nothing is given too.
    copy, nothing = driver.function("cuMemcpyHtoDAsync_v2"), driver.function("cuDriverGetVersion")
    calls = [
        driver.widen((target, source, PIECE, stream)) for target, source in zip(within, sources, strict=True)
    ]
    idle = [byref(c_int()), *calls[0][1:]]
    yield {
        "single_calls": _cost(lambda: [copy(*arguments) for arguments in calls], stream, PIECES),
        "calls_that_do_nothing": _cost(lambda: [nothing(*idle) for _ in calls], stream, PIECES),
    }

    def measure(targets: list[int], sources: list[int], flags: int) -> dict[str, Any]:
        for target in targets[0], targets[-1]:
            driver.upload(target, bytes(PIECE))
        cost = _cost(_batch(targets, sources, PIECE, flags, stream), stream, PIECES)
        ends = download(targets[0], PIECE) + download(targets[-1], PIECE)
        return cost | {"bytes_are_right": ends == data[:PIECE] + data[-PIECE:]}

    cases = {
        "batch": (within, sources, 0),
        "batch_across_allocations": (across, sources, 0),
        "batch_that_prefers_overlap": (within, sources, _OVERLAP_WITH_COMPUTE),
        "batch_within_gpu": (across, within, 0),
        "batch_within_gpu_that_prefers_overlap": (across, within, _OVERLAP_WITH_COMPUTE),
    }
    for name, case in cases.items():
        yield {name: outcome(functools.partial(measure, *case))}


@probe("What does a row of a 2D copy cost, and which pitches does the driver accept?", is_timed=True)
def copies_in_two_dimensions() -> Answer:
    driver.start()
    stream, (host, data) = driver.new_stream(), _noise(2 * PIECE * PIECES)
    source, target = driver.allocate(len(data)), driver.allocate(len(data))
    driver.upload(source, data)

    def measure(kind: int, start: int, width: int, pitch: int) -> dict[str, Any]:
        driver.upload(target, bytes(width * PIECES))
        copy = _Copy2D(_side(kind, start, pitch), _side(_DEVICE, target, width), width, PIECES)
        cost = _cost(lambda: call("cuMemcpy2DAsync_v2", byref(copy), stream), stream, PIECES)
        expected = b"".join(data[row * pitch :][:width] for row in (0, PIECES - 1))
        ends = download(target, width) + download(target + width * (PIECES - 1), width)
        return cost | {"bytes_are_right": ends == expected}

    for place, kind, start in ("to_gpu", _HOST, host), ("within_gpu", _DEVICE, source):
        for width, pitch in (PIECE, 2 * PIECE), (1001, 3001), (2, 4096):
            name = f"{place}_width_{width}_pitch_{pitch}"
            yield {name: outcome(functools.partial(measure, kind, start, width, pitch))}


@probe("May one copy span two allocations, two mapped chunks, or two pinned ranges?", may_crash=True)
def copies_across_allocations() -> Answer:
    driver.start()
    stream, (host, data) = driver.new_stream(), _noise(2 * PIECE)

    def rows(first: int, second: int) -> bool:
        copy = _Copy2D(_side(_HOST, host, PIECE), _side(_DEVICE, first, second - first), PIECE, 2)
        _until_done(lambda: call("cuMemcpy2DAsync_v2", byref(copy), stream), stream, 1)
        return download(first, PIECE) + download(second, PIECE) == data

    def plain(target: int, source: int) -> bool:
        _until_done(lambda: call("cuMemcpyHtoDAsync_v2", target, source, len(data), stream), stream, 1)
        return download(target, PIECE) + download(target + PIECE, PIECE) == data

    chunks = vmm.reserve(2)
    for index in range(2):
        vmm.map_at(chunks + index * vmm.CHUNK, vmm.create())
    yield {"plain_across_chunks": outcome(lambda: plain(chunks + vmm.CHUNK - PIECE, host))}
    yield {"rows_across_chunks": outcome(lambda: rows(chunks, chunks + vmm.CHUNK))}
    first, second = sorted(driver.allocate(2 * MIB) for _ in range(2))
    yield {"rows_across_allocations": outcome(lambda: rows(first, second))}
    halves = driver.host_memory(2 * MIB)
    for half in halves, halves + MIB:
        call("cuMemHostRegister_v2", half, MIB, driver.PORTABLE)
    ctypes.memmove(halves + MIB - PIECE, data, len(data))
    yield {"plain_across_pinned_ranges": outcome(lambda: plain(first, halves + MIB - PIECE))}


@probe("Which copies wait for a time slice while another process runs a kernel?", is_timed=True)
def copies_beside_a_kernel() -> Answer:
    def spin(channel: Channel) -> None:
        driver.start()
        kernel, duration = (
            get("cuModuleGetFunction", get("cuModuleLoadData", _SPIN), b"spin"),
            c_uint64(10**9),
        )
        channel.send()
        channel.receive()
        parameters = (c_void_p * 1)(ctypes.addressof(duration))
        call("cuLaunchKernel", kernel, 1, 1, 1, 32, 1, 1, 0, 0, parameters, None)
        channel.send()
        call("cuCtxSynchronize")

    need_kernels()
    job = Peer(spin)
    driver.start()
    size, stream = 2 * MIB, driver.new_stream()
    host, gpu, other = driver.pinned(size), driver.allocate(size), driver.allocate(size)
    copies = {
        "to_gpu": lambda: call("cuMemcpyHtoDAsync_v2", gpu, host, size, stream),
        "from_gpu": lambda: call("cuMemcpyDtoHAsync_v2", host, gpu, size, stream),
        "within_gpu": lambda: call("cuMemcpyDtoDAsync_v2", gpu, other, size, stream),
    }
    if hasattr(driver.library(), "cuMemcpyBatchAsync"):
        copies["within_gpu_preferring_overlap"] = _batch([gpu], [other], size, _OVERLAP_WITH_COMPUTE, stream)

    def times() -> dict[str, float]:
        return {name: microseconds(_until_done(copy, stream, 15)) for name, copy in copies.items()}

    job.receive()
    yield {"idle_us": times()}
    job.send()
    job.receive()
    began = time.monotonic()
    time.sleep(0.02)
    yield {"beside_the_kernel_us": times(), "kernel_ran_throughout": time.monotonic() - began < 0.95}
    job.receive()


@probe("Which other streams share a queue with a held stream, and so wait with it?", may_crash=True)
def streams_that_share_a_queue() -> Answer:
    need_kernels()
    driver.start()
    host, gpu, streams = driver.pinned(MIB), driver.allocate(MIB), [driver.new_stream() for _ in range(40)]
    urgent = [get("cuStreamCreateWithPriority", driver.NON_BLOCKING, -1) for _ in range(20)]
    event_flags = 2
    work: dict[str, Callable[[int], None]] = {
        "event": lambda _: None,
        "copy": lambda stream: call("cuMemcpyHtoDAsync_v2", gpu, host, MIB, stream),
    }
    for name, queue in work.items():
        for kind, others in ("ordinary", streams[1:]), ("high_priority", urgent):
            events = [get("cuEventCreate", event_flags) for _ in others]
            with driver.held(streams[0]):
                call("cuMemsetD8Async", gpu, 0, MIB, streams[0])
                for stream, event in zip(others, events, strict=True):
                    queue(stream)
                    call("cuEventRecord", event, stream)
                time.sleep(0.1)
                late = [at for at, it in enumerate(events) if driver.attempt("cuEventQuery", it) != driver.OK]
            call("cuCtxSynchronize")
            yield {f"{kind}_streams_whose_{name}_waits": late}
