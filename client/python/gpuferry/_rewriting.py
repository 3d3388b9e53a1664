"""Retries writes through an atomic handle, whose uncommitted file is lost when the daemon restarts."""

import errno
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

MAX_ATTEMPTS = 4


def retry_after_restart(write_file: Callable[[], T]) -> T:
    """Calls `write_file` again each time that it fails with ESTALE, up to `MAX_ATTEMPTS` calls in all."""
    for _ in range(MAX_ATTEMPTS - 1):
        try:
            return write_file()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
    return write_file()
