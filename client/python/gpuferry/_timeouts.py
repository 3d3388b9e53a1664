"""The error for a wait that timed out, before Python 3.11. From then on its three bases are one class."""

import asyncio
import concurrent.futures
import sys

if sys.version_info < (3, 11):

    class WaitTimeoutError(TimeoutError, asyncio.TimeoutError, concurrent.futures.TimeoutError):
        """A wait for a transfer timed out."""
