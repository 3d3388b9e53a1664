"""Lightning saves into a BytesIO and then writes that out, so its saves need a replacement of their own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from .._fallback import Declined, either
from .._rebinding import with_globals
from .._report import Call


def _atomic_save(stock: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    import fsspec.core
    import torch

    from ..torch import _saving

    if not hasattr(torch.serialization._open_zipfile_writer, "__wrapped__"):
        raise NotImplementedError("torch.save is left as it is")

    def save(checkpoint: Any, filepath: Any, call: Call) -> None:
        if fsspec.core.split_protocol(str(filepath))[0] not in (None, "file") or "::" in str(filepath):
            raise Declined("it is a URL")
        if getattr(torch.save, "__globals__", None) is not vars(torch.serialization):
            raise Declined("the job has replaced torch.save")

        def decline() -> NoReturn:
            raise Declined(writer.call.reason)

        # Lightning's own save gives the zip this name, and moves the file into place.
        path = fsspec.core.url_to_fs(str(filepath))[1]
        writer = _saving.Writer(path, decline, is_optional=True, stem="archive", replaces_link=True)
        try:
            with_globals(torch.save, _open_zipfile_writer=lambda _: writer)(checkpoint, path)
        finally:
            call.nbytes = writer.call.nbytes

    def replacement(checkpoint: Any, filepath: Any) -> None:
        with Call("Lightning's save") as call:
            either(call, lambda: save(checkpoint, filepath, call), lambda: stock(checkpoint, filepath))

    return replacement
