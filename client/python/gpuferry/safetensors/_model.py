"""A model's files, open and with their headers checked."""

from __future__ import annotations

import errno
import json
import os
from collections import Counter
from collections.abc import Iterable
from functools import partial

from typing_extensions import Self

from .._client import READ, Client, Path
from .._pool import SCRATCH
from .._threads import Threads
from ._errors import SafetensorError
from ._files import File, Opened
from ._format import Entry, Header, header_length, parse

_INDEX = ".safetensors.index.json"


class Shard:
    """One file. Its header and its data come from the same file, even if its path is replaced meanwhile."""

    def __init__(self, ferry: Client, path: str, outlives_path: bool, may_map: bool) -> None:
        self.path, self.file = path, File(ferry, path, outlives_path)
        opened = self.file.source()
        assert isinstance(opened, Opened)
        size = opened.handle.size
        start = _read(ferry, opened, 0, min(size, 64 << 10), may_map)
        end = 8 + header_length(path, start, size)
        self.header: Header = parse(path, start[8:end] + _read(ferry, opened, len(start), end, may_map), size)


def _read(ferry: Client, file: Opened, start: int, end: int, may_map: bool) -> bytes:
    # Beside a mapping, even one round trip to the daemon would be a large part of the load.
    if may_map and file.cache.was_resident and file.cache.descriptor is not None:
        data = os.pread(file.cache.descriptor, max(end - start, 0), start)
        if len(data) >= end - start:
            return data
    scratch, pieces = SCRATCH.borrow(), []
    for offset in range(start, end, len(scratch)):
        count = min(end - offset, len(scratch))
        ferry._submit(file.handle, [(offset, (scratch.address, count, False, scratch))], READ).result()
        pieces.append(bytes(scratch[:count]))
    return b"".join(pieces)


def _is_index(path: str) -> bool:
    """Text has no four zero bytes in a row, as the length at the start of a safetensors file has."""
    if not (path.endswith(".json") and os.path.isfile(path)):
        return False
    with open(path, "rb") as file:
        return file.read(8)[4:] != bytes(4)


def _index_of(folder: str) -> str | None:
    names = sorted(os.listdir(folder))
    indexes = [name for name in names if name.endswith(_INDEX)]
    if f"model{_INDEX}" in indexes:
        return os.path.join(folder, f"model{_INDEX}")
    if len(indexes) > 1:
        raise SafetensorError(f"{folder!r} has several indexes, {indexes}; name one")
    return os.path.join(folder, indexes[0]) if indexes else None


def _read_index(path: str) -> dict[str, str]:
    """Maps each tensor's name to its file."""
    with open(path, "rb") as file:
        try:
            index = json.load(file)
        except (ValueError, RecursionError) as error:
            raise SafetensorError(f"the index {path!r} is not valid JSON ({error}); fetch it again") from None
    files = index.get("weight_map") if isinstance(index, dict) else None
    if not files or not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise SafetensorError(f"the index {path!r} has no weight_map of tensors and files; fetch it again")
    for name in set(files.values()):
        if os.path.isabs(name) or ".." in name.split("/") or "\0" in name:
            raise SafetensorError(f"the index {path!r} names {name!r}, which is outside its folder")
    return {tensor: os.path.join(os.path.dirname(path), name) for tensor, name in files.items()}


def _locate(ferry: Client, path: str) -> dict[str, str] | list[str]:
    """Returns a map from tensor name to file if there is an index, and otherwise a list of files."""
    try:
        local = ferry.local_path(path)
    except OSError:
        return [path]
    if not os.path.isdir(local):
        return _read_index(local) if _is_index(local) else [path]
    if os.path.exists(whole := os.path.join(local, "model.safetensors")):
        return [whole]
    if index := _index_of(local):
        return _read_index(index)
    names = sorted(name for name in os.listdir(local) if name.endswith(".safetensors") and name[0] != ".")
    if not names:
        raise FileNotFoundError(errno.ENOENT, "no .safetensors file or index is in this folder", path)
    _check_series(path, names)
    return [os.path.join(local, name) for name in names]


def _check_series(folder: str, names: list[str]) -> None:
    """Names like model-00001-of-00003.safetensors say how many there should be."""
    parts = {name: name.removesuffix(".safetensors").rpartition("-of-") for name in names}
    series = {name: (start.rstrip("0123456789"), total) for name, (start, of, total) in parts.items() if of}
    counts = Counter(series.values())
    for name, (stem, total) in series.items():
        if total.isdecimal() and (present := counts[stem, total]) < int(total):
            raise SafetensorError(
                f"{folder!r} has {present} of the {int(total)} files like {name!r}; fetch the rest"
            )


class Model:
    """A file, an index, or a folder with either. With `keys`, an index's other shards are not opened.

    With `is_lazy`, the caller decides when to read, so the files must outlive their paths.
    """

    def __init__(
        self, ferry: Client, path: Path, keys: Iterable[str] | None, may_map: bool, is_lazy: bool = False
    ) -> None:
        self.path = path = os.fsdecode(path)
        located = _locate(ferry, path)
        wanted = None if keys is None else dict.fromkeys([keys] if isinstance(keys, str) else keys)
        files = located
        if isinstance(located, dict):
            files = sorted({file for name, file in located.items() if wanted is None or name in wanted})
        with Threads(8 if len(files) > 1 else 0) as threads:
            self.shards = [
                it.result()
                for it in [threads.submit(partial(Shard, ferry, file, is_lazy, may_map)) for file in files]
            ]

        # Sorted by file, and then by offset.
        self.tensors: dict[str, tuple[Shard, Entry]] = {}
        for shard in self.shards:
            for name, entry in shard.header.entries.items():
                if isinstance(located, dict) and located.get(name, shard.path) != shard.path:
                    continue
                if name in self.tensors:
                    both = f"{self.tensors[name][0].path!r} and {shard.path!r}"
                    raise SafetensorError(f"tensor {name!r} is in both {both}; name one file, or an index")
                if wanted is None or name in wanted:
                    self.tensors[name] = shard, entry
        for name in located if wanted is None and isinstance(located, dict) else wanted or ():
            if name not in self.tensors:
                raise self.not_found(name, located.get(name) if isinstance(located, dict) else None)

    def not_found(self, name: str, file: str | None = None) -> SafetensorError:
        return SafetensorError(f"{file or self.path!r} does not contain tensor {name!r}")

    def close(self) -> None:
        for shard in self.shards:
            shard.file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
