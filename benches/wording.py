"""Figures from the JSON results in words, for the table and the chart."""

from typing import Any

NO_MEASUREMENT = "Quick run on tiny sizes: not a measurement"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"


def span(figures: dict[str, Any]) -> str:
    low, high = figures["min"], figures["max"]
    return f" ({number(low)} to {number(high)})" if low != high else ""


def figure(series: dict[str, Any]) -> str:
    return f"{number(series['median'])} {series['unit']}{span(series)}"


def in_rule(comparison: dict[str, Any], amount: str) -> str:
    unit = comparison["peer"]["unit"]
    endings = {"times": "×", "lower": "× lower", "more": f" {unit} more", "within": "× as long"}
    return amount + endings[comparison["rule"]]


def result(comparison: dict[str, Any]) -> str:
    return in_rule(comparison, number(comparison["value"]))


def uncertainty(comparison: dict[str, Any]) -> str:
    if interval := comparison.get("interval"):
        return f" (95%: {interval['min']:.3f} to {interval['max']:.3f})"
    return span(comparison["by_round"])


def target(comparison: dict[str, Any]) -> str:
    return "" if comparison["target"] is None else in_rule(comparison, f"{comparison['target']:g}")


def limit(row: dict[str, Any]) -> str:
    return f"at most {row['limit']:g} {row['ours']['unit']}" if row["limit"] else "0"


def is_met_by_disk(row: dict[str, Any]) -> bool:
    return bool(row["met"] and "disk" in row and row["against"]["score"] < 1)
