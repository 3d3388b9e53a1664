"""DeepSpeed's ops. An op cannot change once it is loaded, so the daemon is tried first."""

from __future__ import annotations

import functools
from types import ModuleType

from .._client import default_client
from .._fallback import either
from .._report import Call
from ..deepspeed import _builders
from ..deepspeed._builders import version_of

__all__ = ["patch", "version_of"]


@functools.cache
def _daemon_serves() -> bool:
    """The job has not named its files yet, so the daemon must be one that serves any file."""

    def open_any_file() -> bool:
        default_client().open(__file__).close()
        return True

    with Call("DeepSpeed aio", count=0) as call:
        return either(call, open_any_file, lambda: False)


def patch(builders: ModuleType) -> None:
    _builders.patch(builders, _daemon_serves)
