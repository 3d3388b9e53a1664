"""`torch.save` and `torch.load`, with their arguments, file format and errors.

Each runs PyTorch's own function, with only its reading or writing of storages replaced. Nothing in PyTorch is
patched. A path may also be "FOLDER:path".
"""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _file
from .._client import local_path
from .._rebinding import with_globals
from .._rewriting import can_be_replaced
from . import _loading, _saving

__all__ = ["load", "save"]


def save(obj: object, f: Any, *arguments: Any, **keywords: Any) -> None:
    """As `torch.save`. A path is replaced atomically and durably, so a crash leaves the earlier file.

    Storages go straight from host or GPU memory to the file.
    """
    stock = torch.serialization
    file = local_path(f) if isinstance(f, (str, os.PathLike)) else f
    is_atomic = isinstance(file, str) and can_be_replaced(file)

    def open_file(file: Any, mode: str) -> Any:
        return _file.open(os.path.join(".", file), "wb") if is_atomic else stock._open_file_like(file, mode)

    @contextlib.contextmanager
    def open_stock() -> Iterator[Any]:
        with contextlib.ExitStack() as opened:
            target = opened.enter_context(open_file(file, "wb")) if is_atomic else file
            yield opened.enter_context(inspect.unwrap(stock._open_zipfile_writer)(target))

    def open_writer(file: Any) -> Any:
        return _saving.Writer(file, open_stock, is_optional=False) if _saving.is_known() else open_stock()

    own_save = with_globals(stock.save, _open_zipfile_writer=open_writer, _open_file_like=open_file)
    own_save(obj, file, *arguments, **keywords)


def load(f: Any, *arguments: Any, **keywords: Any) -> Any:
    """As `torch.load`, and `weights_only` is exactly as safe.

    The storages of a large file that is not in the page cache are read ahead, many at once, straight to the
    host or to the GPU that `map_location` names. PyTorch reads any other file itself, which is faster.
    """
    stock = torch.serialization
    file = local_path(f) if isinstance(f, (str, os.PathLike)) else f
    own_load: Callable[..., Any] = stock.load
    if _loading.is_known(inner := inspect.unwrap(getattr(stock, "_load", stock.load))):
        own_load = with_globals(stock.load, _load=_loading.replace_load(inner, is_optional=False))
    return own_load(file, *arguments, **keywords)
