"""A checkpoint's directory.

Every data file gets a unique name, so an earlier checkpoint stays intact until the new metadata replaces
the old. During a save, its coordinator holds a lock on a marker file, which stops other saves from
deleting its data files as leftovers.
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
    """Creates the directory and its parents, durably."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        with contextlib.suppress(PermissionError):
            descriptor = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                # Some network filesystems cannot fsync a directory, and do not need it.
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
    """Marks a save as in progress until `end` is called or this is freed. Its files start with `prefix`."""

    def __init__(self, folder: Path, prefix: str) -> None:
        self._folder, self._prefix = folder, prefix
        self._marker = folder / f"{_MARKER}{prefix}{uuid.uuid4().hex}"
        descriptor = os.open(self._marker, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        self.end = weakref.finalize(self, _end, descriptor, self._marker, os.getpid())
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)

    def leftovers(self, own: set[str]) -> list[Path]:
        """Lists the files of earlier saves, which nothing refers to once this save has committed.

        While another save is in progress the list is empty, and the later save removes the files instead.
        """
        data = [path for path in self._folder.glob(f"{self._prefix}*.distcp") if path.name not in own]
        markers = set(self._folder.glob(f"{_MARKER}{self._prefix}*")) - {self._marker}
        return [] if any(map(self._is_in_progress, markers)) else [*data, *markers]

    def _is_in_progress(self, marker: Path) -> bool:
        try:
            with open(marker, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                # A recent marker counts even without a lock: its save may not have locked it yet.
                return os.fstat(file.fileno()).st_mtime > self._marker.stat().st_mtime - 1
        except OSError as error:
            # Where locks do not work, any marker counts as a save in progress.
            return not isinstance(error, FileNotFoundError)
