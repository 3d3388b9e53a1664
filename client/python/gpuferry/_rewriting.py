"""Replacing a file through an atomic handle, whose uncommitted file may be lost when the daemon restarts."""

import errno
import os
import stat
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

MAX_ATTEMPTS = 4


def can_be_replaced(path: str) -> bool:
    """Whether a new file in this one's place is as good as writing into it. It is not for a device or a pipe,
    for a file with other hard links, or for one that is named by a descriptor, such as /dev/stdout."""
    try:
        status = os.stat(path)
    except OSError:
        return True
    is_descriptor = os.path.normpath(path).startswith(("/dev/fd/", "/dev/std", "/proc/"))
    return stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and not is_descriptor


def retry_after_restart(write_file: Callable[[], T]) -> T:
    """Calls `write_file` again each time that it fails with ESTALE, up to `MAX_ATTEMPTS` calls in all."""
    for _ in range(MAX_ATTEMPTS - 1):
        try:
            return write_file()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
    return write_file()
