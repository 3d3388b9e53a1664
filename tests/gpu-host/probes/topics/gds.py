"""cuFile, and whether it really uses GPUDirect Storage."""

import contextlib
import ctypes
import os
import platform
import stat
import tempfile
import threading
from pathlib import Path
from typing import Any

from .. import cufile, driver, uring, vmm
from ..driver import OK
from ..peer import JOB_USER, Channel, Peer
from ..probe import MIB, Answer, Skip, need_root, probe

DATA = bytes(range(256)) * (MIB // 256)
_SETRESUID = {"x86_64": 117, "aarch64": 147}
_NEW_MOUNTS, _BIND, _PRIVATE_TREE = 0x2_0000, 0x1000, 0x4_4000


def _has_nvidia_fs() -> bool:
    return Path("/proc/driver/nvidia-fs").exists()


def _read(handle: int, address: int) -> str:
    driver.upload(address, bytes(len(DATA)))
    result = cufile.transfer("cuFileRead", handle, address, len(DATA))
    return "other bytes were read" if result == OK and driver.download(address, len(DATA)) != DATA else result


def _try_file(path: str) -> dict[str, str]:
    result, handle = cufile.register(descriptor := cufile.new_file(path, DATA))
    results = {"register": result}
    if result == OK:
        results["read"] = _read(handle, address := driver.allocate(2 * MIB))
        cufile.library().cuFileHandleDeregister(ctypes.c_uint64(handle))
        driver.call("cuMemFree_v2", address)
    os.close(descriptor)
    return results


@probe("With compatibility mode off, which call refuses a mount that has no GDS?", may_crash=True)
def mount_without_gds() -> Answer:
    driver.start()
    yield {"nvidia_fs_is_loaded": _has_nvidia_fs()}
    yield {"open": (result := cufile.open_driver(allows_compat_mode=False))}
    if result == OK:
        yield {"properties": cufile.properties(), "this_folder": _try_file("file")}
        with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
            yield {"tmpfs": _try_file(file.name)}


def _properties(_: Channel | None = None) -> dict[str, Any]:
    driver.start()
    result = cufile.open_driver(allows_compat_mode=True)
    return {"open": result, **(cufile.properties() if result == OK else {})}


@probe("Do cuFile's properties show P2PDMA on a host that has no nvidia-fs?", may_crash=True)
def properties_without_nvidia_fs() -> Answer:
    if _has_nvidia_fs():
        raise Skip("it needs a host without nvidia-fs")
    with contextlib.suppress(OSError):
        yield {"kernel_has_p2pdma": "p2pdma_pgmap_ops" in Path("/proc/kallsyms").read_text()}
    yield _properties()


@probe("Does hiding /proc/kallsyms, as ProtectKernelTunables does, turn P2PDMA off?", may_crash=True)
def p2pdma_without_kallsyms() -> Answer:
    def hidden(_: Channel) -> dict[str, Any]:
        libc = ctypes.CDLL(None)
        # The mount exists only in this process's own namespace.
        if (
            libc.unshare(_NEW_MOUNTS)
            or libc.mount(None, b"/", None, _PRIVATE_TREE, None)
            or libc.mount(b"/dev/null", b"/proc/kallsyms", None, _BIND, None)
        ):
            raise Skip("it needs the right to make a mount namespace")
        return _properties()

    usual = Peer(_properties).receive()
    if usual.get("nvfs_major") or not usual.get("status_flags"):
        raise Skip("it needs a host whose GPUDirect Storage is P2PDMA alone")
    yield {"visible": usual, "hidden": Peer(hidden).result_or_signal()}


@probe("Can cuFile be opened again after it was closed with the GPU's context?", may_crash=True)
def reopening_cufile() -> Answer:
    for name in "first", "second":
        driver.start()
        results: dict[str, Any] = {"open": cufile.open_driver(allows_compat_mode=True)}
        if results["open"] == OK:
            results |= cufile.properties() | _try_file(name)
            results["close"] = cufile.attempt("cuFileDriverClose_v2")
        elif name == "first":
            raise Skip(f"cuFile does not open here at all: it gave {results['open']}")
        driver.call("cuCtxSetCurrent", 0)
        driver.call("cuDevicePrimaryCtxRelease_v2", driver.get("cuDeviceGet", 0))
        yield {name: results}


@probe("Does cuFile read into imported memory, registered or not?", may_crash=True)
def gds_into_imported_memory() -> Answer:
    def try_imports(channel: Channel) -> dict[str, Any]:
        driver.start()
        handle = cufile.open_with_gds(cufile.new_file("file", DATA))
        channel.send()
        exported = channel.receive()

        def try_memory(address: int) -> dict[str, str]:
            results = {"unregistered_read": _read(handle, address)}
            results["register"] = cufile.attempt("cuFileBufRegister", address, len(DATA), 0)
            return results | (
                {"registered_read": _read(handle, address)} if results["register"] == OK else {}
            )

        return {
            "own": try_memory(driver.allocate(2 * MIB)),
            "legacy_handle": driver.outcome(lambda: try_memory(driver.open_import(exported))),
            "descriptor": driver.outcome(lambda: try_memory(vmm.open_import(channel.descriptors[0]))),
        }

    peer = Peer(try_imports)
    peer.receive()
    driver.start()
    peer.send(driver.export(driver.allocate(2 * MIB)), [vmm.export(vmm.create(is_for_rdma=True))])
    yield {"result": peer.result_or_signal()}


def _written_by_thread() -> dict[int, int]:
    written = {}
    for path in Path("/proc/self/task").glob("*/io"):
        with contextlib.suppress(OSError):
            counters = dict(line.split(": ") for line in path.read_text().splitlines())
            written[int(path.parent.name)] = max(int(counters["wchar"]), int(counters["write_bytes"]))
    return written


@probe("Does cuFile write on the calling thread, with that thread's credentials?", may_crash=True)
def credentials_of_a_gds_write() -> Answer:
    need_root()
    driver.start()
    size, descriptor = 16 * MIB, cufile.new_file("file", b"")
    handle, memory = cufile.open_with_gds(descriptor), driver.allocate(size)
    cufile.attempt("cuFileBufRegister", memory, size, 0)
    # The kernel clears this bit when anyone but root writes.
    os.fchown(descriptor, JOB_USER, JOB_USER)
    os.fchmod(descriptor, stat.S_ISUID | 0o600)

    before, unchanged = _written_by_thread(), 0xFFFF_FFFF
    # The C library's wrapper would change every thread.
    uring.system_call(_SETRESUID[platform.machine()], unchanged, JOB_USER, unchanged)
    result = cufile.transfer("cuFileWrite", handle, memory, size)
    uring.system_call(_SETRESUID[platform.machine()], unchanged, 0, unchanged)
    written = {thread: count - before.get(thread, 0) for thread, count in _written_by_thread().items()}
    yield {
        "write": result,
        "setuid_bit_was_cleared": not os.fstat(descriptor).st_mode & stat.S_ISUID,
        "bytes_on_the_calling_thread": written.pop(threading.get_native_id(), None),
        "bytes_on_other_threads": sum(written.values()),
    }
