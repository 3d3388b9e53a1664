"""The memory that PyTorch's allocator hands out."""

import importlib.util
import os
from typing import Any

from .. import driver, vmm
from ..driver import BUFFER_ID, attribute, outcome
from ..probe import MIB, Answer, Skip, on_double, probe
from .virtual_memory import describe


def _torch(has_expandable_segments: bool) -> Any:
    if importlib.util.find_spec("torch") is None:
        raise Skip("this Python has no PyTorch")
    os.environ.pop("PYTORCH_ALLOC_CONF", None)
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{has_expandable_segments}"
    import torch

    return torch


def _reuse(torch: Any) -> Answer:
    """Frees a tensor's storage as FSDP does, first with the cache left alone and then with it emptied."""
    for name in "after_resize", "after_empty_cache":
        old = torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
        address, identity = old.data_ptr(), attribute(BUFFER_ID, old.data_ptr())
        old.untyped_storage().resize_(0)
        if name == "after_empty_cache":
            torch.cuda.empty_cache()
        meanwhile = attribute(BUFFER_ID, address)
        new = torch.empty(64 * MIB, dtype=torch.uint8, device="cuda").data_ptr()
        identities = {"before": identity, "meanwhile": meanwhile, "after": attribute(BUFFER_ID, new)}
        yield {name: {"address_is_used_again": new == address, "buffer_id": identities}}


@probe("When PyTorch frees a storage and makes another, do the address and the buffer ID change?", seconds=40)
def storage_reuse() -> Answer:
    torch = _torch(has_expandable_segments=False)
    yield {"torch": torch.__version__}
    yield from _reuse(torch)


@probe(
    "Are this PyTorch's expandable segments exportable, and do buffer IDs follow their chunks?", seconds=40
)
def expandable_segments() -> Answer:
    torch = _torch(has_expandable_segments=True)
    yield {"torch": torch.__version__}
    try:
        tensor = torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
    except RuntimeError as error:
        if on_double():
            raise Skip("the CUDA double cannot serve this PyTorch's expandable segments") from error
        raise
    address = tensor.data_ptr()
    yield {"first_chunk": describe(address, address), "second_chunk": describe(address + 20 * MIB, address)}
    yield {"export_by_descriptor": outcome(lambda: os.close(vmm.export(vmm.retained(address))))}
    yield {"export_by_legacy_handle": outcome(lambda: bool(driver.export(address)))}
    del tensor
    yield from _reuse(torch)
