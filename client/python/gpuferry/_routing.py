"""The `route` and `copy` that an integration's caller chose. They apply only to GPU memory."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, get_args

from ._client import Caching, Client, Copy, File, Priority, Route
from ._memory import Range, Stream
from ._native import Future

if TYPE_CHECKING:
    import torch

# The shortest range for which the route "auto" takes GPUDirect Storage.
MIN_GDS_BYTES = 256 << 10


@dataclass(frozen=True)
class Routing:
    route: Route = "auto"
    copy: Copy = "auto"

    def __post_init__(self) -> None:
        for name, value, kind in ("route", self.route, Route), ("copy", self.copy, Copy):
            if value not in get_args(kind):
                raise ValueError(f"{name} cannot be {value!r}; give one of {', '.join(get_args(kind))}")

    def submit(
        self,
        ferry: Client,
        file: File,
        ranges: Sequence[Range],
        direction: str,
        priority: Priority,
        stream: Stream,
        cached: Caching = False,
    ) -> Future:
        """Starts a transfer whose memory is all on one GPU, or all on the host."""
        on_gpu = any(it[1][2] and it[1][1] for it in ranges)
        route, copy = (self.route, self.copy) if on_gpu else ("auto", "auto")
        return ferry._submit(
            file, ranges, (direction, "in_place", priority, route), stream, None, cached, copy
        )

    def takes_gds(self, ferry: Client, file: File, gpu: torch.device) -> bool:
        """Whether a direct read of long ranges from this file to this GPU would go by GPUDirect Storage."""
        import torch

        if self.route != "auto":
            return self.route == "gds"
        copy = os.environ.get("GPUFERRY_COPY") if self.copy == "auto" else self.copy
        if copy == "client" or not ferry.gds_is_possible(file, gpu):
            return False
        # `gds_is_possible` is true until a transfer has shown otherwise, so make a trial read.
        trial = torch.empty(MIN_GDS_BYTES, dtype=torch.uint8, device=gpu)
        try:
            return ferry.read(file, trial, copy="daemon").result().route == "gds"
        except OSError:
            return False


def cancel_and_wait(futures: Iterable[Future]) -> None:
    """Cancels these transfers, and waits until none of them touches its memory any more."""
    for future in futures:
        future.cancel()
        future.wait_reusable()
