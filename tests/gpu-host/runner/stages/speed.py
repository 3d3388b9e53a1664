"""The benchmarks' GPU sections, in their short form."""

import json
import sys
from pathlib import Path
from typing import Any

from .. import archive
from ..commands import Command
from ..session import Session

SECTIONS = "gpu", "gpu-load", "gpu-compute"


def figure(series: dict[str, Any]) -> str:
    return f"{series['median']:.2f} {series['unit']} ({series['min']:.2f} to {series['max']:.2f})"


def describe(row: dict[str, Any]) -> str:
    others = [row["against"]["peer"]] if "against" in row else []
    return "; ".join([figure(row["ours"]), *(f"{it['name']} {figure(it)}" for it in others + row["beside"])])


def report(session: Session, name: str, section: dict[str, Any]) -> None:
    if "not_measured" in section:
        session.fail(name, f"It was not measured: {section['not_measured']}")
    for row in section.get("rows", []):
        session.passed(row["work"], describe(row), row=row)
    for contender, reason in section["left_out"].items():
        session.skipped(f"{name}: {contender}", [reason])
    for contender, error in section["failed"].items():
        session.fail(f"{name}: {contender}", error)


def run(session: Session, scratch: Path) -> None:
    file, waiting = scratch / "results/results.json", list(SECTIONS)

    def watch(_: Command) -> None:
        """The benchmarks replace their file after each section."""
        results = json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}
        for name in list(waiting):
            if name in results.get("failures", {}):
                session.fail(name, results["failures"][name])
            elif name in results.get("sections", {}):
                report(session, name, results["sections"][name])
            else:
                continue
            waiting.remove(name)

    arguments = [sys.executable, str(archive.BENCHES), str(scratch), f"--out={file.parent}", "--short"]
    arguments += ["--quick"] if session.host.is_double else ["--rounds=3"]
    session.check_status(session.commands.run("benches", [*arguments, "--only", *SECTIONS], scratch, watch))
