"""The members of DeepSpeed's ops, with its names, keywords and return values."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from typing import Any

import torch

from .. import _native
from .._client import Path, Registration
from . import _pinned
from ._pinned import pin_handle
from ._queue import Queue, TransferError, client

__all__ = [
    "aio_handle",
    "aio_read",
    "aio_write",
    "cast_to_byte_tensor",
    "deepspeed_memcpy",
    "gds_handle",
    "pin_handle",
]


def _as_bool(name: str, value: Any) -> bool:
    if isinstance(value, str):
        raise TypeError(f"{name} must be a bool, not the string {value!r}")
    return bool(value)


class aio_handle:
    """Reads and writes tensors. Any size, offset and address will do, and threads may share it."""

    def __init__(
        self,
        block_size: int = 1 << 20,
        queue_depth: int = 128,
        single_submit: bool = False,
        overlap_events: bool = False,
        intra_op_parallelism: int = 1,
    ) -> None:
        if min(block_size, queue_depth, intra_op_parallelism) < 1:
            raise ValueError("block_size, queue_depth and intra_op_parallelism must each be at least 1")
        self._block_size, self._queue_depth, self._parallelism = block_size, queue_depth, intra_op_parallelism
        self._single_submit = _as_bool("single_submit", single_submit)
        self._overlap_events = _as_bool("overlap_events", overlap_events)
        # Clamp the settings to the daemon's limits.
        self._tuning = (
            min(block_size + -block_size % 4096, 64 << 20),
            min(queue_depth, 256),
            min(intra_op_parallelism, 64),
            self._single_submit,
            not self._overlap_events,
        )
        self._lock, self._queue = threading.RLock(), Queue(self._tuning)
        client()

    def get_block_size(self) -> int:
        return self._block_size

    def get_queue_depth(self) -> int:
        return self._queue_depth

    def get_single_submit(self) -> bool:
        return self._single_submit

    def get_overlap_events(self) -> bool:
        return self._overlap_events

    def get_intra_op_parallelism(self) -> int:
        return self._parallelism

    def get_alignment(self) -> int:
        return 512 * self._parallelism

    def _locked(self) -> threading.RLock:
        if self._queue.is_inherited():
            self._lock, self._queue = threading.RLock(), Queue(self._tuning)
        return self._lock

    def _is_used_in_place(self, buffer: torch.Tensor) -> bool:
        """Whether a write may skip the snapshot. DeepSpeed copies other tensors, and callers rely on it."""
        is_shared = buffer.is_cpu and _native.shared_start(buffer.data_ptr(), buffer.nbytes) is not None
        return buffer.is_contiguous() and (is_shared or buffer.is_pinned())

    def _submit(self, writes: bool, buffer: torch.Tensor, file: Path | int, offset: int, waits: bool) -> int:
        if not isinstance(buffer, torch.Tensor):
            raise TypeError(f"the buffer must be a tensor, not a {type(buffer).__name__}")
        try:
            with self._locked():
                if not writes:
                    path = file if type(file) is str else os.fsdecode(file)  # type: ignore[arg-type]
                    self._queue.read(buffer, path, offset)
                else:
                    snapshot = not waits and not self._is_used_in_place(buffer)
                    self._queue.write(
                        buffer, file if isinstance(file, int) else os.fsdecode(file), offset, snapshot
                    )
        except OSError as error:
            sys.stderr.write(f"gpuferry: cannot {'write' if writes else 'read'}: {error}\n")
            return -1
        return 0

    def _run(
        self, writes: bool, buffer: torch.Tensor, file: Path, validate: bool, waits: bool, offset: int
    ) -> int:
        validate = _as_bool("validate", validate)
        with self._locked():
            if self._submit(writes, buffer, file, offset, waits) < 0:
                return -1
            result = self._queue.wait() if waits else 0
            if validate:
                self._queue.drain()
                _validate("write" if writes else "read", buffer, file, offset)
        return result

    def _run_alone(self, writes: bool, buffer: torch.Tensor, file: Path, validate: bool, offset: int) -> int:
        """Runs one operation synchronously. The next `wait` still counts the earlier operations."""
        with self._locked():
            self._queue.drain()
            earlier, self._queue = self._queue, Queue(self._tuning)
            try:
                return min(self._run(writes, buffer, file, validate, True, offset), 0)
            finally:
                self._queue = earlier

    def read(self, buffer: torch.Tensor, filename: Path, validate: bool, file_offset: int = 0) -> int:
        return self._run_alone(False, buffer, filename, validate, file_offset)

    def write(self, buffer: torch.Tensor, filename: Path, validate: bool, file_offset: int = 0) -> int:
        return self._run_alone(True, buffer, filename, validate, file_offset)

    def pread(self, buffer: torch.Tensor, filename: Path, validate: bool, *rest: Any, **named: Any) -> int:
        """The remaining arguments are `async` and `file_offset`."""
        return self._run(False, buffer, filename, validate, *_waits_and_offset(rest, named))

    def pwrite(self, buffer: torch.Tensor, filename: Path, validate: bool, *rest: Any, **named: Any) -> int:
        """The remaining arguments are `async` and `file_offset`."""
        return self._run(True, buffer, filename, validate, *_waits_and_offset(rest, named))

    def sync_pread(self, buffer: torch.Tensor, filename: Path, file_offset: int = 0) -> int:
        return self._run(False, buffer, filename, False, True, file_offset)

    def sync_pwrite(self, buffer: torch.Tensor, filename: Path, file_offset: int = 0) -> int:
        return self._run(True, buffer, filename, False, True, file_offset)

    def async_pread(self, buffer: torch.Tensor, filename: Path, file_offset: int = 0) -> int:
        return self._submit(False, buffer, filename, file_offset, False)

    def async_pwrite(
        self,
        buffer: torch.Tensor,
        filename: Path | int | None = None,
        file_offset: int = 0,
        *,
        fd: int | None = None,
    ) -> int:
        file = fd if filename is None else filename
        if file is None or (fd is not None and filename is not None):
            raise TypeError("give either a filename or an fd")
        return self._submit(True, buffer, file, file_offset, False)

    def wait(self) -> int:
        """Waits for every operation, and returns how many there were since the last wait."""
        with self._locked():
            return self._queue.wait()

    # The keyword is spelled as DeepSpeed spells it.
    def new_cpu_locked_tensor(self, num_elem: int, example_tenosr: torch.Tensor) -> torch.Tensor:
        return _pinned.new_locked(num_elem, example_tenosr.dtype)

    def free_cpu_locked_tensor(self, tensor: torch.Tensor) -> bool:
        return _pinned.free(tensor.data_ptr())

    def is_pinned(self, buffer: torch.Tensor) -> bool:
        return pin_handle().is_pinned(buffer)


class gds_handle(aio_handle):
    """`aio_handle` for CUDA tensors, by GPUDirect Storage if available. A pinned tensor stays imported."""

    _registrations: weakref.WeakValueDictionary[int, Registration] = weakref.WeakValueDictionary()

    def _is_used_in_place(self, buffer: torch.Tensor) -> bool:
        return (buffer.is_cuda and buffer.is_contiguous()) or super()._is_used_in_place(buffer)

    def new_pinned_device_tensor(self, num_elem: int, example_tenosr: torch.Tensor) -> torch.Tensor:
        device = example_tenosr.device if example_tenosr.is_cuda else "cuda"
        tensor = torch.empty(num_elem, dtype=example_tenosr.dtype, device=device)
        self.pin_device_tensor(tensor)
        return tensor

    def free_pinned_device_tensor(self, tensor: torch.Tensor) -> bool:
        return self.unpin_device_tensor(tensor)

    def pin_device_tensor(self, tensor: torch.Tensor) -> bool:
        if tensor.is_cuda and tensor.numel():
            self.unpin_device_tensor(tensor)
            registration = client().register(tensor)
            self._registrations[tensor.data_ptr()] = registration
            # DeepSpeed never unpins, so end the registration when the tensor is freed.
            weakref.finalize(tensor, registration._forget)
        return True

    def unpin_device_tensor(self, tensor: torch.Tensor) -> bool:
        if registration := self._registrations.pop(tensor.data_ptr(), None):
            registration.release()
        return True


def _waits_and_offset(rest: tuple[Any, ...], named: dict[str, Any]) -> tuple[bool, int]:
    """Parses `async` and `file_offset` by hand, since `async` is a keyword in Python."""
    given = dict(zip(("async", "file_offset"), rest)) | named
    if (
        "async" not in given
        or len(given) != len(rest) + len(named)
        or given.keys() - {"async", "file_offset"}
    ):
        raise TypeError("the arguments are buffer, filename, validate, async and, optionally, file_offset")
    return not _as_bool("async", given["async"]), given.get("file_offset", 0)


def _validate(verb: str, buffer: torch.Tensor, path: Path, offset: int) -> None:
    data = cast_to_byte_tensor(buffer.detach().contiguous())
    with open(path, "rb") as file:
        file.seek(offset)
        for piece in data.split(64 << 20) if data.numel() else ():
            stored = bytearray(file.read(piece.numel()))
            if not stored or not torch.equal(torch.frombuffer(stored, dtype=torch.uint8), piece.cpu()):
                print(f"deepspeed_aio_{verb}_validation: Fail")
                raise TransferError(f"the tensor and {os.fsdecode(path)!r} differ after the {verb}")
    print(f"deepspeed_aio_{verb}_validation: Pass")


def aio_read(
    buffer: torch.Tensor,
    filename: Path,
    block_size: int,
    queue_depth: int,
    single_submit: bool,
    overlap_events: bool,
    validate: bool,
) -> int:
    return aio_handle(block_size, queue_depth, single_submit, overlap_events).read(buffer, filename, validate)


def aio_write(
    buffer: torch.Tensor,
    filename: Path,
    block_size: int,
    queue_depth: int,
    single_submit: bool,
    overlap_events: bool,
    validate: bool,
) -> int:
    return aio_handle(block_size, queue_depth, single_submit, overlap_events).write(
        buffer, filename, validate
    )


def deepspeed_memcpy(dest: torch.Tensor, src: torch.Tensor) -> int:
    dest.detach().view(-1).copy_(src.reshape(-1))
    return 0


def cast_to_byte_tensor(src_tensor: Any) -> Any:
    """A tensor's bytes, or those of each in a list."""
    if isinstance(src_tensor, torch.Tensor):
        return src_tensor.reshape(-1).view(torch.uint8)
    return [cast_to_byte_tensor(tensor) for tensor in src_tensor]
