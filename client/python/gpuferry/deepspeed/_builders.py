"""Points DeepSpeed's builders and its older pinning hook at our ops."""

import importlib
import inspect
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

TESTED = ("0.19.", "0.20.")

# For each builder: the name of its op, and the op's members.
_OPS = {
    "AsyncIOBuilder": ("async_io", ["aio_handle", "aio_read", "aio_write", "deepspeed_memcpy"]),
    "GDSBuilder": ("gds", ["gds_handle"]),
    "PinMemoryBuilder": ("pin_memory", ["pin_handle"]),
    "UtilsBuilder": ("utils", ["cast_to_byte_tensor"]),
}


def patch(builders: ModuleType, daemon_serves: Callable[[], bool] = lambda: True) -> None:
    """An op that does I/O stays DeepSpeed's own if, when it is loaded, `daemon_serves` returns False."""
    if getattr(builders, "_gpuferry", False):
        return
    version = version_of(builders)
    if getattr(builders, "AsyncIOBuilder", None) is None:
        raise RuntimeError(f"gpuferry does not know DeepSpeed {version}, which has no AsyncIOBuilder")
    if not version.startswith(TESTED):
        logging.getLogger("gpuferry").warning(
            "gpuferry: DeepSpeed %s is unknown to this release, which knows %s; its ops are replaced anyway, "
            "and unsetting GPUFERRY_DEEPSPEED undoes that",
            version,
            " and ".join(f"{prefix}x" for prefix in TESTED),
        )
    for name, (op, members) in _OPS.items():
        _replace(builders, name, op, members, daemon_serves)
    _wrap_older_pinning(importlib.import_module("deepspeed.accelerator").get_accelerator())
    builders._gpuferry = True  # type: ignore[attr-defined]


def version_of(builders: ModuleType) -> str:
    """Reads the version file: DeepSpeed is still importing, and package metadata may be another copy's."""
    try:
        text = (Path(builders.__file__ or "").parents[2] / "git_version_info_installed.py").read_text()
    except (OSError, IndexError):
        return "of an unknown version"
    return text.partition("version=")[2].partition("\n")[0].strip("'\" ") or "of an unknown version"


def _replace(
    builders: ModuleType, name: str, op: str, members: list[str], daemon_serves: Callable[[], bool]
) -> None:
    def load(self: object, verbose: bool = False) -> Any:
        if stock_load is not None and op in ("async_io", "gds") and not daemon_serves():
            return stock_load(self, verbose)
        ops = importlib.import_module("._ops", __package__)
        return SimpleNamespace(**{member: getattr(ops, member) for member in members})

    builder: Any = getattr(builders, name, None)
    # If the accelerator lacks an op, its builder is None, or a placeholder that many ops share.
    if getattr(builder, "NAME", None) != op:
        original, builder = builder, type(name, (), {"NAME": op, "name": op})
        setattr(builders, name, builder)
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith("deepspeed.") and vars(module).get(name, builder) is original:
                setattr(module, name, builder)
    stock_load, builder.load = getattr(builder, "load", None), load
    builder.is_compatible = lambda self, verbose=False: True
    probed = vars(sys.modules.get("deepspeed.ops", builders)).get("__compatible_ops__", {})
    probed[op] = True


def _wrap_older_pinning(accelerator: Any) -> None:
    """Up to 0.19.3, swap buffers come from `pin_memory(tensor, align_bytes=0)`."""
    if "align_bytes" not in inspect.signature(accelerator.pin_memory).parameters:
        return
    pin_memory, is_pinned = accelerator.pin_memory, accelerator.is_pinned

    def pin_shared(tensor: Any, align_bytes: int = 1) -> Any:
        from ._pinned import new_locked

        if align_bytes != 0:
            return pin_memory(tensor, align_bytes=align_bytes)
        shared = new_locked(tensor.numel(), tensor.dtype, for_cuda=accelerator.device_name() == "cuda")
        return shared.view(tensor.shape).copy_(tensor)

    def is_shared_or_pinned(tensor: Any) -> bool:
        from ._pinned import is_locked

        return is_locked(tensor) or is_pinned(tensor)

    accelerator.pin_memory, accelerator.is_pinned = pin_shared, is_shared_or_pinned
