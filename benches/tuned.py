"""One transfer of a whole buffer, with the settings that `gpuferry bench` has as flags."""

from typing import NamedTuple

import gpuferry
from contest import KIB, MIB
from gpuferry._memory import describe


class Setting(NamedTuple):
    """Zeros leave the choice to the daemon."""

    block: int = 0
    depth: int = 0

    def __str__(self) -> str:
        size = f"{self.block // MIB}M" if self.block >= MIB else f"{self.block // KIB}K"
        return f"{size} x {self.depth}" if self.block else "defaults"


def transfer(
    ferry: gpuferry.Client, file: gpuferry.Handle, operation: str, buffer: gpuferry.Buffer, setting: Setting
) -> None:
    span, _ = describe(buffer, fills=operation == "read")
    tuning = (*setting, 1, None, None) if setting.block else None
    ferry._submit(file, [(0, span)], (operation, "in_place", "normal", "auto"), tuning=tuning).result()
