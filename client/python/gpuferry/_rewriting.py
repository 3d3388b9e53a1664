"""A file that was being written through an atomic handle is lost when its daemon restarts."""

import errno
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

ATTEMPTS = 4


def repeat_if_lost(write_file: Callable[[], T]) -> T:
    """Writes the whole file again after each such loss, up to a limit."""
    for _ in range(ATTEMPTS - 1):
        try:
            return write_file()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
    return write_file()
