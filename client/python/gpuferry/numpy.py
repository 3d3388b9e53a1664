"""`numpy.save` and `numpy.load`, with their arguments and file format.

The daemon moves a large plain array. A small file, a file in the page cache, and any file in a `DataLoader`
worker are read in this process, which is faster. Everything else is left to NumPy.
"""

from __future__ import annotations

import contextlib
import functools
import io
import math
import os
from typing import Any

import numpy
from numpy.lib import format as npy

from ._appender import new_file
from ._client import local_path
from ._fallback import Declined, absolute, check_worthwhile
from ._fetching import Source
from ._memory import describe
from ._rewriting import can_be_replaced, retry_after_restart
from ._routing import Routing

__all__ = ["load", "save"]

# The magic and the version 1.0, which two bytes with the header's length follow.
_START = b"\x93NUMPY\1\0"
# Nearly every header fits in this, and NumPy's limit on their size is far above it.
_HEADER_BYTES = 512


def _is_plain(dtype: numpy.dtype[Any]) -> bool:
    return dtype.kind in "biufcmMSU" and dtype.itemsize > 0 and dtype.metadata is None


def _bytes_of(array: Any) -> Any:
    """A view of a contiguous array's bytes, in the order of memory."""
    return (array if array.flags.c_contiguous else array.T).reshape(-1).view(numpy.uint8)


def save(file: Any, arr: Any, allow_pickle: bool = True, *arguments: Any, **keywords: Any) -> None:
    """As `numpy.save`. `file` may also be "FOLDER:path". What the daemon writes is atomic and durable."""
    array = numpy.asanyarray(arr)
    if isinstance(file, (str, os.PathLike)):
        file = local_path(file)
        file = file if file.endswith(".npy") else f"{file}.npy"
    try:
        path = absolute(file)
        check_worthwhile(array.nbytes)
        if arguments or keywords or type(array) is not numpy.ndarray or not _is_plain(array.dtype):
            raise Declined
        if not (array.flags.forc and can_be_replaced(path)):
            raise Declined
    except Declined:
        return numpy.save(file, array, allow_pickle, *arguments, **keywords)
    npy.write_array_header_1_0(header := io.BytesIO(), npy.header_data_from_array_1_0(array))
    span, _ = describe(_bytes_of(array), fills=False)

    def write_file() -> None:
        with new_file(path, header.tell() + array.nbytes, "normal", Routing(), replace_name=False) as new:
            new.copy(header.getvalue())
            new.add_host_memory(span)

    retry_after_restart(write_file)


@functools.lru_cache(1024)
def _parse(header: bytes) -> tuple[tuple[int, ...], bool, numpy.dtype[Any]]:
    """NumPy parses a header as Python source, which takes longer than reading a small array."""
    return npy.read_array_header_1_0(io.BytesIO(header))


def _load_plain(path: str, cached: bool | None) -> Any:
    with open(path, "rb", buffering=0) as file:
        start, status = file.read(_HEADER_BYTES), os.fstat(file.fileno())
        offset = len(_START) + 2 + int.from_bytes(start[len(_START) :][:2], "little")
        if not start.startswith(_START) or offset > len(start):
            raise Declined
        shape, is_fortran, dtype = _parse(start[len(_START) : offset])
        nbytes = math.prod(shape) * dtype.itemsize
        if not _is_plain(dtype) or min(shape, default=1) < 1 or offset + nbytes > status.st_size:
            raise Declined
        array = numpy.empty(shape, dtype, "F" if is_fortran else "C")
        data = _bytes_of(array)
        if (source := _source(path, status, cached)) is not None:
            with contextlib.closing(source):
                source.read([(offset, describe(data, fills=True)[0])], False).wait()
            return array
        done = 0
        file.seek(offset)
        while done < nbytes:
            if not (count := file.readinto(data[done:])):
                raise Declined
            done += count
        return array


def _source(path: str, status: os.stat_result, cached: bool | None) -> Source | None:
    """The file for the daemon to read, or None if reading it here is faster."""
    if cached is not None:
        return None if cached else Source(path, status)
    try:
        check_worthwhile(status.st_size)
    except Declined:
        return None
    source = Source(path, status)
    if source.is_resident() or (source.count_read() == 1 and not source.uses_cache):
        source.close()
        return None
    return source


def load(
    file: Any, mmap_mode: Any = None, *arguments: Any, cached: bool | None = None, **keywords: Any
) -> Any:
    """As `numpy.load`. `file` may also be "FOLDER:path".

    `cached=False` has the daemon read the array directly, even in a worker, which suits a dataset that is
    larger than memory. `cached=True` always reads through the page cache.
    """
    if isinstance(file, (str, os.PathLike)):
        file = local_path(file)
        # The other arguments concern only pickles, or are for NumPy to check.
        is_usual = mmap_mode is None and len(arguments) < 2 and keywords.keys() <= {"allow_pickle"}
        if is_usual and os.path.isfile(file):
            try:
                return _load_plain(absolute(file), cached)
            except Declined:
                pass
    return numpy.load(file, mmap_mode, *arguments, **keywords)
