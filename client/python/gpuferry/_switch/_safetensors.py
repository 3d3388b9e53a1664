"""safetensors. `load_file`, `load_model` and `save_model` look these two functions up, and so are covered."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from .._client import default_client
from .._fallback import NOT_REPLACEABLE, WARM, Declined, absolute, check_worthwhile, either
from .._fetching import Source
from .._report import Call
from .._rewriting import can_be_replaced
from .._routing import Routing


def _cold_source(filename: object, framework: object, call: Call) -> Source:
    path = absolute(filename)
    source = Source(path, os.stat(path))
    call.nbytes = source.size
    check_worthwhile(source.size)
    if framework not in ("pt", "torch", "pytorch"):
        raise Declined("the framework is not PyTorch")
    if source.is_resident():
        raise Declined(WARM)
    return source


def safe_open(stock: Any) -> type:
    def open_file(filename: Any, framework: Any, device: Any = "cpu", **keywords: Any) -> Any:
        def by_stock() -> Any:
            return stock(filename, framework, device, **keywords)

        def ours() -> Any:
            # The file is identified before the library opens it, and `LazyFile` checks it again afterwards.
            source, handle = _cold_source(filename, framework, call), by_stock()
            from ..safetensors._lazy import LazyFile

            file = LazyFile(handle, source, device)
            # Its tensors are counted as they are read.
            call.nbytes = 0
            return file

        with Call("safetensors.load") as call:
            return either(call, ours, by_stock)

    class Handles(type):
        """Makes a class, as the original is, whose instances are the library's handles and their wrappers."""

        def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
            return open_file(*arguments, **keywords)

        def __instancecheck__(cls, handle: object) -> bool:
            return isinstance(getattr(handle, "_stock", handle), stock)

        def __getattr__(cls, name: str) -> Any:
            return getattr(stock, name)

    return Handles(
        "safe_open", (), {"__module__": "safetensors", "__doc__": stock.__doc__, "__wrapped__": stock}
    )


def save_file(stock: Callable[..., None]) -> Callable[..., None]:
    library, torch = sys.modules["safetensors.torch"], sys.modules["torch"]
    find_shared = library._find_shared_tensors

    def is_plain(tensor: Any) -> bool:
        """Whether the library takes the tensor, and stores just its values."""
        return (
            type(tensor) in (torch.Tensor, torch.nn.Parameter)
            and tensor.layout is torch.strided
            and (tensor.is_cpu or tensor.is_cuda)
            and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())
            and tensor.dtype in library._SIZE
            and tensor.is_contiguous()
        )

    def write(tensors: Any, filename: Any, metadata: Any, call: Call) -> None:
        if not (isinstance(tensors, dict) and all(map(is_plain, tensors.values()))):
            raise Declined("a tensor is not plain and contiguous")
        call.nbytes = sum(tensor.nbytes for tensor in tensors.values())
        check_worthwhile(call.nbytes)
        path = absolute(filename)
        from .._bytes import check_no_dispatch_mode
        from ..safetensors import _format, _writing

        check_no_dispatch_mode()
        if not can_be_replaced(path, heeds_readers=True):
            raise Declined(NOT_REPLACEABLE)
        try:
            if not isinstance(metadata or {}, dict) or any(len(names) > 1 for names in find_shared(tensors)):
                raise ValueError
            parts = _format.lay_out(tensors, metadata, pads_to_page=False)
        except ValueError:
            raise Declined("the library may refuse these tensors or this metadata") from None
        # Before 0.8, which has `TensorSpec`, the library follows a symbolic link.
        path = path if hasattr(sys.modules["safetensors"], "TensorSpec") else os.path.realpath(path)
        _writing.write(default_client(), path, parts, "normal", Routing())

    def replacement(tensors: Any, filename: Any, metadata: Any = None) -> None:
        with Call("safetensors.save") as call:
            either(
                call,
                lambda: write(tensors, filename, metadata, call),
                lambda: stock(tensors, filename, metadata),
            )

    return replacement
