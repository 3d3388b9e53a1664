"""Keeps a CUDA tensor imported in the daemon exactly as long as its storage owns that memory.

Freeing imported memory is undefined in CUDA, and PyTorch may free a segment as soon as no storage uses
it. So each storage that has been in a transfer carries a `Hold`, which ends the import when the storage
is freed or resized. A resize from C++ cannot be intercepted, so it is detected at the next `empty_cache`
or transfer, whichever comes first. While a transfer is pending, a resize from Python waits for it, and one
from C++ raises.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from ._native import Hold

# The native module looks for this attribute on the owner of each range.
_ATTRIBUTE = "_gpuferry_hold"

_storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def hold_of(owner: object) -> Hold | None:
    hold: Hold | None = getattr(owner, _ATTRIBUTE, None)
    return hold


def track(storage: Any) -> None:
    """Attaches or updates a storage's `Hold`. PyTorch keeps the attribute as long as the storage lives."""
    if (hold := hold_of(storage)) is None:
        _guard_empty_cache()
        setattr(storage, _ATTRIBUTE, hold := Hold())
        # Override `resize_` on this storage alone. FSDP frees and reallocates its storages by calling it.
        storage.resize_ = functools.partial(_resize, weakref.ref(storage), hold)
        _storages[id(storage)] = storage
    hold.follow(storage.data_ptr(), storage.nbytes())


def _with_strong_reference(storage: Any) -> Any:
    """Before PyTorch 2.10, a storage obtained from a weak reference does not keep its memory alive."""
    getattr(storage, "_fix_weakref", lambda: None)()
    return storage


def _resize(reference: weakref.ref[Any], hold: Hold, size: int) -> Any:
    storage = _with_strong_reference(reference())
    hold.follow(0, 0)
    return None if storage is None else type(storage).resize_(storage, size)


def _follow_if_accessible(storage: Any) -> None:
    try:
        track(storage)
    except RuntimeError:
        # PyTorch forbids access to a compiled graph's output once the next run has reused its memory.
        getattr(storage, _ATTRIBUTE).follow(0, 0)


def _after_closing_stale_imports(empty_cache: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(empty_cache)
    def guarded(*arguments: Any, **keywords: Any) -> None:
        for reference in _storages.valuerefs():
            if (storage := _with_strong_reference(reference())) is not None:
                _follow_if_accessible(storage)
        empty_cache(*arguments, **keywords)

    return guarded


@functools.cache
def _guard_empty_cache() -> None:
    bindings = sys.modules["torch"]._C
    for name in "_cuda_emptyCache", "_accelerator_emptyCache":
        if hasattr(bindings, name):
            setattr(bindings, name, _after_closing_stale_imports(getattr(bindings, name)))
