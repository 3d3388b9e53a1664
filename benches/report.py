#!/usr/bin/env python3
"""Writes results.md and results.svg from the results.json in a folder. It needs no package."""

import argparse
import json
from pathlib import Path
from typing import Any

import chart
import wording
from options import SECTIONS

# These are not speeds of host memory, so each has a table of its own and is left out of the chart.
APART = {
    "ceiling": "The daemon's own ceiling",
    "overlap": "Overlap on the CUDA double, with set delays: not GPU speed",
    "gpu": "Transfers to and from a GPU",
    "gpu-load": "Loading to a GPU",
    "gpu-compute": "Computing during transfers",
}
PREFACE = (
    "Figures are medians. A ratio is the median over the pairs of turns, with its 95% confidence interval. "
    "A GB is 10^9 bytes. The bytes that "
    "gpuferry and the Python peers move are checked outside the timing; of a written file over 1 GiB, a "
    "random GiB is. fio keeps no bytes to check."
)


def load(folder: Path) -> dict[str, Any] | None:
    file = folder / "results.json"
    return json.loads(file.read_text(encoding="utf-8")) if file.exists() else None


def named(series: dict[str, Any]) -> str:
    return f"{series['name']}: {wording.figure(series)}"


def cells(row: dict[str, Any]) -> dict[str, str]:
    comparisons = [row["against"]] if "against" in row else []
    return {
        "Work": row["work"],
        "gpuferry": wording.figure(row["ours"]),
        "Against": "<br>".join(map(named, [it["peer"] for it in comparisons] + row["beside"])),
        "Ratio": "".join(wording.result(it) + wording.uncertainty(it) for it in comparisons),
        "Pairs": "".join(str(it["pairs"]) for it in comparisons),
        "Target": wording.limit(row) if "limit" in row else "".join(map(wording.target, comparisons)),
        "Result": wording.verdict(row),
    }


def markdown_table(columns: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [columns, ["---"] * len(columns), *rows])


def table(rows: list[dict[str, Any]]) -> str:
    filled = [cells(row) for row in rows]
    columns = [column for column in filled[0] if any(row[column] for row in filled)]
    return markdown_table(columns, [[row[column] for column in columns] for row in filled])


def in_order(results: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {name: results["sections"][name] for name in SECTIONS if name in results["sections"]}


def host_rows(results: dict[str, Any]) -> list[dict[str, Any]]:
    sections = in_order(results).items()
    return [row for name, section in sections if name not in APART for row in section.get("rows", [])]


def settings(row: dict[str, Any]) -> str:
    peers = [row["against"]["peer"]] if "against" in row else []
    chosen = [
        f"{it['name']} `{it['setting']}`" for it in (row["ours"], *peers, *row["beside"]) if it["setting"]
    ]
    return f"\n  - {row['work']}: {', '.join(chosen)}" if chosen else ""


def markdown(results: dict[str, Any]) -> str:
    sections, rows = in_order(results), host_rows(results)
    parts = ["# Results"] + [f"**{wording.NO_MEASUREMENT}.**"] * results["quick"]
    for name, error in results["failures"].items():
        older = " Its figures are from an earlier run." * (name in sections)
        parts.append(f"**The section `{name}` failed.**{older} {error}")
    parts.append(PREFACE)
    if rows:
        parts += ["## Host memory", "![Each result as a share of its target](results.svg)", table(rows)]
    for name, section in sections.items():
        if "not_measured" in section:
            parts += [f"## {APART.get(name, name)}", f"Not measured: {section['not_measured']}."]
        elif name in APART:
            parts += [f"## {APART[name]}", *([table(section["rows"])] if section["rows"] else [])]
        parts += [f"Left out: {who}: {why}" for who, why in section.get("left_out", {}).items()]
        parts += [f"**Failed: {who}:** {why}" for who, why in section.get("failed", {}).items()]

    methods, machines = [], dict[str, list[str]]()
    for name, section in sections.items():
        if "rows" in section:
            when = f"{section['started']}, at least {section['rounds']} rounds, {section['seconds']:.0f} s"
            methods.append(
                f"- `{name}` ({when}): {section['method']}" + "".join(map(settings, section["rows"]))
            )
        machine = "\n".join(f"- {key}: {value}" for key, value in section["machine"].items())
        machines.setdefault(machine, []).append(name)
    parts += ["## Method and settings", "\n".join(methods)] * bool(methods) + ["## Machine"]
    for machine, names in machines.items():
        parts += [f"For {', '.join(names)}:"] * (len(machines) > 1) + [machine]
    return "\n\n".join(parts) + "\n"


def replace(file: Path, text: str) -> None:
    partial = file.with_name(f"{file.name}.new")
    partial.write_text(text, encoding="utf-8")
    partial.replace(file)


def save(folder: Path, results: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    replace(folder / "results.json", json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    replace(folder / "results.md", markdown(results))
    replace(folder / "results.svg", chart.svg(host_rows(results), results["quick"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    save(folder, load(folder) or parser.error(f"{folder} has no results.json"))


if __name__ == "__main__":
    main()
