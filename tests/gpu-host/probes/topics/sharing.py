"""GPU memory and events that cross between processes."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Callable
from ctypes import byref
from typing import Any

from .. import driver, uring, vmm
from ..driver import IpcHandle, attempt, call, download, get, outcome, upload
from ..peer import JOB_USER, SERVICE_USER, Channel, Peer, become
from ..probe import MIB, Answer, Skip, microseconds, need_root, probe, seconds_of

DATA = b"from the exporter"
_INTERPROCESS, _PIDFD_GETFD, _SET_TRACER = 4, 438, 0x59616D61


def _holds_data(address: int) -> str:
    return driver.OK if download(address, len(DATA)) == DATA else "other bytes were read"


def _new_allocation(nbytes: int = 2 * MIB) -> int:
    upload(address := driver.allocate(nbytes), DATA)
    return address


def _new_chunk() -> tuple[int, int]:
    """Its handle and its address."""
    upload(address := vmm.map_at(vmm.reserve(1), handle := vmm.create()), DATA)
    return handle, address


def _start_as(user: int | None) -> None:
    driver.library()
    if user is not None:
        become(user)
        if (result := attempt("cuInit", 0)) != driver.OK:
            raise Skip(f"user {user} cannot use the GPU: cuInit gave {result}")
    driver.start()


def _share(exporter: int | None, importer: int | None) -> Answer:
    def import_both(channel: Channel) -> dict[str, Any]:
        _start_as(importer)
        handle = channel.receive()
        return {
            "legacy_handle": outcome(lambda: _holds_data(driver.open_import(handle))),
            "descriptor": outcome(lambda: _holds_data(vmm.open_import(channel.descriptors[0]))),
        }

    peer = Peer(import_both)
    _start_as(exporter)
    message = driver.export(_new_allocation()), [vmm.export(_new_chunk()[0])]
    with contextlib.suppress(BrokenPipeError):
        peer.send(*message)
    yield peer.receive()


@probe("Can another process of the same user import GPU memory, by legacy handle and by descriptor?")
def import_by_the_same_user() -> Answer:
    yield from _share(None, None)


@probe("Can one ordinary user import another's GPU memory, by legacy handle and by descriptor?")
def import_by_another_user() -> Answer:
    need_root()
    yield from _share(JOB_USER, SERVICE_USER)


@probe("Can root import an ordinary user's GPU memory, by legacy handle and by descriptor?")
def import_by_root() -> Answer:
    need_root()
    yield from _share(JOB_USER, None)


@probe("Does a descriptor of GPU memory still import when it is fetched through /proc, or by pidfd_getfd?")
def descriptor_without_a_socket() -> Answer:
    def fetch(channel: Channel) -> dict[str, Any]:
        driver.start()
        number, exporter = channel.receive(), os.getppid()
        ways: dict[str, Callable[[], int]] = {
            "through_proc": lambda: os.open(f"/proc/{exporter}/fd/{number}", os.O_RDWR),
            "pidfd_getfd": lambda: uring.system_call(_PIDFD_GETFD, os.pidfd_open(exporter), number, 0),
        }
        results = {}
        for name, way in ways.items():
            try:
                results[name] = outcome(lambda: _holds_data(vmm.open_import(way())))  # noqa: B023
            except OSError as error:
                results[name] = f"fetching it gave {uring.error_name(error.errno)}"
        return results

    peer = Peer(fetch)
    # Under Yama, a child needs its parent's consent for that.
    ctypes.CDLL(None).prctl(_SET_TRACER, peer.pid, 0, 0, 0)
    driver.start()
    peer.send(vmm.export(_new_chunk()[0]))
    yield {"result": peer.result_or_signal()}


@probe("What do a context, an import and its closing cost?", is_timed=True)
def import_costs() -> Answer:
    def time_imports(channel: Channel) -> dict[str, Any]:
        handle = channel.receive()
        costs: dict[str, Any] = {
            "init_us": microseconds(seconds_of(lambda: call("cuInit", 0))),
            "context_us": microseconds(seconds_of(driver.start)),
        }
        ways = {
            "legacy_open_and_close_us": lambda: call("cuIpcCloseMemHandle", driver.open_import(handle)),
            "descriptor_import_and_map_us": lambda: vmm.open_import(channel.descriptors[0]),
        }
        for name, way in ways.items():
            costs[name] = outcome(lambda: microseconds(seconds_of(way, 9)))  # noqa: B023
        return costs

    peer = Peer(time_imports)
    driver.start()
    address, (chunk, _) = _new_allocation(64 * MIB), _new_chunk()
    yield {
        "legacy_export_us": microseconds(seconds_of(lambda: driver.export(address), 9)),
        "descriptor_export_us": microseconds(seconds_of(lambda: os.close(vmm.export(chunk)), 9)),
    }
    peer.send(driver.export(address), [vmm.export(chunk)])
    yield peer.receive()


def _import_or_skip(channel: Channel) -> int:
    driver.start()
    handle = channel.receive()
    try:
        return vmm.open_import(channel.descriptors[0]) if handle is None else driver.open_import(handle)
    except driver.CudaError as error:
        raise Skip(f"it needs an import, and that failed in {error}") from None


def _read_when_told(channel: Channel) -> dict[str, Any]:
    address = _import_or_skip(channel)
    channel.send()
    channel.receive()
    return {"reading_the_old_bytes": outcome(lambda: _holds_data(address))}


@probe("What happens when the exporter frees memory that is imported by legacy handle?", may_crash=True)
def free_under_a_legacy_import() -> Answer:
    peer = Peer(_read_when_told)
    driver.start()
    peer.send(driver.export(address := _new_allocation()))
    peer.receive()
    yield {"free": attempt("cuMemFree_v2", address)}
    upload(newer := driver.allocate(2 * MIB), bytes(len(DATA)))
    yield {"address_is_used_again": newer == address}
    peer.send()
    yield {"importer": peer.result_or_signal()}


@probe("What happens when the exporter frees memory that is imported by descriptor?", may_crash=True)
def free_under_a_descriptor_import() -> Answer:
    peer = Peer(_read_when_told)
    driver.start()
    handle, address = _new_chunk()
    peer.send(None, [descriptor := vmm.export(handle)])
    os.close(descriptor)
    peer.receive()
    yield {"unmap": attempt("cuMemUnmap", address, vmm.CHUNK), "release": attempt("cuMemRelease", handle)}
    upload(vmm.map_at(address, vmm.create()), bytes(len(DATA)))
    peer.send()
    yield {"importer": peer.result_or_signal()}


@probe("What happens when the importer calls cuMemFree on imported memory?", may_crash=True)
def free_by_the_importer() -> Answer:
    peer = Peer(lambda channel: attempt("cuMemFree_v2", _import_or_skip(channel)))
    driver.start()
    peer.send(driver.export(address := _new_allocation()))
    yield {"free": peer.result_or_signal()}
    yield {"exporter_reading_its_bytes": outcome(lambda: _holds_data(address))}


@probe("Does a wait for another process's event pass at once, if the event has not been recorded yet?")
def wait_before_record() -> Answer:
    def wait(channel: Channel) -> dict[str, bool]:
        driver.start()
        event = get("cuIpcOpenEventHandle", IpcHandle.from_buffer_copy(channel.receive()))
        stream = driver.new_stream()
        call("cuStreamWaitEvent", stream, event, 0)
        time.sleep(0.2)
        return {"passes_at_once": attempt("cuStreamQuery", stream) == driver.OK}

    driver.function("cuIpcGetEventHandle")
    peer = Peer(lambda channel: outcome(lambda: wait(channel)))
    driver.start()
    handle = IpcHandle()
    call("cuIpcGetEventHandle", byref(handle), get("cuEventCreate", _INTERPROCESS | driver.NO_TIMING))
    peer.send(bytes(handle))
    yield {"result": peer.receive()}


@probe("Have a killed process's copies to imported memory stopped once io_uring lets go of its files?")
def copies_of_a_killed_importer() -> Answer:
    size, (reader, writer) = 64 * MIB, os.pipe()

    def copy_until_killed(channel: Channel) -> None:
        address, source, stream = _import_or_skip(channel), driver.pinned(size), driver.new_stream()
        has_ring = False
        with contextlib.suppress(Skip):
            has_ring = uring.Ring().register_file(writer) == driver.OK
        ctypes.memset(source, 1, size)
        for _ in range(800):
            call("cuMemcpyHtoDAsync_v2", address, source, size, stream)
        is_busy = attempt("cuStreamQuery", stream) != driver.OK
        channel.send({"pipe_is_held_by_io_uring": has_ring, "copies_were_queued": is_busy})
        channel.receive()

    peer = Peer(copy_until_killed)
    os.close(writer)
    driver.start()
    peer.send(driver.export(address := _new_allocation(size)))
    yield peer.receive()
    os.kill(peer.pid, signal.SIGKILL)
    yield {"until_the_pipe_closed_us": microseconds(seconds_of(lambda: os.read(reader, 1)))}
    upload(address, DATA)
    time.sleep(0.3)
    yield {"copies_had_stopped": _holds_data(address) == driver.OK}
