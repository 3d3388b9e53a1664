"""A checkpoint's directory.

Every data file has a new name, so a save touches nothing of an earlier one until its metadata has
replaced that one's. Its coordinator holds a lock on a marker meanwhile, which keeps other saves from
taking its files for leftovers.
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


def new_data_file(rank: int) -> str:
    return f"__{rank}_{uuid.uuid4().hex}.distcp"


class Claim:
    """A save under way, until `end` is called or this is dropped. Its data files start with `prefix`."""

    def __init__(self, folder: Path, prefix: str) -> None:
        self._folder, self._prefix = folder, prefix
        self._marker = folder / f"{_MARKER}{prefix}{uuid.uuid4().hex}"
        descriptor = os.open(self._marker, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        self.end = weakref.finalize(self, _end, descriptor, self._marker, os.getpid())
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)

    def leftovers(self, own: set[str]) -> list[Path]:
        """The files of saves that have ended. Once this one has committed, nothing refers to them.

        While another save is under way there is no telling which those are, and the later one sees to it.
        """
        data = [path for path in self._folder.glob(f"{self._prefix}*.distcp") if path.name not in own]
        markers = set(self._folder.glob(f"{_MARKER}{self._prefix}*")) - {self._marker}
        return [] if any(map(self._is_under_way, markers)) else [*data, *markers]

    def _is_under_way(self, marker: Path) -> bool:
        try:
            with open(marker, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                # A new marker is not locked at once.
                return os.fstat(file.fileno()).st_mtime > self._marker.stat().st_mtime - 1
        except OSError as error:
            # Where locks do not work, a marker is believed.
            return not isinstance(error, FileNotFoundError)
