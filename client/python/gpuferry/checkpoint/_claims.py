"""Proves that the save which wrote a data file has ended.

Only a save's coordinator can commit it. It holds a lock on a marker file from before the first data file
is written until after the commit. The marker and the data files of every rank carry the coordinator's
tag, which names its process and its view of the filesystem: the running kernel and the mount. A lock may
bind only those who share that view, so to anyone else a marker proves nothing.

The tag names a process rather than a save, because a planner may reuse the plans of an earlier save.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import re
import uuid
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_MARKER = ".gpuferry-save-"
_TAG = re.compile(r"_([0-9a-f]{16})-([0-9a-f]{16})_[0-9a-f]{32}(\.distcp)?$")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_process = ""


def _name_process() -> None:
    global _process
    _process = os.urandom(8).hex()


_name_process()
os.register_at_fork(after_in_child=_name_process)


class Tag(NamedTuple):
    view: str
    process: str

    def __str__(self) -> str:
        return f"{self.view}-{self.process}"


def tag_of(name: str) -> Tag | None:
    """The tag of a marker or a data file, if it has one."""
    found = _TAG.search(name)
    return Tag(found[1], found[2]) if found else None


def _view_of(folder: Path) -> str:
    try:
        boot = _BOOT_ID.read_text().strip()
    except OSError:
        boot = ""
    return hashlib.sha256(f"{boot or _process} {folder.stat().st_dev}".encode()).hexdigest()[:16]


def _end(descriptor: int, marker: Path, process: int) -> None:
    if process == os.getpid():
        with contextlib.suppress(OSError):
            marker.unlink()
    os.close(descriptor)


@contextlib.contextmanager
def _lock_if_free(path: Path) -> Iterator[int | None]:
    """Yields the size of a file that nobody has locked, 0 if it is gone, and otherwise None."""
    size: int | None
    with contextlib.ExitStack() as at_end:
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            at_end.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            size = os.fstat(descriptor).st_size
        except OSError as error:
            size = 0 if isinstance(error, FileNotFoundError) else None
        yield size


class Claim:
    """Marks a save as in progress until `end` is called or this is freed. Its files start with `prefix`."""

    def __init__(self, folder: Path, prefix: str) -> None:
        self.folder, self.prefix = folder, prefix
        self.tag = Tag(_view_of(folder), _process)
        while not self._lock_new_marker():
            self.end()

    def _lock_new_marker(self) -> bool:
        self._marker = self.folder / f"{_MARKER}{self.prefix}{self.tag}_{uuid.uuid4().hex}"
        self._descriptor = os.open(self._marker, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        self.end = weakref.finalize(self, _end, self._descriptor, self._marker, os.getpid())
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        except OSError:
            # Without a lock, the files get a view that nobody shares.
            self.tag = self.tag._replace(view=os.urandom(8).hex())
        # Another save may have removed the marker before it was locked.
        return self._marker.exists()

    def begin_commit(self) -> None:
        """Notes that the daemon may replace the metadata from now on, even if this process is killed."""
        os.ftruncate(self._descriptor, 1)

    def processes_still_saving(self) -> set[str]:
        """The processes whose saves may be in progress, besides this save. Removes the markers of the rest.

        The answer holds only for data files that were listed before this call.
        """
        names, saving = os.listdir(self.folder), set()
        for name in names:
            tag = tag_of(name) if name.startswith(_MARKER) and name != self._marker.name else None
            if tag and not (tag.view == self.tag.view and self._remove_if_ended(self.folder / name, names)):
                saving.add(tag.process)
        return saving

    def is_committing(self, process: str) -> bool:
        """Whether another save of that process, on any host, has begun its commit and not ended it."""
        for marker in self.folder.glob(f"{_MARKER}*-{process}_*"):
            with contextlib.suppress(FileNotFoundError):
                if marker.stat().st_size:
                    return True
        return False

    def _remove_if_ended(self, marker: Path, names: Iterable[str]) -> bool:
        with _lock_if_free(marker) as size:
            if size is None or (size and self._daemon_writes(names)):
                return False
            with contextlib.suppress(OSError):
                marker.unlink()
            return True

    def _daemon_writes(self, names: Iterable[str]) -> bool:
        for name in names:
            if name.startswith(".gpuferry-") and name.endswith(".tmp"):
                with _lock_if_free(self.folder / name) as size:
                    if size is None:
                        return True
        return False
