"""How contenders are measured: each picks its settings in a short trial, and then they take turns."""

import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from rows import is_precise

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
    for _ in range(100):
        before = counters.read_text()
        time.sleep(0.05)
        if counters.read_text() == before:
            return


def take_turns(
    contenders: Mapping[Key, Callable[[], T]], rounds: int, prepare: Callable[[], None], earlier: int = 0
) -> dict[Key, list[T]]:
    """The order rotates, and reverses after each full turn, so that nobody always follows the same one."""
    names = list(contenders)
    samples: dict[Key, list[T]] = {name: [] for name in names}
    for number in range(earlier, earlier + rounds):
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
    # How long a race may go on for the sake of its intervals.
    seconds: float = 0
    trials: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    # Contenders that this host cannot run, and those that should have run and did not, each with why.
    left_out: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)

    def size(self, full: int) -> int:
        return max(full // 64, 4 * MIB) if self.is_quick else full

    def settle(self) -> None:
        if not (self.is_quick or self.is_short):
            wait_for_quiet(self.folder)

    def race(
        self,
        contenders: Mapping[Key, Callable[[], T]],
        peers: Collection[Key] | None = None,
        figure: Callable[[Any], float] = float,
    ) -> dict[Key, list[T]]:
        """Every contender takes `rounds` turns. The first then goes on beside each of `peers`, by default all
        the others, until the ratio of their figures is precise or the time is up.
        """
        deadline = time.monotonic() + self.seconds
        samples = take_turns(contenders, self.rounds, self.settle)
        ours, *others = contenders
        racing = list(others if peers is None else peers)

        def ratios(peer: Key) -> list[float]:
            return [figure(own) / figure(it) for own, it in zip(samples[ours], samples[peer], strict=True)]

        while time.monotonic() < deadline and (racing := [it for it in racing if not is_precise(ratios(it))]):
            left = {name: contenders[name] for name in (ours, *racing)}
            # Two rounds give two contenders each order once.
            for name, more in take_turns(left, 2, self.settle, len(samples[ours])).items():
                samples[name] += more
        return samples

    def pick(self, title: str, settings: Sequence[T], speed: Callable[[T], float]) -> T:
        """The fastest setting. The trial also warms its contender up, and counts toward no result."""

        def trial(setting: T) -> Callable[[], float]:
            return lambda: speed(setting)

        rounds = 1 if self.is_quick or self.is_short else 2
        speeds = take_turns({str(it): trial(it) for it in settings}, rounds, self.settle)
        self.trials[title] = speeds
        # Noise only slows a run down, and so does being the first.
        return max(settings, key=lambda it: max(speeds[str(it)]))
