"""Views of a PyTorch storage, for the drop-ins that move whole storages."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from _gpuferry_switch import when_imported

from ._fallback import Declined
from ._memory import Span, Stream, describe


def _hide_from_dynamo(dynamo: Any) -> None:
    """A compiled function may save or load, and `torch.compile` would then trace this package's frames."""
    with contextlib.suppress(AttributeError):
        dynamo.trace_rules.add("gpuferry")


when_imported("torch._dynamo", _hide_from_dynamo)


def check_no_dispatch_mode() -> None:
    """FakeTensorMode or `torch.func.grad` would see these views, and could turn them into something else."""
    if torch._C._len_torch_dispatch_stack() or torch._C._functorch.peek_interpreter_stack() is not None:
        raise Declined("a dispatch mode or a function transform of PyTorch is active")


def tensor_on(
    storage: torch.UntypedStorage, dtype: torch.dtype = torch.uint8, shape: Sequence[int] = (-1,)
) -> torch.Tensor:
    """A new tensor that fills the storage. `data` gives it a version of 0, which `set_` has raised."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage).view(shape).data


def span_of_new(storage: torch.UntypedStorage) -> tuple[Span, Stream]:
    """Describes a storage for a read. Nothing else has it yet, so on the host it needs no guard."""
    if storage.device.type == "cpu":
        return (storage.data_ptr(), storage.nbytes(), False, storage), None
    return describe(tensor_on(storage), fills=True)
