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


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def median_interval(values: Sequence[float]) -> dict[str, float]:
    """A 95% confidence interval of the median, by the sign test. Under six values give their whole range."""
    ordered, count, left_out = sorted(values), len(values), 0
    while sum(math.comb(count, below) for below in range(left_out + 2)) / 2**count <= 0.025:
        left_out += 1
    return {"min": ordered[left_out], "max": ordered[-1 - left_out]}


class Series:
    """One contender's figure in each round."""

    def __init__(self, name: str, unit: str, samples: Iterable[float], setting: object = "") -> None:
        self.name, self.unit, self.setting = name, unit, str(setting)
        self.samples = [sample / UNITS[unit] for sample in samples]
        self.median = statistics.median(self.samples)

    def as_json(self) -> dict[str, Any]:
        named = {"name": self.name, "setting": self.setting, "unit": self.unit}
        return named | spread(self.samples) | {"samples": self.samples}


def fastest_first(peers: Iterable[Series]) -> list[Series]:
    return sorted(peers, key=lambda peer: -peer.median)


@dataclass
class Against:
    """A comparison of medians. Without a target it only informs.

    times: ours over the peer's is at least the target. lower: the peer's over ours is.
    more: ours less the peer's is at most the target. within: ours over the peer's is.
    """

    peer: Series
    target: float | None = None
    rule: Literal["times", "lower", "more", "within"] = "times"
    # Judges the median of each round's own comparison, which a drift in the machine's speed does not move.
    is_paired: bool = False

    def compare(self, ours: float, theirs: float) -> float:
        if self.rule == "more":
            return ours - theirs
        return theirs / ours if self.rule == "lower" else ours / theirs

    def as_json(self, ours: Series) -> dict[str, Any]:
        """The score is the result as a share of the target, so 1 or more meets it."""
        rounds = [self.compare(*pair) for pair in zip(ours.samples, self.peer.samples, strict=True)]
        value = statistics.median(rounds) if self.is_paired else self.compare(ours.median, self.peer.median)
        if self.target is None:
            score = None
        elif self.rule == "more":
            score = (self.peer.median + self.target) / ours.median
        elif self.rule == "within":
            score = self.target / value
        else:
            score = value / self.target
        judged = {"rule": self.rule, "target": self.target, "value": value, "score": score}
        interval = {"interval": median_interval(rounds)} if self.is_paired else {}
        return {"peer": self.peer.as_json(), **judged, "by_round": spread(rounds), **interval}


@dataclass
class Row:
    work: str
    ours: Series
    against: Against | None = None
    # The disk's own speed, whose target holds instead if the disk is too slow for the other.
    disk: Against | None = None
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
            if self.disk:
                row["disk"] = self.disk.as_json(self.ours)
                row["disk_caps"] = self.disk.peer.median < self.against.target * self.against.peer.median
                row["met"] = row["met"] or (row["disk_caps"] and row["disk"]["score"] >= 1)
        return row
