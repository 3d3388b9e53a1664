"""What differs in `torch.distributed.checkpoint` from one release of PyTorch to another.

Everything here asks the installed PyTorch what it has. The releases in the comments are for the reader.
"""

from __future__ import annotations

import enum
import functools
import inspect
import io
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.checkpoint import filesystem

__all__ = ["DTensor", "SerializationFormat"]

if TYPE_CHECKING:
    from torch.distributed.checkpoint.filesystem import SerializationFormat
    from torch.distributed.tensor import DTensor
else:
    try:
        from torch.distributed.tensor import DTensor
    except ImportError:
        # It became public in 2.5.
        from torch.distributed._tensor import DTensor
    # Before 2.8, there is one format.
    SerializationFormat = getattr(filesystem, "SerializationFormat", None) or enum.Enum(
        "SerializationFormat", {"TORCH_SAVE": "torch_save"}
    )

# The arguments of the stock classes that came after 2.4, with their defaults.
_NEWER_ARGUMENTS = {
    "_extensions": None,
    "_extension_registry": None,
    "serialization_format": SerializationFormat.TORCH_SAVE,
}


@functools.cache
def _parameters(function: Callable[..., object]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def newer_arguments(stock: type, **arguments: Any) -> dict[str, Any]:
    """Those of the arguments that a stock class takes. Any other must have its default, or be empty."""
    known = _parameters(stock.__init__)  # type: ignore[misc]
    for name, value in arguments.items():
        if name not in known and value and value != _NEWER_ARGUMENTS[name]:
            raise TypeError(
                f"the {stock.__name__} of PyTorch {torch.__version__} has no argument {name!r}; "
                "leave it out, or upgrade PyTorch"
            )
    return {name: value for name, value in arguments.items() if name in known}


def has_plain_format(writer: Any) -> bool:
    """Whether a writer stores each tensor just as `torch.save` does."""
    has_extensions = hasattr(writer, "transforms") and writer.transforms.extensions
    return not (has_extensions or writes_safetensors(writer))


def writes_safetensors(writer: Any) -> bool:
    usual = SerializationFormat.TORCH_SAVE
    return bool(getattr(writer, "serialization_format", usual) != usual)


def write_files(writer: Any, **arguments: Any) -> None:
    """Runs the stock code that encodes a queue of files, with the writer's extensions and format."""
    function = filesystem._write_files_from_queue
    settings = _parameters(function) & {"transforms", "serialization_format"}
    # Only 2.7 has this argument, which only its writer for Hugging Face sets.
    if "safe_tensors" in _parameters(function):
        arguments["safe_tensors"] = False
    function(**arguments, **{name: getattr(writer, name) for name in settings})


@functools.cache
def can_store(dtype: torch.dtype) -> bool:
    """Whether `torch.save` takes the dtype. If not, as with uint64 in 2.4, `torch.load` refuses it too."""
    try:
        torch.save(torch.empty(1, dtype=dtype, device="cpu"), io.BytesIO())
    except KeyError:
        return False
    return True


def stops_copying_ahead_when_staged() -> bool:
    """Later releases do, since a snapshot is on the host. That decides how unusual tensors are encoded."""
    return "stage" in vars(filesystem.FileSystemWriter)


def is_transformed(place: object) -> bool:
    """Whether an extension encoded a stored item. Extensions came in 2.7."""
    return bool(getattr(place, "transform_descriptors", None))


def stamp_version(metadata: Any) -> None:
    """Records the format's version, if the stock writer does."""
    if hasattr(filesystem, "CURRENT_DCP_VERSION"):
        metadata.version = filesystem.CURRENT_DCP_VERSION
