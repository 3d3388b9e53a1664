"""Recognises the file objects whose bytes are just those of a descriptor."""

from __future__ import annotations

import io
import os
import stat
from typing import Any

from .._fallback import Declined

# Classes that only pass calls on, with the attribute that holds the file beneath. Lightning loads through
# fsspec.
_WRAPPERS = {
    "fsspec.implementations.local.LocalFileOpener": "f",
    "tempfile._TemporaryFileWrapper": "file",
    **dict.fromkeys((f"_io.Buffered{kind}" for kind in ("Reader", "Writer", "Random")), "raw"),
}


def descriptor_of(file: Any) -> int:
    """`fileno` alone proves nothing: a gzip file has one too."""
    while attribute := _WRAPPERS.get(f"{type(file).__module__}.{type(file).__name__}"):
        file = getattr(file, attribute, None)
    if type(file) is not io.FileIO or file.closed or not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        raise Declined("it is a stream, and not a file on a drive")
    return file.fileno()
