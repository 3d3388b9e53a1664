"""The safetensors format: a length, a JSON header of that length, and the tensors' bytes with no gaps."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import torch

from .._memory import is_dense
from ._errors import SafetensorError, both

# The format's own limit.
MAX_HEADER_BYTES = 100_000_000

# For each dtype of the format: its size in bits, and its name in torch. A file stores the last one first.
_DTYPES = {
    "BOOL": (8, "bool"),
    "F4": (4, "float4_e2m1fn_x2"),
    "F6_E2M3": (6, ""),
    "F6_E3M2": (6, ""),
    "U8": (8, "uint8"),
    "I8": (8, "int8"),
    "F8_E5M2": (8, "float8_e5m2"),
    "F8_E4M3": (8, "float8_e4m3fn"),
    "F8_E8M0": (8, "float8_e8m0fnu"),
    "F8_E4M3FNUZ": (8, "float8_e4m3fnuz"),
    "F8_E5M2FNUZ": (8, "float8_e5m2fnuz"),
    "I16": (16, "int16"),
    "U16": (16, "uint16"),
    "F16": (16, "float16"),
    "BF16": (16, "bfloat16"),
    "I32": (32, "int32"),
    "U32": (32, "uint32"),
    "F32": (32, "float32"),
    "C64": (64, "complex64"),
    "F64": (64, "float64"),
    "I64": (64, "int64"),
    "U64": (64, "uint64"),
}
_TO_TORCH = {name: getattr(torch, known) for name, (_, known) in _DTYPES.items() if hasattr(torch, known)}
_FROM_TORCH = {dtype: name for name, dtype in _TO_TORCH.items()}
_PLACES = {dtype: -place for place, dtype in enumerate(_FROM_TORCH)}
_FIELDS = "dtype", "shape", "data_offsets"


class Entry(NamedTuple):
    """A tensor in a file, as torch sees it. A dtype that torch lacks becomes a 1-D tensor of bytes."""

    name: str
    offset: int
    nbytes: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stored_dtype: str
    stored_shape: list[int]


class Header(NamedTuple):
    # In file order.
    entries: dict[str, Entry]
    metadata: dict[str, str] | None


def _damaged(file: str, why: str) -> SafetensorError:
    return SafetensorError(f"{file!r} is not a valid safetensors file: {why}; fetch or save it again")


def header_length(file: str, start: bytes, size: int) -> int:
    if start.startswith(b"version https://git-lfs"):
        raise SafetensorError(f"{file!r} is only a Git LFS pointer; run `git lfs pull`")
    if size < 8:
        raise _damaged(file, f"it has only {size} bytes")
    length: int = struct.unpack_from("<Q", start)[0]
    if length > MAX_HEADER_BYTES:
        raise _damaged(file, f"its header claims {length} bytes, and the limit is {MAX_HEADER_BYTES}")
    if 8 + length > size:
        raise _damaged(file, f"its header claims {length} bytes, and the file has {size}")
    return length


class _Repeating(dict[str, Any]):
    """A JSON object that repeats a key. The last value counts, and `earlier` has the others."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__()
        self.earlier = []
        for key, value in pairs:
            if key in self:
                self.earlier.append((key, self[key]))
            self[key] = value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    return found if len(found) == len(pairs) else _Repeating(pairs)


def _earlier(value: Any) -> list[tuple[str, Any]]:
    return value.earlier if type(value) is _Repeating else []


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _are_counts(values: Any) -> bool:
    return type(values) is list and all(type(value) is int and 0 <= value < 1 << 63 for value in values)


def _fields(info: Any) -> tuple[str, list[int], list[int]]:
    if type(info) is not dict:
        # The safetensors library also reads the three fields from an array.
        is_array = type(info) is list and len(info) == len(_FIELDS)
        is_object = isinstance(info, dict) and not any(key in _FIELDS for key, _ in _earlier(info))
        info = dict(zip(_FIELDS, info)) if is_array else info if is_object else {}
    stored, shape, offsets = info.get("dtype"), info.get("shape"), info.get("data_offsets")
    if not (type(stored) is str and _are_counts(shape) and _are_counts(offsets) and len(offsets) == 2):
        raise ValueError("needs one dtype, one shape and two data_offsets")
    if stored not in _DTYPES:
        raise ValueError(f"has the unknown dtype {stored!r}")
    return stored, shape, offsets


def _entry(name: str, info: Any, data_start: int) -> Entry:
    stored, shape, offsets = _fields(info)
    if len(shape) - shape.count(1) > 64 or (0 in shape and math.prod(filter(None, shape)) >> 60):
        raise ValueError("has a shape that no tensor can have")
    nbytes, bits = offsets[1] - offsets[0], _DTYPES[stored][0] * math.prod(shape)
    if bits != 8 * nbytes:
        raise ValueError(f"is {stored} of shape {shape}, which takes {bits / 8:.0f} bytes, and has {nbytes}")
    dtype, seen = _TO_TORCH.get(stored), tuple(shape)
    if stored == "F4":
        dtype, seen = (None, ()) if shape[-1] % 2 else (dtype, (*shape[:-1], shape[-1] // 2))
    if dtype is None:
        dtype, seen = torch.uint8, (nbytes,)
    return Entry(name, data_start + offsets[0], nbytes, dtype, seen, stored, shape)


def parse(file: str, text: bytes, size: int) -> Header:
    try:
        header = json.loads(text.decode(), object_pairs_hook=_object, parse_constant=_reject_constant)
        if b"\\u" in text:
            # This fails if an escape is half of a surrogate pair.
            json.dumps(header, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise _damaged(file, f"its header is not valid JSON ({error})") from None
    if not isinstance(header, dict):
        raise _damaged(file, "its header is not a JSON object")
    for name, info in _earlier(header):
        try:
            _fields(None if name == "__metadata__" else info)
        except ValueError:
            raise _damaged(file, f"{name!r} is given twice") from None
    metadata = header.pop("__metadata__", None)
    if metadata is not None and not _is_text_map(metadata):
        raise _damaged(file, "its __metadata__ is not an object of strings")

    end, entries = 8 + len(text), []
    for name, info in header.items():
        try:
            entries.append(_entry(name, info, end))
        except ValueError as error:
            raise _damaged(file, f"tensor {name!r} {error}") from None
    entries.sort(key=lambda entry: entry[1:3])
    for index, entry in enumerate(entries):
        if entry.offset < end:
            raise _damaged(file, f"tensor {entry.name!r} overlaps {entries[index - 1].name!r}")
        if entry.offset > end:
            raise _damaged(file, f"{entry.offset - end} bytes before tensor {entry.name!r} are unused")
        end += entry.nbytes
        if end > size:
            raise _damaged(file, f"tensor {entry.name!r} ends at byte {end}, and the file has {size}")
    if end < size:
        last = f"tensor {entries[-1].name!r}" if entries else "the header"
        raise _damaged(file, f"{size - end} bytes follow {last}")
    return Header({entry.name: entry for entry in entries}, metadata)


def _is_text_map(value: Any) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(text, str) for pair in value.items() for text in pair
    )


def _storable(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Checks a tensor, and returns it or an equal one that a transfer can take."""
    if not isinstance(name, str) or name == "__metadata__":
        kind = ValueError if isinstance(name, str) else both(ValueError, TypeError)
        raise kind(f"{name!r} cannot name a tensor; choose another name")
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        raise ValueError(f"{name!r} is not a dense tensor; convert it, or put it in the metadata")
    if (stored := _FROM_TORCH.get(tensor.dtype)) is None:
        raise both(ValueError, KeyError)(f"{name!r} is {tensor.dtype}, which the format lacks; convert it")
    # Most tensors need none of the checks below, which are slow for a file of thousands.
    is_plain = type(tensor) is torch.Tensor and not tensor.is_nested
    if is_plain and stored != "F4" and (tensor.is_cpu or tensor.is_cuda):
        return tensor
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError(f"{name!r} has not been initialised; run the model once before saving it")
    if tensor.is_meta:
        raise both(TypeError, NotImplementedError)(f"{name!r} is on the meta device; give it values first")
    if stored == "F4" and not tensor.shape:
        raise SafetensorError(f"{name!r} is a scalar that packs two values; give it a dimension")
    if not (tensor.is_cpu or tensor.is_cuda):
        tensor = tensor.cpu()
    if is_dense(tensor):
        return tensor
    # A subclass that has a storage of its own is saved from it.
    try:
        storage, layout = tensor.untyped_storage(), (tensor.storage_offset(), tensor.shape, tensor.stride())
        storage.data_ptr()
    except RuntimeError:
        raise both(TypeError, RuntimeError)(
            f"{name!r} only wraps other tensors; save those, for example from to_local() or unbind()"
        ) from None
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage, *layout)


def lay_out(
    tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None, pads_to_page: bool = True
) -> list[tuple[int, Any]]:
    """A file's parts with their offsets. Wider dtypes go first, so that every tensor is aligned.

    Without `pads_to_page`, the file is byte for byte the library's.
    """
    if not isinstance(tensors, Mapping):
        raise ValueError(f"expected a dict of names and tensors, not a {type(tensors).__name__}")
    tensors = {name: _storable(name, tensor) for name, tensor in tensors.items()}
    if metadata is not None and not _is_text_map(metadata):
        raise both(ValueError, TypeError)("metadata must map strings to strings")

    header: dict[str, Any] = {} if metadata is None else {"__metadata__": dict(metadata)}
    end, parts = 0, []
    for name, tensor in sorted(tensors.items(), key=lambda item: (_PLACES[item[1].dtype], item[0])):
        stored, start, end = _FROM_TORCH[tensor.dtype], end, end + tensor.nbytes
        shape = (*tensor.shape[:-1], 2 * tensor.shape[-1]) if stored == "F4" else tensor.shape
        header[name] = {"dtype": stored, "shape": shape, "data_offsets": (start, end)}
        parts.append((start, tensor))
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False, check_circular=False).encode()
    # The format allows trailing spaces. With them, the data of a large file starts on a page boundary.
    text += b" " * (-(8 + len(text)) % (4096 if end >> 20 and pads_to_page else 8))
    if len(text) > MAX_HEADER_BYTES:
        raise SafetensorError(
            f"the header would be over {MAX_HEADER_BYTES} bytes; save the tensors in several files"
        )
    return [(0, struct.pack("<Q", len(text)) + text), *((8 + len(text) + at, tensor) for at, tensor in parts)]
