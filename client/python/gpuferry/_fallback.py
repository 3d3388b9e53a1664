"""When a drop-in leaves a call to the library's own code, which these modules call the stock code."""

from __future__ import annotations

import errno
import logging
import os
from collections.abc import Callable
from typing import TypeVar

from _gpuferry_switch import is_on

from ._report import Call
from ._workers import in_data_loader

T = TypeVar("T")

# For less than this, the daemon's round trips and a save's fsync cost more than they gain.
MIN_BYTES = 4 << 20
# For tensors that are smaller than this on average, the work in Python for each costs more than it gains.
MIN_AVERAGE_BYTES = 64 << 10

WARM = "the file is in the page cache"
NOT_REPLACEABLE = "the path is a device, a pipe, one of several hard links, or a file that is empty or open"

_warned: set[int | None] = set()


class Declined(Exception):
    """The stock code should do this call. The message says why, for the report."""


def check_worthwhile(nbytes: int) -> None:
    if nbytes < MIN_BYTES:
        raise Declined(f"it is smaller than {MIN_BYTES >> 20} MiB")
    if in_data_loader():
        raise Declined("a DataLoader's worker is better served by the page cache")


def check_not_scattered(nbytes: int, tensors: int) -> None:
    if nbytes < tensors * MIN_AVERAGE_BYTES:
        raise Declined(f"its tensors are smaller than {MIN_AVERAGE_BYTES >> 10} KiB on average")


def absolute(path: object) -> str:
    """A path as the stock code reads it, where a colon never names one of the daemon's folders."""
    if not isinstance(path, (str, os.PathLike)) or not isinstance(text := os.fspath(path), str):
        raise Declined("it is not given a path")
    if "://" in text:
        raise Declined("it is a URL")
    if "\0" in text:
        raise Declined("the path is not valid")
    return text if os.path.isabs(text) else os.path.join(os.getcwd(), text)


def either(call: Call, ours: Callable[[], T], stock: Callable[[], T]) -> T:
    """Runs `ours` or, if that declines or the daemon fails it, `stock`.

    A transfer that was cancelled stays failed, and so does any in strict mode.
    """
    failure = None
    try:
        return ours()
    except Declined as why:
        call.reason = str(why)
    except OSError as error:
        # An error with no number is the job's own, such as a TimeoutError from its signal handler.
        if error.errno in (None, errno.ECANCELED) or is_on("GPUFERRY_STRICT"):
            raise
        call.reason, failure = str(error), [error.errno]
    result = stock()
    # If the stock code fails too, its error is the one that matters.
    if failure and failure[0] not in _warned:
        _warned.add(failure[0])
        logging.getLogger("gpuferry").warning(
            "gpuferry: %s went to the stock code: %r", call.name, call.reason
        )
    return result
