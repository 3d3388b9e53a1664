"""A checkpoint's directory.

Each save names its data files after itself, so it touches nothing of an earlier one until its metadata
has replaced that one's. Its coordinator holds a lock on a marker meanwhile, which tells the files of a
save under way from those that a failed or replaced one has left.
"""

import contextlib
import errno
import fcntl
import os
import uuid
import weakref
from pathlib import Path

_MARKER = ".gpuferry-save-"


def make(folder: Path) -> None:
    """Makes it and its parents, durably."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        with contextlib.suppress(PermissionError):
            descriptor = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                # Some network filesystems have no such call, and do not need it.
                if error.errno != errno.EINVAL:
                    raise
            finally:
                os.close(descriptor)


def _end(descriptor: int, marker: Path, process: int) -> None:
    if process == os.getpid():
        marker.unlink(missing_ok=True)
    os.close(descriptor)


class Claim:
    """A save under way, until `end` is called or this is dropped."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.name = folder, uuid.uuid4().hex
        marker = folder / f"{_MARKER}{self.name}"
        descriptor = os.open(marker, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        self.end = weakref.finalize(self, _end, descriptor, marker, os.getpid())
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)

    def data_file(self, rank: int) -> str:
        return f"__{rank}_{self.name}.distcp"

    def leftovers(self, prefix: str) -> list[Path]:
        """The files of saves that have ended. Once this one has committed, nothing refers to them."""
        data = {path: path.stem.rpartition("_")[2] for path in self.folder.glob(f"{prefix}*.distcp")}
        ended = {name for name in set(data.values()) - {self.name} if not self._is_under_way(name)}
        return [path for path, name in data.items() if name in ended] + [
            marker for marker in self.folder.glob(f"{_MARKER}*") if self._is_abandoned(marker)
        ]

    def _is_abandoned(self, marker: Path) -> bool:
        """A new marker is not locked at once, so only one that has had time for that counts."""
        with contextlib.suppress(OSError):
            is_older = marker.stat().st_mtime < (self.folder / f"{_MARKER}{self.name}").stat().st_mtime - 1
            return is_older and not self._is_under_way(marker.name.removeprefix(_MARKER))
        return False

    def _is_under_way(self, name: str) -> bool:
        try:
            with open(self.folder / f"{_MARKER}{name}", "rb") as marker:
                fcntl.flock(marker, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            # Where locks do not work, a marker is believed.
            return not isinstance(error, FileNotFoundError)
        return False
