"""Stands in for the zip writer that `torch.save` opens. PyTorch's own code still pickles the object."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from typing_extensions import Self

from .._appender import Appender, new_file
from .._bytes import check_no_dispatch_mode, tensor_on
from .._checksums import Checksums, computes_checksums
from .._client import default_client
from .._fallback import NOT_REPLACEABLE, Declined, absolute, check_worthwhile, either
from .._memory import describe
from .._report import Call
from .._rewriting import can_be_replaced, retry_after_restart
from .._routing import Routing
from . import _archive
from ._files import descriptor_of

# The variable of `torch.serialization._save` that holds each storage by its key.
_STORAGES = "serialized_storages"
# A storage's checksum is computed in pieces of this size, each while the pieces before it are written.
_PIECE_BYTES = 64 << 20


class SaveError(OSError, RuntimeError):
    """A save has failed. PyTorch raises RuntimeError for that."""


def is_known() -> bool:
    """Whether this PyTorch saves in the way that `Writer` relies on."""
    code = getattr(getattr(torch.serialization, "_save", None), "__code__", None)
    return code is not None and _STORAGES in code.co_cellvars and "write_record" in code.co_names


class Writer:
    """Collects the records, and writes them all when its `with` block ends.

    It decides at the first record, when the storages are known. What the daemon should not write goes to the
    writer that `open_stock` makes. With `is_optional`, so does a small save, and one that the daemon fails.
    `replaces_link` makes it replace a symbolic link and not its target.
    """

    def __init__(
        self,
        file: Any,
        open_stock: Callable[[], AbstractContextManager[Any]],
        is_optional: bool,
        stem: str | None = None,
        replaces_link: bool = False,
    ) -> None:
        self._file, self._open_stock, self._is_optional = file, open_stock, is_optional
        self._stem, self._replaces_link = stem, replaces_link
        self.call = Call("torch.save")
        self._stock: Any = None
        self._records: dict[str, bytes] = {}
        self._storages: dict[str, torch.UntypedStorage] = {}

    def __enter__(self) -> Self:
        self._at_exit = contextlib.ExitStack()
        self._at_exit.enter_context(self.call)
        # A reference cycle may keep this object, which must not keep the job's memory.
        self._at_exit.callback(lambda: self._storages.clear())
        return self

    def write_record(self, name: str, data: Any, size: int) -> None:
        if self._stock is None and not self._records:
            storages = sys._getframe(1).f_locals[_STORAGES]
            self.call.nbytes = size + sum(storage.nbytes() for storage in storages.values())
            try:
                self._check(storages)
            except Declined as why:
                self.call.reason, self._stock = str(why), self._at_exit.enter_context(self._open_stock())
            else:
                self._storages = dict(storages)
                # Otherwise PyTorch would go on to copy each storage to the host.
                storages.clear()
        if self._stock is not None:
            self._stock.write_record(name, data, size)
        else:
            self._records[name] = data.encode() if isinstance(data, str) else data

    def write_record_metadata(self, name: str, size: int) -> None:
        self._stock.write_record_metadata(name, size)

    def _check(self, storages: dict[str, torch.UntypedStorage]) -> None:
        if not isinstance(self._file, str):
            flags = fcntl.fcntl(descriptor_of(self._file), fcntl.F_GETFL)
            if flags & os.O_APPEND or flags & os.O_ACCMODE == os.O_RDONLY:
                raise Declined("the file is not open for writing at any offset")
        # A save to a path has the daemon's guarantees however small it is, unless the daemon is optional.
        if self._is_optional or not isinstance(self._file, str):
            check_worthwhile(self.call.nbytes)
        if isinstance(self._file, str) and not (
            can_be_replaced(absolute(self._file), self._is_optional) and self._name()
        ):
            raise Declined(NOT_REPLACEABLE)
        if getattr(getattr(torch.serialization, "_serialization_tls", None), "skip_data", False):
            raise Declined("skip_data is on")
        if any(storage.device.type not in ("cpu", "cuda") for storage in storages.values()):
            raise Declined("a tensor is neither on the host nor on a CUDA GPU")
        check_no_dispatch_mode()

    def _name(self) -> str:
        """The folder in the zip. PyTorch takes it from a path, unless that is not ASCII."""
        if self._stem or not (isinstance(self._file, str) and self._file.isascii()):
            return self._stem or "archive"
        stem, dot, extension = self._file.replace("\\", "/").rpartition("/")[2].rpartition(".")
        return stem if dot else extension

    def __exit__(self, *error: Any) -> None:
        if error[0] is not None or self._stock is not None:
            self._at_exit.__exit__(*error)
            return
        with self._at_exit:
            # Before the format had a version, PyTorch stored the storages in the order of their keys as text.
            keys = self._storages if ".format_version" in self._records else sorted(self._storages)
            self._storages = {f"data/{key}": self._storages[key] for key in keys}
            if self._is_optional:
                return either(self.call, self._write_unless_hopeless, self._write_by_stock)
            try:
                self._write()
            except OSError as failure:
                raise SaveError(*failure.__reduce__()[1]) from None

    def _write_unless_hopeless(self) -> None:
        """The stock code empties the earlier file first, so it gets a failed save only if it could
        succeed."""
        try:
            self._write()
        except OSError as error:
            if isinstance(self._file, str) and os.path.isfile(self._file):
                room = shutil.disk_usage(self._file).free + os.path.getsize(self._file)
                if error.errno == errno.EIO or (error.errno == errno.ENOSPC and room < self.call.nbytes):
                    raise RuntimeError(f"{error}; the earlier file is unchanged") from error
            raise

    def _write_by_stock(self) -> None:
        with self._open_stock() as stock:
            for name, data in self._records.items():
                stock.write_record(name, data, len(data))
            for name, storage in self._storages.items():
                stock.write_record(name, storage.cpu(), storage.nbytes())

    def _write(self) -> None:
        gpus = (str(it.device) for it in self._storages.values() if it.device.type == "cuda")
        gpu, file = next(gpus, None), self._file
        alignment = getattr(torch.serialization, "_get_storage_alignment", lambda: 64)()
        if not isinstance(file, str):
            file.flush()
            with default_client().open(descriptor_of(file), "in_place", device=gpu) as handle:
                appender = Appender(default_client(), handle, "normal", Routing())
                appender.move_to(file.tell())
                self._append(appender, alignment)
                appender.wait()
            file.seek(appender.offset)
            return
        framing = _archive.FRAMING_BYTES + alignment + 2 * len(self._name())
        size = self.call.nbytes + framing * (len(self._storages) + 8)

        def replace() -> None:
            with new_file(absolute(file), size, "normal", Routing(), gpu, self._replaces_link) as appender:
                self._append(appender, alignment)

        retry_after_restart(replace)

    def _append(self, file: Appender, alignment: int) -> None:
        archive, checksums = (
            _archive.Archive(file, self._name(), alignment, computes_checksums()),
            Checksums(),
        )
        for name, data in self._records.items():
            archive.add(name, data)
        for name, storage in self._storages.items():
            archive.begin(name, storage.nbytes())
            archive.end(_append_storage(file, storage, checksums) if storage.nbytes() else 0)
        archive.finish(_archive.closing_records([*self._records, *self._storages]))


def _append_storage(file: Appender, storage: torch.UntypedStorage, checksums: Checksums) -> int:
    """Returns its checksum, which is computed while the write is in flight."""
    span, stream = describe(tensor_on(storage), fills=False)
    address, nbytes, on_gpu, owner = span
    if on_gpu:
        file.refer(span, storage.device, stream)
        return checksums.of(span)
    checksum, done = 0, 0
    while done < nbytes:
        # Pieces meet at a page of the file.
        count = min(nbytes - done, _PIECE_BYTES - file.offset % 4096)
        file.add_host_memory(piece := (address + done, count, False, owner))
        checksum, done = checksums.of(piece, checksum), done + count
    return checksum
