"""The arguments of `safe_open` that say what to return, and the conversion to each framework's arrays."""

from __future__ import annotations

import importlib
import operator
from typing import Any, Union

import torch

from ._errors import SafetensorError, also, both

Device = Union[str, int, torch.device, None]

# For each framework: the module and the function that make its array from NumPy's.
_CONVERTERS = {
    **dict.fromkeys(("np", "numpy"), ("numpy", "asarray")),
    **dict.fromkeys(("tf", "tensorflow"), ("tensorflow", "convert_to_tensor")),
    **dict.fromkeys(("jax", "flax"), ("jax", "numpy.array")),
    "mlx": ("mlx.core", "array"),
    "paddle": ("paddle", "to_tensor"),
}
_TORCH = "pt", "torch", "pytorch"


def _check_choice(what: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        kind = SafetensorError if isinstance(value, str) else both(SafetensorError, TypeError)
        raise kind(f"the {what} cannot be {value!r}; give one of {', '.join(choices)}")


def check_backend(backend: str | None) -> None:
    if backend is not None:
        _check_choice("backend", backend, ("mmap", "pread"))


def parse_device(device: Device) -> torch.device:
    try:
        if device is None or isinstance(device, (str, torch.device)):
            return torch.device(device or "cpu")
        return torch.device("cuda", int(operator.index(device)))
    except (RuntimeError, TypeError) as error:
        kind = both(SafetensorError, RuntimeError if isinstance(error, RuntimeError) else TypeError)
        raise kind(f"{device!r} is not a device; give 'cpu', 'cuda:N' or a GPU's number") from error


class Framework:
    """`device` is where to read tensors to, before `convert` makes the framework's arrays of them."""

    def __init__(self, name: str, device: Device) -> None:
        _check_choice("framework", name, (*_TORCH, *_CONVERTERS))
        self._name, self._wanted, self.is_torch = name, parse_device(device), name in _TORCH
        self.device = self._wanted if self.is_torch else torch.device("cpu")
        if name == "paddle":
            importlib.import_module(name)
        elif self.device.type != self._wanted.type:
            raise both(SafetensorError, TypeError)(
                f"the framework {name!r} cannot load to {self._wanted}; give the device 'cpu', or use 'pt'"
            )

    def convert(self, tensor: torch.Tensor) -> Any:
        if self.is_torch:
            return tensor
        package, function = _CONVERTERS[self._name]
        # Importing the framework teaches NumPy about bfloat16.
        module = importlib.import_module(package)
        array = operator.attrgetter(function)(module)(self._to_numpy(tensor))
        place = str(self._wanted).replace("cuda", "gpu")
        return array if self._wanted.type == "cpu" else array.to(place)

    def _to_numpy(self, tensor: torch.Tensor) -> Any:
        numpy, name = importlib.import_module("numpy"), str(tensor.dtype).removeprefix("torch.")
        try:
            # Paddle represents bfloat16 as uint16 in NumPy.
            dtype = numpy.dtype("uint16" if (self._name, name) == ("paddle", "bfloat16") else name)
        except TypeError:
            error = TypeError(f"NumPy has no {name}; import ml_dtypes first, or use the framework 'pt'")
            raise (error if name == "bfloat16" else also(error, AttributeError)) from None
        if not tensor.nbytes:
            return numpy.zeros(tensor.shape, dtype)
        return tensor.unsqueeze(-1).view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)
