"""Replacing a file through an atomic handle, whose uncommitted file may be lost when the daemon restarts."""

import contextlib
import errno
import fcntl
import os
import stat
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

MAX_ATTEMPTS = 4


def can_be_replaced(path: str, heeds_readers: bool = False) -> bool:
    """Whether a new file in this one's place is as good as writing into it.

    It is not for a device or a pipe, for a file with other hard links, or for one that is named by a
    descriptor, such as /dev/stdout. Nor is it if someone expects the data in the file that they have open, as
    with `NamedTemporaryFile`. That is assumed of an empty file, and of one that this process has open for
    writing or, with `heeds_readers`, at all.
    """
    try:
        status = os.stat(path)
    except OSError:
        return True
    is_descriptor = os.path.normpath(path).startswith(("/dev/fd/", "/dev/std", "/proc/"))
    is_plain = stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and not is_descriptor
    return is_plain and status.st_size > 0 and not _is_open(status, heeds_readers)


def _is_open(file: os.stat_result, heeds_readers: bool) -> bool:
    with contextlib.suppress(OSError):
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                counts = heeds_readers or fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
                if counts and os.path.samestat(os.fstat(descriptor), file):
                    return True
    return False


def retry_after_restart(write_file: Callable[[], T]) -> T:
    """Calls `write_file` again each time that it fails with ESTALE, up to `MAX_ATTEMPTS` calls in all."""
    for _ in range(MAX_ATTEMPTS - 1):
        try:
            return write_file()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
    return write_file()
