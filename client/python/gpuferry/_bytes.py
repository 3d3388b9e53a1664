"""Views of a PyTorch storage, for the drop-ins that move whole storages."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ._fallback import Declined
from ._memory import Span, Stream, describe


def check_no_dispatch_mode() -> None:
    """A mode such as FakeTensorMode would see these views, and could turn them into something else."""
    if torch._C._len_torch_dispatch_stack():
        raise Declined("a dispatch mode of PyTorch is active")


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
