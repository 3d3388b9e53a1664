"""Loads and saves safetensors files. `load_file`, `save_file`, `load_model`, `save_model` and `safe_open`
replace those of the safetensors library, which need not be installed.

Every loader takes a file, an index, or a folder with either, and these keywords:

    keys        only these tensors
    split       the dimension along which ranks divide a tensor: a dict by name, or a function of the
                name. With None, or no entry, every rank gets all of it
    rank, world_size
                whose part to load. Parts are those of `torch.chunk`, and the last may be empty
    cached      whether to read through the page cache. The default is yes if the file is already there.
                Otherwise, a file that other processes on this host want too is read once for all
    route, copy as for `Client.read`. They apply to the tensors that are read into a GPU
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypedDict

import torch
from typing_extensions import Self, Unpack  # PyTorch requires this package.

from .._client import Copy, Path, Priority, Route, default_client
from .._routing import Routing
from ._errors import SafetensorError, also, both
from ._filling import Filler
from ._format import lay_out
from ._frameworks import Device, Framework, check_backend, parse_device
from ._indexing import bounds, without_clamping
from ._model import Model
from ._reading import Part, Reader, despite_replacement, whole
from ._ties import aliases, by_storage, fills_its_storage
from ._writing import write

__all__ = [
    "SafetensorError",
    "iter_tensors",
    "load_file",
    "load_model",
    "safe_open",
    "save_file",
    "save_model",
]


class Selection(TypedDict, total=False):
    keys: Iterable[str] | None
    split: Mapping[str, int | None] | Callable[[str], int | None] | None
    rank: int
    world_size: int
    cached: bool | None
    route: Route
    copy: Copy


def _reader(device: Device, selection: Selection, backend: str | None = None) -> Reader:
    if unknown := selection.keys() - Selection.__optional_keys__:
        raise TypeError(
            f"unknown keywords {sorted(unknown)}; these exist: {sorted(Selection.__optional_keys__)}"
        )
    routing = Routing(selection.get("route", "auto"), selection.get("copy", "auto"))
    place = parse_device(device)
    has_other_ranks = selection.get("world_size", 1) > 1
    return Reader(
        default_client(), place, routing, selection.get("cached"), has_other_ranks, backend != "pread"
    )


def _parts(model: Model, selection: Selection) -> list[Part]:
    split, rank, ranks = selection.get("split"), selection.get("rank", 0), selection.get("world_size", 1)
    if not 0 <= rank < ranks:
        raise ValueError(f"rank {rank} is out of range for a world_size of {ranks}")
    if split is not None and "world_size" not in selection:
        raise ValueError("split needs rank and world_size")
    parts = [whole(shard, entry) for shard, entry in model.tensors.values()]
    for index, part in enumerate(parts if split is not None else ()):
        name, shape = part.entry.name, part.entry.shape
        dimension = split.get(name) if isinstance(split, Mapping) else split and split(name)
        if dimension is None:
            continue
        if not -len(shape) <= dimension < len(shape):
            raise ValueError(f"tensor {name!r} of shape {shape} has no dimension {dimension} to split")
        starts, lengths, share = [0] * len(shape), list(shape), -(-shape[dimension] // ranks)
        starts[dimension] = min(rank * share, shape[dimension])
        lengths[dimension] = min(share, shape[dimension] - starts[dimension])
        parts[index] = part._replace(box=part.box._replace(starts=starts, lengths=lengths))
    return parts


def load_file(
    filename: Path, device: Device = "cpu", *, backend: str | None = None, **selection: Unpack[Selection]
) -> dict[str, torch.Tensor]:
    """Reads tensors into new memory. A file in the page cache is mapped instead, unless `backend` is "pread".

    Adjacent host tensors share an allocation, which is freed with the last of them.
    """
    check_backend(backend)
    reader = _reader(device, selection, backend)
    with Model(default_client(), filename, selection.get("keys"), reader.may_map) as model:
        return dict(reader.read(_parts(model, selection)))


def iter_tensors(
    filename: Path, device: Device = "cpu", *, memory_limit: int = 1 << 30, **selection: Unpack[Selection]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields each name and tensor once it has been read, in file order.

    If the caller keeps none, at most `memory_limit` bytes are held at once, or two tensors if that is more.
    """
    if memory_limit < 1:
        raise ValueError("memory_limit must be at least 1")
    reader = _reader(device, selection)
    with Model(default_client(), filename, selection.get("keys"), reader.may_map, is_lazy=True) as model:
        yield from reader.read(_parts(model, selection), memory_limit)


def load_model(
    model: torch.nn.Module | Mapping[str, torch.Tensor],
    filename: Path,
    strict: bool = True,
    device: Device = "cpu",
    *,
    backend: str | None = None,
    **selection: Unpack[Selection],
) -> tuple[list[str], list[str]]:
    """Fills a module's or a dict's existing tensors, and returns the missing and the unexpected names.

    A tensor that is tied to another is not missing. A different dtype is converted on the way through
    `device`. Nothing is changed if a shape differs or, with `strict`, a name does. The exception is a model
    that customises how it is loaded: its tensors are read to `device` and passed to its `load_state_dict`.
    """
    check_backend(backend)
    reader = _reader(device, selection, backend)
    with Model(default_client(), filename, selection.get("keys"), reader.may_map) as files:
        wants_all = selection.get("keys") is None
        return Filler(reader, files.path, _parts(files, selection), strict, wants_all).fill(model)


def save_file(
    tensors: Mapping[str, torch.Tensor],
    filename: Path,
    metadata: Mapping[str, str] | None = None,
    *,
    priority: Priority = "normal",
    route: Route = "auto",
    copy: Copy = "auto",
) -> None:
    """Replaces the file, atomically and durably. Tensors may be on any devices, strided or tied.

    `route` and `copy` are those of `Client.write`, for the tensors that are on a GPU.
    """
    parts, path, routing = lay_out(tensors, metadata), os.fsdecode(filename), Routing(route, copy)
    try:
        write(default_client(), path, parts, priority, routing)
    except OSError as error:
        # The safetensors library raises its own error for any failure to write.
        raise also(error, SafetensorError) from None


def save_model(
    model: torch.nn.Module,
    filename: Path,
    metadata: dict[str, str] | None = None,
    force_contiguous: bool = True,
    *,
    priority: Priority = "normal",
    route: Route = "auto",
    copy: Copy = "auto",
) -> None:
    """Saves a module's state as `save_file` does, with one name for each group of tied tensors.

    `metadata` gains an entry from each other name to the saved one. Without `force_contiguous`, a strided
    tensor is an error.
    """
    state = model.state_dict()
    for name, value in state.items():
        if not isinstance(value, torch.Tensor):
            raise both(ValueError, AttributeError)(f"{name!r} is not a tensor; store the state as tensors")
    for names in by_storage(state):
        if not any(fills_its_storage(state[name]) for name in names):
            raise RuntimeError(
                f"tensors {names} are parts of a storage that the model does not name; clone them, "
                "or use save_file(model.state_dict(), ...)"
            )
    ties = aliases(state)
    for name, kept in ties.items():
        metadata = {} if metadata is None else metadata
        metadata.setdefault(name, kept)
    tensors = {name: tensor for name, tensor in state.items() if name not in ties}
    for name, tensor in tensors.items():
        if tensor.layout != torch.strided:
            raise both(ValueError, RuntimeError)(f"{name!r} is not a dense tensor; convert it")
        if not (force_contiguous or tensor.is_contiguous()):
            raise ValueError(f"{name!r} is not contiguous; pass force_contiguous=True")
    save_file(tensors, filename, metadata, priority=priority, route=route, copy=copy)


class safe_open:
    """Reads tensors and slices of them on demand, for "pt", "np", "tf", "flax", "mlx" or "paddle"."""

    def __init__(
        self,
        filename: Path,
        framework: str = "pt",
        device: Device = "cpu",
        *,
        backend: str | None = None,
        cached: bool | None = None,
        route: Route = "auto",
        copy: Copy = "auto",
    ) -> None:
        check_backend(backend)
        self._framework = Framework(framework, device)
        self._clamps = self._framework.is_torch and backend != "pread"
        self._reader = _reader(
            self._framework.device, {"cached": cached, "route": route, "copy": copy}, backend
        )
        self._files: Model | None = Model(
            default_client(), filename, None, self._reader.may_map, is_lazy=True
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Slices stay usable after the block. Each keeps its file open until it is freed.
        self._files = None

    @property
    def _model(self) -> Model:
        if (model := self._files) is None:
            raise SafetensorError("the file is closed; use it inside its `with` block, or open it again")
        return model

    def keys(self) -> list[str]:
        """The tensors' names, sorted."""
        return sorted(self._model.tensors)

    def offset_keys(self) -> list[str]:
        """The tensors' names, in file order."""
        return list(self._model.tensors)

    def metadata(self) -> dict[str, str] | None:
        """The first file's metadata."""
        metadata = self._model.shards[0].header.metadata
        return None if metadata is None else dict(metadata)

    def get_tensor(self, name: str) -> Any:
        """Reads one tensor. `get_tensors` is faster for all of them."""
        return self._framework.convert(self._reader.read_one(self._find(name)))

    def get_tensors(self) -> dict[str, Any]:
        """Reads all the tensors."""
        parts = _parts(self._model, {})
        tensors = despite_replacement(parts, lambda: list(self._reader.read(parts)))
        return {name: self._framework.convert(tensor) for name, tensor in tensors}

    def get_slice(self, name: str) -> Slice:
        """Returns a lazy tensor. Indexing it reads only the selected part."""
        return Slice(self, self._find(name))

    def _find(self, name: str) -> Part:
        if not isinstance(name, str):
            raise both(SafetensorError, TypeError)(f"a tensor's name is a string, and {name!r} is not")
        if name not in (model := self._model).tensors:
            raise model.not_found(name)
        return whole(*model.tensors[name])


class Slice:
    """A tensor that has not been read."""

    def __init__(self, file: safe_open, part: Part) -> None:
        self._file, self._part = file, part

    def get_shape(self) -> list[int]:
        """The shape that the file gives."""
        return list(self._part.entry.stored_shape)

    def get_dtype(self) -> str:
        """The dtype as the format names it, such as "BF16"."""
        return self._part.entry.stored_dtype

    def __getitem__(self, index: Any) -> Any:
        file, entry = self._file, self._part.entry
        index = index if file._clamps else without_clamping(entry, index)
        try:
            starts, lengths, rest = bounds(entry, index)
            part = self._part._replace(box=self._part.box._replace(starts=starts, lengths=lengths))
            selected = file._reader.read_one(part)[rest]
        except (IndexError, TypeError, ValueError) as error:
            if file._clamps or isinstance(error, OSError):
                raise
            raise also(error, SafetensorError) from error.__cause__
        return file._framework.convert(selected.contiguous())
