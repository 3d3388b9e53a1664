"""A row of results: samples, their medians and spread, and whether they meet a target."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

# Samples are in bytes, seconds and counts. These divide them for showing.
UNITS = {
    "GB/s": 1e9,
    "thousand/s": 1e3,
    "ms": 1e-3,
    "µs": 1e-6,
    "ns": 1e-9,
    "ms/GiB": 1e-3,
    "MiB": 1 << 20,
    "%": 1e-2,
    "threads": 1,
}
# A ratio is precise once its interval is within this share of it.
PRECISION = 0.05
# Fewer pairs than this give no interval of 95%.
MIN_PAIRS = 6


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def median_interval(values: Sequence[float]) -> dict[str, float]:
    """A 95% confidence interval of the median, by the sign test. Under six values give their whole range."""
    ordered, count, left_out = sorted(values), len(values), 0
    while sum(math.comb(count, below) for below in range(left_out + 2)) / 2**count <= 0.025:
        left_out += 1
    return {"min": ordered[left_out], "max": ordered[-1 - left_out]}


def is_precise(ratios: Sequence[float]) -> bool:
    median = statistics.median(ratios)
    return len(ratios) >= MIN_PAIRS and all(
        abs(end - median) <= PRECISION * median for end in median_interval(ratios).values()
    )


class Series:
    """One contender's figure in each round."""

    def __init__(self, name: str, unit: str, samples: Iterable[float], setting: object = "") -> None:
        self.name, self.unit, self.setting = name, unit, str(setting)
        self.samples = [sample / UNITS[unit] for sample in samples]
        self.median = statistics.median(self.samples)

    def as_json(self) -> dict[str, Any]:
        named = {"name": self.name, "setting": self.setting, "unit": self.unit}
        return named | spread(self.samples) | {"samples": self.samples}


def fastest_first(peers: Iterable[Series], ours: Series | None = None) -> list[Series]:
    """With `ours`, by their paired ratios to it, since they may have left the race at different times."""

    def speed(peer: Series) -> float:
        if ours is None:
            return peer.median
        return statistics.median(
            theirs / own for theirs, own in zip(peer.samples, ours.samples, strict=False)
        )

    return sorted(peers, key=speed, reverse=True)


@dataclass
class Against:
    """The median of each round's own comparison, which a drift in the machine's speed does not move.

    Without a target it only informs.

    times: ours over the peer's is at least the target. lower: the peer's over ours is.
    more: ours less the peer's is at most the target. within: ours over the peer's is.
    """

    peer: Series
    target: float | None = None
    rule: Literal["times", "lower", "more", "within"] = "times"

    def compare(self, ours: float, theirs: float) -> float:
        if self.rule == "more":
            return ours - theirs
        return theirs / ours if self.rule == "lower" else ours / theirs

    def as_json(self, ours: Series) -> dict[str, Any]:
        """The score is the result as a share of the target, so 1 or more meets it."""
        # A peer leaves the race when its ratio is precise, so it may have only the first rounds.
        rounds = [self.compare(*pair) for pair in zip(ours.samples, self.peer.samples, strict=False)]
        value = statistics.median(rounds)
        if self.target is None:
            score = None
        elif self.rule == "more":
            score = (self.peer.median + self.target) / (self.peer.median + value)
        elif self.rule == "within":
            score = self.target / value
        else:
            score = value / self.target
        judged = {"rule": self.rule, "target": self.target, "value": value, "score": score}
        return {
            "peer": self.peer.as_json(),
            **judged,
            "pairs": len(rounds),
            "interval": median_interval(rounds),
        }


@dataclass
class Row:
    work: str
    ours: Series
    against: Against | None = None
    # The most that our figure may be, in its unit.
    limit: float | None = None
    beside: Sequence[Series] = ()

    def as_json(self) -> dict[str, Any]:
        row: dict[str, Any] = {"work": self.work, "ours": self.ours.as_json(), "met": None}
        row["beside"] = [series.as_json() for series in self.beside]
        if self.limit is not None:
            row |= {"limit": self.limit, "met": self.ours.median <= self.limit}
        if self.against:
            row["against"] = self.against.as_json(self.ours)
        if self.against and self.against.target is not None:
            row["met"] = row["against"]["score"] >= 1
        return row
