"""What a probe is, and what all of them need."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

KIB, MIB = 1 << 10, 1 << 20

# A probe yields its answer in parts, so that a crash keeps those before it.
Answer: TypeAlias = Iterator[dict[str, Any]]


class Probe(NamedTuple):
    name: str
    question: str
    run: Callable[[], Answer]
    seconds: float
    is_timed: bool
    may_crash: bool


PROBES: dict[str, Probe] = {}


def probe(
    question: str, *, seconds: float = 20, is_timed: bool = False, may_crash: bool = False
) -> Callable[[Callable[[], Answer]], Callable[[], Answer]]:
    """Registers a probe, which runs in a process of its own and in an empty folder on the drive.

    One that `is_timed` runs while no other does. With `may_crash`, a signal or a hang is part of the answer.
    """

    def register(run: Callable[[], Answer]) -> Callable[[], Answer]:
        PROBES[run.__name__] = Probe(run.__name__, question, run, seconds, is_timed, may_crash)
        return run

    return register


class Skip(Exception):
    """This host cannot answer the question, for the reason given."""


def on_double() -> bool:
    return "CUDA_DOUBLE_GPUS" in os.environ


def need_root() -> None:
    if os.geteuid() != 0:
        raise Skip("it needs root, to run as a second user")


def need_kernels() -> None:
    if on_double():
        raise Skip("it needs kernels, which the CUDA double cannot run")


def seconds_of(work: Callable[[], object], repeats: int = 1) -> float:
    """The median time that the work takes."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def microseconds(seconds: float) -> float:
    return round(seconds * 1e6, 2)


def gb_per_second(nbytes: int, seconds: float) -> float:
    return round(nbytes / seconds / 1e9, 2)
