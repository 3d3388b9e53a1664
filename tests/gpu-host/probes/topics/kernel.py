"""The kernel: memfds, io_uring, pages, mounts and cgroups."""

import contextlib
import ctypes
import fcntl
import functools
import mmap
import os
import platform
import struct
from pathlib import Path

from .. import driver, uring
from ..peer import Peer
from ..probe import MIB, Answer, Skip, microseconds, probe, seconds_of

_CURRENT_FOLDER, _DIRECT_IO_ALIGNMENT, _SPARSE = -100, 0x2000, 1


@probe("Does shrinking a mapped memfd kill its reader, and does the seal against shrinking prevent that?")
def shrinking_a_memfd() -> Answer:
    def read_after_shrinking(seals: int) -> str:
        os.ftruncate(descriptor := os.memfd_create("probe", os.MFD_ALLOW_SEALING), MIB)
        address = driver.host_memory(MIB, descriptor)
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, seals)
        with contextlib.suppress(PermissionError):
            os.ftruncate(descriptor, 0)
        ctypes.string_at(address, MIB)
        return "it reads on"

    yield {"unsealed": Peer(lambda _: read_after_shrinking(0)).result_or_signal()}
    yield {"sealed": Peer(lambda _: read_after_shrinking(fcntl.F_SEAL_SHRINK)).result_or_signal()}


@probe("Has this kernel's io_uring plain reads and writes, and each kind of empty buffer table?")
def io_uring_features() -> Answer:
    ring = uring.Ring()
    sparse = ctypes.create_string_buffer(struct.pack("2I", 4, _SPARSE), 32)
    yield {
        "kernel": platform.release(),
        "read_and_write": True,
        "sparse_table": ring.register(uring.REGISTER_TABLE, sparse, len(sparse)),
        "table_of_null_buffers": uring.Ring().register(uring.REGISTER_BUFFERS, bytes(16 * 4), 4),
    }


@probe("Does a direct read go on filling its buffer after a request to cancel it has been answered?")
def cancelling_a_direct_read() -> Answer:
    ring, size = uring.Ring(), 32 * MIB
    with open("file", "wb") as file:
        file.write(b"\1" * size)
        file.flush()
        os.fsync(file.fileno())
    try:
        descriptor = os.open("file", os.O_RDONLY | os.O_DIRECT)
    except OSError:
        raise Skip("this folder's filesystem has no O_DIRECT") from None
    address = driver.host_memory(size)
    read = ring.submit(uring.READ, descriptor, address, size)
    cancel = ring.submit(uring.CANCEL, -1, read, 0)
    results = ring.results(2)
    named = {number: uring.error_name(-code) if code < 0 else code for number, code in results.items()}
    yield {
        "cancel": named[cancel],
        "read": named[read],
        "cancel_was_answered_first": next(iter(results)) == cancel,
        "buffer_was_filled": ctypes.string_at(address + size - 1, 1) == b"\1",
    }


@probe("Does registering huge pages with io_uring cost more per byte as the buffer grows?", is_timed=True)
def registering_huge_pages() -> Answer:
    ring, largest = uring.Ring(), 512 * MIB
    address = driver.host_memory(largest, advice=mmap.MADV_HUGEPAGE)

    def register(nbytes: int) -> None:
        if (result := ring.register_buffer(address, nbytes)) != driver.OK:
            raise Skip(f"registering {nbytes // MIB} MiB gave {result}; it needs a higher RLIMIT_MEMLOCK")
        ring.register(uring.UNREGISTER_BUFFERS, None, 0)

    for nbytes in 32 * MIB, 128 * MIB, largest:
        seconds = seconds_of(functools.partial(register, nbytes), 3)
        yield {f"us_per_mib_of_{nbytes // MIB}": microseconds(seconds * MIB / nbytes)}


@probe("How large are pages and huge pages, and does direct I/O need less alignment than a mapping?")
def page_sizes() -> Answer:
    huge = Path("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size")
    yield {"page": mmap.PAGESIZE, "huge_page": int(huge.read_text()) if huge.exists() else None}
    Path("file").write_bytes(bytes(MIB))
    status = ctypes.create_string_buffer(256)
    ctypes.CDLL(None).statx(_CURRENT_FOLDER, b"file", 0, _DIRECT_IO_ALIGNMENT, status)
    is_reported = struct.unpack_from("I", status)[0] & _DIRECT_IO_ALIGNMENT
    yield {"reported_direct_alignment": struct.unpack_from("2I", status, 152) if is_reported else None}
    memory, accepted = memoryview(mmap.mmap(-1, MIB)), []
    for size in 1, 512, 4096, 65536:
        with contextlib.suppress(OSError):
            os.preadv(os.open("file", os.O_RDONLY | os.O_DIRECT), [memory[size : 2 * size]], size)
            accepted.append(size)
    yield {"least_direct_alignment": min(accepted, default=None)}


@probe("Which kinds of filesystem have a device whose major number is 0?")
def device_numbers() -> Answer:
    majors: dict[str, set[int]] = {}
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        kind = line.partition(" - ")[2].split()[0]
        majors.setdefault(kind, set()).add(int(line.split()[2].partition(":")[0]))
    yield {kind: sorted(numbers) for kind, numbers in sorted(majors.items())}
    yield {"this_folder": os.major(os.stat(".").st_dev)}


@probe("Does this pod's cgroup have a level for its quality of service class?")
def cgroup_of_a_pod() -> Answer:
    groups = Path("/proc/self/cgroup")
    paths = (
        [line for line in groups.read_text().splitlines() if "kubepods" in line] if groups.exists() else []
    )
    if not paths:
        raise Skip("it needs a Kubernetes pod that can see its whole cgroup path")
    yield {"path": paths[0], "has_a_class_level": "burstable" in paths[0] or "besteffort" in paths[0]}
