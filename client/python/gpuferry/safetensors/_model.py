"""A model's files, open and with their headers checked."""

import errno
import json
import os
from collections.abc import Iterable
from functools import partial
from typing import Self

from .._cache import CacheAdvice
from .._client import READ, Client, Path
from .._native import Handle
from .._pool import SCRATCH
from ._format import Entry, Header, SafetensorError, header_length, parse
from ._threads import Threads

_INDEX = ".safetensors.index.json"


class Shard:
    """One file. Its header and data are read through one handle, even if the file is renamed meanwhile."""

    def __init__(self, ferry: Client, path: str) -> None:
        self.path = path
        self.cache = CacheAdvice(ferry, path)
        self._ferry, self._process, self._handle = ferry, os.getpid(), ferry.open(path)
        start = self._read(ferry, 0, min(self.handle.size, 64 << 10))
        end = 8 + header_length(path, start, self.handle.size)
        self.header: Header = parse(path, start[8:end] + self._read(ferry, len(start), end), self.handle.size)

    @property
    def handle(self) -> Handle:
        """A forked child reopens the file, by the inherited descriptor if there is one, else by path."""
        if self._process != os.getpid():
            same = self.cache.descriptor
            self._handle, self._process = self._ferry.open(self.path if same is None else same), os.getpid()
        return self._handle

    def _read(self, ferry: Client, start: int, end: int) -> bytes:
        scratch, pieces = SCRATCH.borrow(), []
        for offset in range(start, end, len(scratch)):
            count = min(end - offset, len(scratch))
            ferry._submit(self.handle, [(offset, (scratch.address, count, False, scratch))], READ).result()
            pieces.append(bytes(scratch[:count]))
        return b"".join(pieces)

    def close(self) -> None:
        self.cache.close()
        if self._process == os.getpid():
            self._handle.close()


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
        return _read_index(local) if local.endswith(".json") else [path]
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
    for name in names:
        start, found, total = name.removesuffix(".safetensors").rpartition("-of-")
        stem = start.rstrip("0123456789")
        present = sum(
            other.startswith(stem) and other.endswith(f"-of-{total}.safetensors") for other in names
        )
        if found and total.isdecimal() and present < int(total):
            raise SafetensorError(
                f"{folder!r} has {present} of the {int(total)} files like {name!r}; fetch the rest"
            )


class Model:
    """A file, an index, or a folder with either. With `keys`, an index's other shards are not opened."""

    def __init__(self, ferry: Client, path: Path, keys: Iterable[str] | None = None) -> None:
        self.path = path = os.fsdecode(path)
        located = _locate(ferry, path)
        wanted = None if keys is None else dict.fromkeys([keys] if isinstance(keys, str) else keys)
        files = located
        if isinstance(located, dict):
            files = sorted({file for name, file in located.items() if wanted is None or name in wanted})
        with Threads(8 if len(files) > 1 else 0) as threads:
            self.shards = [
                it.result() for it in [threads.submit(partial(Shard, ferry, file)) for file in files]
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
            shard.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
