#!/usr/bin/env python3
"""Makes the manual's tables and chart from docs/performance.json. It needs no package."""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

import chart
import report
import wording
from harness import ROOT

RESULTS = ROOT / "docs/performance.json"
# The rows that the README repeats, by the start of their names.
HEADLINES = (
    "sequential read, 1 GiB",
    "sequential overwrite, 1 GiB",
    "4 KiB random reads, 64",
    "64 KiB random reads",
    "2,000 cold files",
    "urgent reader",
    "read from Python, 1 GiB",
    "CPU per GiB read",
    "batches of 64",
    "KV cache",
    "cold model load",
    "warm model load",
    "durable checkpoint",
    "one client, eight drives of 200 MB/s, into a shared",
    "`cp` of 4 GiB",
    "cold from_pretrained",
    "torch.save, durable",
    "cold torch.load",
)


def headline(row: dict[str, Any]) -> list[str]:
    against = row["against"]
    ratio = wording.result(against) + wording.uncertainty(against)
    return [row["work"], wording.figure(row["ours"]), against["peer"]["name"], ratio]


def projected(row: dict[str, Any]) -> list[str]:
    chunks = row["work"].rpartition(" in ")[2]
    return [chunks, *(wording.number(it["median"]) for it in (row["ours"], *row["beside"]))]


def fill(file: Path, **blocks: str) -> str:
    """The file's text, with each block between the comments that name it."""
    text = file.read_text(encoding="utf-8")
    for name, block in blocks.items():
        before, _, after = re.split(rf"(?s)(<!-- {name} -->\n.*?<!-- end of {name} -->\n)", text)
        text = f"{before}<!-- {name} -->\n{block}\n<!-- end of {name} -->\n{after}"
    return text


def pages(results: dict[str, Any]) -> dict[Path, str]:
    machines = [section["machine"] for section in results["sections"].values()]
    if results["quick"] or results["failures"] or any(it != machines[0] for it in machines):
        sys.exit("only a full run on one host, with no failed section, is published; run benches/run again")
    rows, ceiling = report.host_rows(results), results["sections"]["ceiling"]["rows"]
    projections = [row for row in ceiling if row["work"].startswith("projection")]
    manual, readme = ROOT / "docs/performance.md", ROOT / "README.md"
    return {
        manual: fill(
            manual,
            machine="\n".join(f"- {key}: {value}" for key, value in machines[0].items()),
            results=report.table(rows + [row for row in ceiling if row not in projections]),
            projection=report.markdown_table(
                ["Chunks", "gpuferry's own work", "With the ring", "With this drive's kernel path"],
                list(map(projected, projections)),
            ),
        ),
        readme: fill(
            readme,
            headlines=report.markdown_table(
                ["Work", "gpuferry", "Against", "Ratio"],
                [headline(row) for row in rows if row["work"].startswith(HEADLINES)],
            ),
        ),
        ROOT / "docs/performance.svg": chart.svg(rows, is_quick=False),
    }


def rounded(text: str) -> float:
    return float(f"{float(text):.5g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="a run whose results replace the published ones")
    parser.add_argument(
        "--check", action="store_true", help="change nothing, and fail if a page is out of date"
    )
    options = parser.parse_args()
    source = options.folder / "results.json" if options.folder else RESULTS
    results = json.loads(source.read_text(encoding="utf-8"), parse_float=rounded)
    files = pages(results) | {RESULTS: json.dumps(results, indent=1, ensure_ascii=False) + "\n"}
    for file, text in files.items():
        if not options.check:
            file.write_text(text, encoding="utf-8")
        elif file.read_text(encoding="utf-8") != text:
            sys.exit(f"{file.relative_to(ROOT)} is out of date; run benches/publish.py")


if __name__ == "__main__":
    main()
