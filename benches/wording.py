"""Figures from the JSON results in words, for the table and the chart."""

from typing import Any

from rows import MIN_PAIRS

NO_MEASUREMENT = "Quick run on tiny sizes: not a measurement"


def number(value: float) -> str:
    value = value if round(value, 2) else 0.0  # A small negative value must not become "-0.00".
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"


def figure(series: dict[str, Any]) -> str:
    return f"{number(series['median'])} {series['unit']}"


def in_rule(comparison: dict[str, Any], amount: str) -> str:
    unit = comparison["peer"]["unit"]
    endings = {"times": "×", "lower": "× lower", "more": f" {unit} more", "within": "× as long"}
    return amount + endings[comparison["rule"]]


def result(comparison: dict[str, Any]) -> str:
    return in_rule(comparison, number(comparison["value"]))


def uncertainty(comparison: dict[str, Any]) -> str:
    if comparison["pairs"] < MIN_PAIRS:
        return " (too few pairs for an interval)"
    return f" ({number(comparison['interval']['min'])} to {number(comparison['interval']['max'])})"


def target(comparison: dict[str, Any]) -> str:
    return "" if comparison["target"] is None else in_rule(comparison, f"{comparison['target']:g}")


def limit(row: dict[str, Any]) -> str:
    return f"at most {row['limit']:g} {row['ours']['unit']}" if row["limit"] else "0"


def verdict(row: dict[str, Any]) -> str:
    """A result is unclear if its interval holds its target."""
    if row["met"] is None:
        return ""
    words, comparison = "met" if row["met"] else "**missed**", row.get("against")
    if comparison and comparison["interval"]["min"] < comparison["target"] < comparison["interval"]["max"]:
        return f"{words}, within the noise"
    return words
