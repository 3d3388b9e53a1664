"""`torch.save` and `torch.load`. Replacing their inner functions reaches all references to them."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from .._fallback import Declined
from .._report import Call
from ..torch import _loading, _saving
from ..torch._files import descriptor_of

Function = Callable[..., Any]


def _open_zipfile_writer(stock: Function) -> Function:
    if not _saving.is_known():
        raise NotImplementedError("torch.save works in a way that gpuferry does not know")

    def replacement(name_or_buffer: Any) -> Any:
        # Any other caller may need a real writer of PyTorch.
        if sys._getframe(1).f_globals is not vars(torch.serialization):
            return stock(name_or_buffer)
        # Before 2.6, a path object gets this far.
        file = os.fspath(name_or_buffer) if isinstance(name_or_buffer, os.PathLike) else name_or_buffer
        return _saving.Writer(file, functools.partial(stock, name_or_buffer), is_optional=True)

    return replacement


def _load(stock: Function) -> Function:
    if not _loading.is_known(stock):
        raise NotImplementedError("torch.load works in a way that gpuferry does not know")
    return _loading.replace_load(stock)


def _reported(stock: Function, name: str, position: int) -> Function:
    """Only tells the report of a file in the old format. The file is the argument at `position`."""

    def replacement(*arguments: Any, **keywords: Any) -> Any:
        with contextlib.ExitStack() as at_end:
            # Pickling any tensor comes here too, with a BytesIO.
            with contextlib.suppress(Declined, IndexError):
                descriptor_of(file := arguments[position])
                call, start = at_end.enter_context(Call(name)), file.tell()
                call.reason = "it is in the format from before PyTorch 1.6"
                at_end.callback(lambda: setattr(call, "nbytes", max(0, file.tell() - start)))
            return stock(*arguments, **keywords)

    return replacement


def _legacy_save(stock: Function) -> Function:
    return _reported(stock, "torch.save", 1)


def _legacy_load(stock: Function) -> Function:
    return _reported(stock, "torch.load", 0)
