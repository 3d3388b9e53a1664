"""A checkpoint's directory."""

from __future__ import annotations

import contextlib
import errno
import os
from pathlib import Path

from torch.distributed.checkpoint.filesystem import FileSystem


class Paths(FileSystem):
    """The stock file access, except that text stays text where a `Path` would lose its meaning."""

    def init_path(self, path: str | os.PathLike[str]) -> str | os.PathLike[str]:
        # A Path drops a slash from "s3://a", and turns the local "./data:a" into "a" in the folder "data".
        if isinstance(path, str) and ("://" in path or (path.startswith("./") and ":" in path)):
            return path
        return super().init_path(path)

    def concat_path(self, path: str | os.PathLike[str], suffix: str) -> Path:
        # An older PyTorch takes no text here.
        return Path(path, suffix)


def sync(folder: Path) -> None:
    """Makes the directory's entries durable."""
    with contextlib.suppress(PermissionError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            # Some network filesystems cannot fsync a directory, and do not need it.
            if error.errno != errno.EINVAL:
                raise
        finally:
            os.close(descriptor)


def make(folder: Path) -> None:
    """Creates the directory and its parents, durably."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync(path.parent)
