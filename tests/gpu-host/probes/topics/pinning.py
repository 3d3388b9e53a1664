"""Host memory that is pinned for CUDA."""

import ctypes
import functools
import mmap
import os
from collections.abc import Callable
from pathlib import Path

from .. import driver, uring
from ..driver import attempt, call
from ..probe import MIB, Answer, gb_per_second, probe, seconds_of

_COLLAPSE = 25


def _memfd(nbytes: int) -> int:
    os.ftruncate(descriptor := os.memfd_create("probe"), nbytes)
    return driver.host_memory(nbytes, descriptor)


def _reaches_the_gpu(address: int, data: bytes) -> bool:
    target, stream = driver.allocate(2 * MIB), driver.new_stream()
    call("cuMemcpyHtoDAsync_v2", target, address, len(data), stream)
    call("cuStreamSynchronize", stream)
    return driver.download(target, len(data)) == data


@probe("Does cuMemHostRegister accept a memfd, also one that another mapping has pinned?")
def pinning_a_memfd() -> Answer:
    driver.start()
    os.ftruncate(descriptor := os.memfd_create("probe"), 2 * MIB)
    for name in "first_mapping", "second_mapping":
        address, data = driver.host_memory(2 * MIB, descriptor), os.urandom(4096)
        result = attempt("cuMemHostRegister_v2", address, 2 * MIB, driver.PORTABLE)
        os.pwrite(descriptor, data, 0)
        yield {name: {"result": result, "bytes_are_right": _reaches_the_gpu(address, data)}}


@probe("Can CUDA and io_uring both register the same memory, in either order?")
def pinning_with_io_uring() -> Answer:
    driver.start()
    Path("file").write_bytes(data := os.urandom(4096))
    for kind, make in ("memfd", _memfd), ("anonymous", driver.host_memory):
        for order in ("cuda", "io_uring"), ("io_uring", "cuda"):
            ring, address, results = uring.Ring(), make(MIB), {}
            for who in order:
                results[who] = (
                    attempt("cuMemHostRegister_v2", address, MIB, driver.PORTABLE)
                    if who == "cuda"
                    else ring.register_buffer(address, MIB)
                )
            ring.submit(uring.READ_FIXED, os.open("file", os.O_RDONLY), address, len(data))
            ring.results(1)
            yield {f"{kind}_{order[0]}_first": results | {"bytes_are_right": _reaches_the_gpu(address, data)}}


def _huge_mib() -> int | None:
    """How much of this process is on huge pages, where the kernel says."""
    try:
        lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    except OSError:
        return None
    return sum(int(line.split()[1]) for line in lines if line.startswith(("AnonHuge", "ShmemPmd"))) >> 10


def _collapsed_memfd(nbytes: int) -> int:
    address = _memfd(nbytes)
    ctypes.CDLL(None).madvise(*driver.widen((address, nbytes, _COLLAPSE)))
    return address


@probe("How fast is pinning, and do huge pages speed it up?", is_timed=True)
def pinning_rates() -> Answer:
    driver.start()
    driver.pinned(MIB)
    size = 128 * MIB
    kinds: dict[str, Callable[[], int]] = {
        "small_pages": lambda: driver.host_memory(size, advice=mmap.MADV_NOHUGEPAGE),
        "huge_pages": lambda: driver.host_memory(size, advice=mmap.MADV_HUGEPAGE),
        "memfd": lambda: _memfd(size),
        "memfd_on_huge_pages": lambda: _collapsed_memfd(size),
    }

    def rates(address: int) -> dict[str, float]:
        pinning = seconds_of(lambda: call("cuMemHostRegister_v2", address, size, driver.PORTABLE))
        unpinning = seconds_of(lambda: call("cuMemHostUnregister", address))
        return {"pin": gb_per_second(size, pinning), "unpin": gb_per_second(size, unpinning)}

    for name, make in kinds.items():
        before, address, after = _huge_mib(), make(), _huge_mib()
        huge = None if before is None or after is None else after - before
        yield {
            name: {
                "mib_on_huge_pages": huge,
                "gb_per_second": driver.outcome(functools.partial(rates, address)),
            }
        }
