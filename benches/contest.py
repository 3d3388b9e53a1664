"""How contenders are measured: each picks its settings in a short trial, and then they take turns."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

Key = TypeVar("Key")
T = TypeVar("T")


class NotMeasured(Exception):
    """This host cannot run the section."""


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def wait_for_quiet(folder: Path) -> None:
    """A removed file's blocks are discarded in the background, which would slow whoever came next."""
    device = folder.stat().st_dev
    counters = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat")
    if not counters.exists():
        return
    # They include the time spent busy, so they also change during one long request.
    for _ in range(50):
        before = counters.read_text()
        time.sleep(0.1)
        if counters.read_text() == before:
            return


def take_turns(
    contenders: Mapping[Key, Callable[[], T]], rounds: int, prepare: Callable[[], None]
) -> dict[Key, list[T]]:
    """The order rotates, and reverses after each full turn, so that nobody always follows the same one."""
    names = list(contenders)
    samples: dict[Key, list[T]] = {name: [] for name in names}
    for number in range(rounds):
        turns, first = divmod(number, len(names))
        order = names[::-1] if turns % 2 and len(names) > 2 else names
        for name in order[first:] + order[:first]:
            prepare()
            samples[name].append(contenders[name]())
    return samples


@dataclass
class Contest:
    folder: Path
    program: Path
    rounds: int
    is_quick: bool
    is_short: bool = False
    trials: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    # Contenders that this host cannot run, and those that should have run and did not, each with why.
    left_out: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)

    def size(self, full: int) -> int:
        return max(full // 64, 4 * MIB) if self.is_quick else full

    def settle(self) -> None:
        if not (self.is_quick or self.is_short):
            wait_for_quiet(self.folder)

    def race(self, contenders: Mapping[Key, Callable[[], T]]) -> dict[Key, list[T]]:
        return take_turns(contenders, self.rounds, self.settle)

    def pick(self, title: str, settings: Sequence[T], speed: Callable[[T], float]) -> T:
        """The fastest setting. The trial also warms its contender up, and counts toward no result."""

        def trial(setting: T) -> Callable[[], float]:
            return lambda: speed(setting)

        rounds = 1 if self.is_quick or self.is_short else 2
        speeds = take_turns({str(it): trial(it) for it in settings}, rounds, self.settle)
        self.trials[title] = speeds
        # Noise only slows a run down, and so does being the first.
        return max(settings, key=lambda it: max(speeds[str(it)]))
