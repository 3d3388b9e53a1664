"""Loads and saves safetensors files. `load_file`, `save_file`, `load_model` and `safe_open` replace
those of the safetensors library, which need not be installed.

Every loader takes a file, an index, or a folder with either, and these keywords:

    keys        only these tensors
    split       the dimension along which ranks divide a tensor: a dict by name, or a function of the
                name. With None, or no entry, every rank gets all of it
    rank, world_size
                whose part to load. Parts are those of `torch.chunk`, and the last may be empty
    cached      whether to read through the page cache. The default is yes if the file is already cached,
                or if other processes on this host want it and GPUDirect Storage cannot serve it
    route, copy as for `Client.read`. They apply to the tensors that are read into a GPU
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, TypedDict, Unpack

import torch

from .._client import Copy, Path, Priority, Route, default_client
from .._routing import Routing
from ._filling import fill
from ._format import Entry, SafetensorError, lay_out
from ._model import Model
from ._reading import Part, Reader, whole
from ._writing import write

__all__ = ["SafetensorError", "iter_tensors", "load_file", "load_model", "safe_open", "save_file"]

Device = str | int | torch.device | None


class Selection(TypedDict, total=False):
    keys: Iterable[str] | None
    split: Mapping[str, int | None] | Callable[[str], int | None] | None
    rank: int
    world_size: int
    cached: bool | None
    route: Route
    copy: Copy


def _reader(device: Device, selection: Selection) -> Reader:
    if unknown := selection.keys() - Selection.__optional_keys__:
        raise TypeError(
            f"unknown keywords {sorted(unknown)}; these exist: {sorted(Selection.__optional_keys__)}"
        )
    routing = Routing(selection.get("route", "auto"), selection.get("copy", "auto"))
    place = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cpu")
    return Reader(
        default_client(), place, routing, selection.get("cached"), selection.get("world_size", 1) > 1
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
    """Reads tensors into new memory. `backend` is the safetensors library's, and has no effect.

    Host tensors are in shared memory, and adjacent ones share an allocation that is freed with the last.
    """
    reader = _reader(device, selection)
    with Model(default_client(), filename, selection.get("keys")) as model:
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
    with Model(default_client(), filename, selection.get("keys")) as model:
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

    A tensor that is tied to a loaded one is not missing. A different dtype is converted on the way through
    `device`. Nothing is changed if a shape differs or, with `strict`, a name does. The exception is a module
    with load hooks or extra state: its tensors are read to `device` and passed to `load_state_dict`.
    """
    reader = _reader(device, selection)
    with Model(default_client(), filename, selection.get("keys")) as files:
        wants_all = selection.get("keys") is None
        return fill(model, _parts(files, selection), reader, files.path if strict else None, wants_all)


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
    write(default_client(), filename, lay_out(tensors, metadata), priority, Routing(route, copy))


class safe_open:
    """Reads tensors and slices of them on demand. The framework is "pt", or "np" for NumPy arrays."""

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
        if framework not in ("pt", "torch", "pytorch", "np", "numpy"):
            raise ValueError(f"the framework {framework!r} is not supported; use 'pt' or 'np'")
        self._as_numpy = framework in ("np", "numpy")
        self._reader = _reader(device, {"cached": cached, "route": route, "copy": copy})
        self._model = Model(default_client(), filename)
        self._slices: weakref.WeakSet[Slice] = weakref.WeakSet()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Slices stay usable after the block. If any exist, the files close when the last one is freed.
        if not self._slices:
            self._model.close()

    def keys(self) -> list[str]:
        """The tensors' names, sorted."""
        return sorted(self._model.tensors)

    def offset_keys(self) -> list[str]:
        """The tensors' names, in file order."""
        return list(self._model.tensors)

    def metadata(self) -> dict[str, str] | None:
        """The first file's metadata."""
        return self._model.shards[0].header.metadata

    def get_tensor(self, name: str) -> Any:
        """Reads one tensor. `get_tensors` is faster for all of them."""
        return self._convert(self._reader.read_one(self._find(name)))

    def get_tensors(self) -> dict[str, Any]:
        """Reads all the tensors."""
        return {name: self._convert(tensor) for name, tensor in self._reader.read(_parts(self._model, {}))}

    def get_slice(self, name: str) -> "Slice":
        """Returns a lazy tensor. Indexing it reads only the selected part."""
        self._slices.add(lazy := Slice(self, self._find(name)))
        return lazy

    def _find(self, name: str) -> Part:
        if name not in self._model.tensors:
            raise self._model.not_found(name)
        return whole(*self._model.tensors[name])

    def _convert(self, tensor: torch.Tensor) -> Any:
        return tensor.numpy() if self._as_numpy else tensor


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
        starts, lengths, rest = _bounds(self._part.entry, index if isinstance(index, tuple) else (index,))
        part = self._part._replace(box=self._part.box._replace(starts=starts, lengths=lengths))
        return self._file._convert(self._file._reader.read_one(part)[rest].contiguous())


def _bounds(entry: Entry, index: tuple[Any, ...]) -> tuple[list[int], list[int], tuple[Any, ...]]:
    """Returns the starts and lengths of the index's bounding box, and the index relative to that box."""
    starts, lengths = [0] * len(entry.shape), list(entry.shape)
    if not all(it is None or it is ... or type(it) in (int, slice) for it in index):
        return starts, lengths, index
    spare = len(lengths) - sum(it is not None and it is not ... for it in index)
    if spare < 0:
        raise IndexError(f"too many indices for tensor {entry.name!r} of shape {entry.shape}")
    rest, dimension = list(index), 0
    for place, item in enumerate(index):
        if item is ...:
            dimension, spare = dimension + spare, 0
        elif item is not None:
            chosen = range(lengths[dimension])[item]
            if isinstance(chosen, int):
                starts[dimension], lengths[dimension], rest[place] = chosen, 1, 0
            elif chosen.step < 0:
                raise ValueError("a slice's step must be above 0")
            else:
                starts[dimension], lengths[dimension] = (
                    (chosen[0], chosen[-1] - chosen[0] + 1) if chosen else (0, 0)
                )
                rest[place] = slice(None, None, chosen.step)
            dimension += 1
    return starts, lengths, tuple(rest)
