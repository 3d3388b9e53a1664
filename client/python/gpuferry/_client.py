"""The client, and how it handles fork and interpreter exit."""

from __future__ import annotations

import atexit
import contextlib
import math
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Optional, Protocol, Union

from _gpuferry_command import own_command

from . import _captures, _imports, _native, _workers
from ._memory import Range, Stream, as_tuple, describe, describe_all, describe_for_later
from ._native import Buffer, Completion, Future, Handle, Hold

if TYPE_CHECKING:
    import torch
    from numpy.typing import DTypeLike
    from typing_extensions import Self, TypeAlias


class _HasDescriptor(Protocol):
    def fileno(self) -> int: ...


Path: TypeAlias = Union[str, bytes, os.PathLike[str], os.PathLike[bytes]]
File: TypeAlias = Union[Path, Handle, int, _HasDescriptor]
Mode: TypeAlias = Literal["in_place", "sync", "atomic"]
Priority: TypeAlias = Literal["urgent", "normal", "bulk"]
Route: TypeAlias = Literal["auto", "host", "staged", "gds"]
Copy: TypeAlias = Literal["auto", "daemon", "client"]
Device: TypeAlias = "int | str | torch.device | None"

# Whether a read goes through the page cache. "shared" says that other processes want the same bytes. The
# host's daemon then reads them once for all, and a private daemon uses the page cache.
Caching: TypeAlias = Union[bool, Literal["shared"]]

# Block size, queue depth, parallelism, single submission and sequential requests.
Tuning: TypeAlias = tuple[int, int, int, Optional[bool], Optional[bool]]

# Direction, write mode, priority and route.
READ = ("read", "in_place", "normal", "auto")


class Traffic(NamedTuple):
    """A daemon's totals for one route and direction."""

    route: str
    direction: str
    transfers: int
    errors: int
    fallbacks: int
    bytes: int
    bytes_bounced: int


class Stats(NamedTuple):
    """A daemon's counters since it started, for all its clients."""

    cpu_seconds: float
    traffic: list[Traffic]


def _file(file: File) -> Handle | int | str:
    if isinstance(file, (str, Handle, int)):
        return file
    if isinstance(file, (bytes, os.PathLike)):
        return os.fsdecode(file)
    if not hasattr(file, "fileno"):
        raise TypeError(f"a {type(file).__name__} is not a file; give a path, a descriptor or an open file")
    # Data in Python's write buffer must reach the file before the transfer starts.
    getattr(file, "flush", lambda: None)()
    return file.fileno()


def _device(device: Device) -> str:
    name = "cpu" if device is None else str(device)
    if name == "cuda":
        return str(sys.modules["torch"].cuda.current_device()) if "torch" in sys.modules else "0"
    return name


def _whole_number(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an int, not {value!r}") from None


def _shape(shape: Any) -> tuple[int, ...]:
    try:
        given = tuple(shape)
    except TypeError:
        given = (shape,)
    lengths = tuple(_whole_number(length, "each length of a shape") for length in given)
    if min(lengths, default=0) < 0 or math.prod(filter(None, lengths)) > sys.maxsize:
        raise ValueError(f"no tensor can have the shape {lengths}; check its lengths")
    return lengths


def _dtype(dtype: Any) -> torch.dtype:
    """Takes PyTorch's dtype, its name, or a dtype of NumPy."""
    import torch

    found = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype) and dtype is not None and (numpy := sys.modules.get("numpy")):
        with contextlib.suppress(TypeError, ValueError):
            found = torch.from_numpy(numpy.empty(0, dtype)).dtype
    if not isinstance(found, torch.dtype):
        raise TypeError(f"PyTorch has no dtype {dtype!r}; give one such as torch.float32")
    if str(found).startswith(("torch.qint", "torch.quint")):
        raise TypeError(f"a tensor of {found} needs a scale; give an integer dtype such as torch.int8")
    return found


class Registration:
    """Keeps GPU memory allocated and imported by the daemon. Leaving a `with` block releases it."""

    def __init__(self, client: Client, buffer: Buffer | Hold, owner: object = None) -> None:
        self._client = client
        self._memory: tuple[Buffer | Hold, object] | None = buffer, owner
        connection = client._connected()
        self.reachable: bool = (
            connection.register(buffer) if isinstance(buffer, Buffer) else connection.register_held(buffer)
        )
        """Whether the daemon can reach the memory. If not, the client copies its bytes."""

    def release(self) -> None:
        """Waits for the memory's transfers to end, and for the daemon to unregister it."""
        if self._client._is_closed or self._memory is None:
            return self._forget()
        (buffer, _owner), self._memory = self._memory, None
        self._client._registrations.discard(self)
        if isinstance(buffer, Buffer):
            self._client._connected().release(buffer)
        else:
            self._client._connected().release_held(buffer)

    def _forget(self) -> None:
        """Ends the registration without waiting for transfers."""
        memory, self._memory = self._memory, None
        self._client._registrations.discard(self)
        if memory is not None and isinstance(memory[0], Hold):
            memory[0].unregister()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Client:
    """A connection to a daemon. Threads may share it, and a forked child connects again by itself.

    A file is a path, "FOLDER:relative/path", a descriptor, an open file, or a handle from `open`.
    Memory is a tensor, an array, or anything with the buffer protocol, DLPack or
    `__cuda_array_interface__`. Views of `alloc` memory need no copy. A transfer of GPU memory starts after
    the work already queued on the current stream.

    `copy` says who copies to or from a GPU: the "daemon", which imports the memory and can use GPUDirect
    Storage, or the "client", on a stream of its own. With "auto", a named route decides, then
    GPUFERRY_COPY, and otherwise the lower estimated cost.
    """

    def __init__(self, socket: Path | None = None, *, strict: bool | None = None) -> None:
        _captures.watch()
        self._strict = strict
        self._socket = None if socket is None else os.fsdecode(socket)
        self._is_closed = False
        self._connection: _native.Connection | None = None
        self._reset_connection()
        connection = self._connected()
        # Children reuse a named socket's resolved path. With no name, they discover a daemon themselves.
        is_named = socket is not None or os.environ.get("GPUFERRY_SOCKET")
        self._socket = connection.socket if is_named else None
        _CLIENTS.add(self)

    def _reset_connection(self) -> None:
        self._connection = None
        # A signal handler may use the client while its own thread is connecting.
        self._lock = threading.RLock()
        self._registrations: set[Registration] = set()

    def _connected(self) -> _native.Connection:
        if self._is_closed:
            raise ValueError("the client is closed; connect again")
        if (connection := self._connection) is None:
            with self._lock:
                connection = self._connection or _native.Connection(self._socket, self._strict, own_command())
                self._connection = connection
                _OPEN.difference_update([known for known in list(_OPEN) if known.has_closed])
                _OPEN.add(connection)
                _close_with_worker()
        return connection

    @property
    def socket(self) -> str:
        """The daemon's socket."""
        return self._connected().socket

    @property
    def is_private(self) -> bool:
        """Whether this process started a daemon of its own."""
        return self._connected().is_private

    @property
    def daemon_pid(self) -> int:
        """The daemon's process id, in the daemon's PID namespace."""
        return self._connected().pid

    def alloc(self, nbytes: int, device: Device = None, *, pin: bool = False) -> Buffer:
        """Allocates memory that the daemon can reach.

        Host memory is zeroed and on huge pages, and stays shared with forked children. With a CUDA
        ordinal, "cuda:N" or a UUID as the device, it is GPU memory and not initialised. `pin` page-locks
        host memory for CUDA, so that `.to("cuda", non_blocking=True)` is fast from it.
        """
        if not 0 <= (nbytes := _whole_number(nbytes, "a size in bytes")) <= sys.maxsize:
            raise ValueError(f"cannot allocate {nbytes} bytes; check the size")
        _captures.watch()
        buffer = _native.alloc(nbytes, _device(device))
        return buffer.pin(int(_device("cuda"))) if pin else buffer

    def empty(
        self, shape: int | Sequence[int], dtype: torch.dtype | DTypeLike, *, pin: bool = False
    ) -> torch.Tensor:
        """A host tensor in memory from `alloc`. As with any tensor, a forked child's writes are its own."""
        shape, dtype = _shape(shape), _dtype(dtype)
        buffer = self.alloc(math.prod(shape) * dtype.itemsize, pin=pin)
        buffer._on_fork("copy")
        return tensor_in(buffer, 0, shape, dtype)

    def read(
        self,
        file: File,
        into: Any,
        offset: int = 0,
        *,
        priority: Priority = "normal",
        route: Route = "auto",
        copy: Copy = "auto",
        cached: bool = False,
    ) -> Future:
        """Starts a read at `offset` that fills all of `into`. It fails with ENODATA if the file is short.

        With `cached` it goes through the page cache, which suits a file that is there already or that will be
        read again. The route "gds" cannot use the page cache, and a cached folder uses the daemon's.
        """
        span, stream = describe(into, fills=True)
        names = "read", "in_place", priority, route
        return self._submit(file, [(offset, span)], names, stream, None, cached, copy, any_memory=False)

    def write(
        self,
        file: File,
        data: Any,
        offset: int = 0,
        *,
        mode: Mode = "in_place",
        replace_name: bool = False,
        priority: Priority = "normal",
        route: Route = "auto",
        copy: Copy = "auto",
    ) -> Future:
        """Starts a write of `data`, which must not change until the future reports it reusable.

        "in_place" creates the file if it is missing and never truncates it. "sync" is also durable.
        "atomic" replaces the whole file durably: a crash leaves either the old file or the new one. It
        follows a symbolic link, unless `replace_name` makes it replace the link itself, as a rename does.
        """
        span, stream = describe(data, fills=False)
        return self._submit(
            file,
            [(offset, span)],
            ("write", mode, priority, route),
            stream,
            copy=copy,
            any_memory=False,
            replace_name=replace_name,
        )

    def readv(
        self,
        file: File,
        segments: Iterable[tuple[int, Any]],
        *,
        priority: Priority = "normal",
        route: Route = "auto",
        copy: Copy = "auto",
        cached: bool = False,
    ) -> Future:
        """`read` for many (file offset, memory) pairs in one transfer. Sorted offsets merge best."""
        ranges, stream = describe_all(segments, fills=True)
        names = "read", "in_place", priority, route
        return self._submit(file, ranges, names, stream, None, cached, copy, any_memory=False)

    def writev(
        self,
        file: File,
        segments: Iterable[tuple[int, Any]],
        *,
        mode: Mode = "in_place",
        replace_name: bool = False,
        priority: Priority = "normal",
        route: Route = "auto",
        copy: Copy = "auto",
    ) -> Future:
        """`write` for many (file offset, memory) pairs in one transfer."""
        ranges, stream = describe_all(segments, fills=False)
        return self._submit(
            file,
            ranges,
            ("write", mode, priority, route),
            stream,
            copy=copy,
            any_memory=False,
            replace_name=replace_name,
        )

    def _submit(
        self,
        file: File,
        ranges: Sequence[Range],
        names: tuple[str, str, str, str],
        stream: Stream = None,
        tuning: Tuning | None = None,
        cached: Caching = False,
        copy: Copy = "auto",
        any_memory: bool = True,
        replace_name: bool = False,
    ) -> Future:
        """Starts a transfer.

        The user of an integration cannot choose its memory. So with `any_memory`, the fallbacks
        `client_staging` and `misaligned` are not logged, and strict mode allows them.
        """
        file = _file(file)
        if not any_memory and names[0] == "read":
            _workers.claim(file, ranges)
        flags = bool(cached), any_memory, replace_name, cached == "shared"
        return self._connected().submit(file, ranges, (*names, copy), as_tuple(stream), tuning, *flags)

    def open(
        self,
        file: File,
        mode: Literal["read"] | Mode = "read",
        *,
        expected_size: int = 0,
        device: Device = None,
        replace_name: bool = False,
    ) -> Handle:
        """Opens a file for many transfers. A write mode takes effect when the handle commits.

        For "atomic", `expected_size` bytes are allocated in advance, which is faster. To write from a GPU,
        name it as `device`, so that the daemon on its NUMA node does the work. See `write` for
        `replace_name`.
        """
        return self._connected().open(_file(file), mode, expected_size, _device(device), replace_name)

    def local_path(self, file: Path) -> str:
        """The path at which this process sees a file, including a file named as "FOLDER:path"."""
        return self._connected().local_path(os.fsdecode(file))

    def register(self, memory: Any) -> Registration:
        """Has the daemon import long-lived GPU memory now, for its transfers and those of its views.

        It stays imported and allocated until the result is released or the client is closed. A tensor's
        storage may be resized meanwhile, and its next transfer then imports the new memory.
        """
        if isinstance(memory, Buffer):
            registration = Registration(self, memory)
        else:
            address, nbytes, on_gpu, owner = describe_for_later(memory)
            if not on_gpu:
                raise ValueError("only GPU memory can be registered; take host memory from alloc instead")
            if (hold := _imports.hold_of(owner)) is None:
                (hold := Hold()).follow(address, nbytes)
            registration = Registration(self, hold, owner)
        self._registrations.add(registration)
        return registration

    def gds_is_possible(self, file: File, device: Device) -> bool:
        """Whether a large read of the file into this GPU might take the "gds" route, as far as is known."""
        return self._connected().gds_is_possible(_file(file), _device(device))

    def watch(self) -> Iterator[Completion]:
        """Yields this user's completions from now on. Root and operators see every user's."""
        events = self._connected().watch()
        # `if self` makes the generator keep the client alive, and with it the connection.
        return (event for event in events if self)

    def stats(self) -> Stats:
        """The daemon's counters."""
        cpu_seconds, traffic = self._connected().stats()
        return Stats(cpu_seconds, [Traffic(*row) for row in traffic])

    def close(self) -> None:
        """Waits for every transfer, and stops a private daemon. Buffers stay usable."""
        self._is_closed = True
        if self._connection is not None:
            self._connection.close()
        for registration in list(self._registrations):
            registration.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if (connection := getattr(self, "_connection", None)) is not None:
            connection.begin_closing()

    def __reduce__(self) -> tuple[Any, ...]:
        """An unpickled client connects to the same daemon, or starts its own if that one is private."""
        return _reconnect, (self._socket, self._strict)


def _reconnect(socket: str | None, strict: bool | None) -> Client:
    return Client(socket, strict=strict)


def connect(socket: Path | None = None, *, strict: bool | None = None) -> Client:
    """Connects to `socket`, else GPUFERRY_SOCKET, else a daemon under /run/gpuferry, else a private one.

    `strict`, by default GPUFERRY_STRICT, makes the private daemon and every other fallback an error.
    Otherwise each kind of fallback is logged once, to the logger "gpuferry".
    """
    return Client(socket, strict=strict)


def tensor_in(buffer: Buffer, offset: int, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor whose storage is just these bytes of a host buffer, and keeps that buffer object alive."""
    import torch

    if not (count := math.prod(shape)):
        return torch.empty(shape, dtype=dtype, device="cpu")
    row = torch.frombuffer(buffer, dtype=dtype, count=count, offset=offset)
    # A 1-D tensor must not be a view: DeepSpeed relies on its slices keeping this very object alive.
    return row if len(shape) == 1 else row.view(shape)


_CLIENTS: weakref.WeakSet[Client] = weakref.WeakSet()
# Connections that have not finished closing. One can outlive its client.
_OPEN: set[_native.Connection] = set()
_default: Client | None = None
_default_lock = threading.RLock()


def default_client() -> Client:
    """The process's shared client, which the framework adapters use. It connects on first use."""
    global _default
    with _default_lock:
        if _default is None or _default._is_closed:
            _default = connect()
        return _default


def local_path(path: Path) -> str:
    """Resolves "FOLDER:path". If the daemon has no such folder, the colon is part of a local name."""
    text = os.fsdecode(path)
    if ":" in text.partition("/")[0] and (ferry := default_client())._connected().is_in_named_folder(text):
        return ferry.local_path(text)
    return text


def _after_fork() -> None:
    global _default_lock
    _default_lock = threading.RLock()
    _OPEN.clear()
    for client in _CLIENTS:
        client._reset_connection()


def _close_with_worker() -> None:
    """Closes connections when a multiprocessing worker exits, since a forked worker skips `atexit`."""
    if "multiprocessing.util" in sys.modules and sys.modules["multiprocessing"].parent_process():
        sys.modules["multiprocessing.util"].Finalize(None, _at_exit, exitpriority=-100)


# These run in turn before the connections close at exit, so that they can still use them.
BEFORE_EXIT: list[Callable[[], None]] = []


def _at_exit() -> None:
    try:
        for finish in BEFORE_EXIT:
            finish()
        for connection in list(_OPEN):
            connection.close()
    finally:
        _native.shut_inbox()


os.register_at_fork(after_in_child=_after_fork)
os.register_at_fork(
    before=_native.before_fork,
    after_in_parent=_native.after_fork_in_parent,
    after_in_child=_native.after_fork_in_child,
)
atexit.register(_at_exit)
