"""The run's result, written again after each step so that a run that is cut short leaves what it found."""

import json
import time
from collections import Counter
from pathlib import Path
from typing import Any, Literal

from . import summary

Status = Literal["passed", "skipped", "failed"]


def replace(file: Path, text: str) -> None:
    partial = file.with_name(f"{file.name}.new")
    partial.write_text(text, encoding="utf-8")
    partial.replace(file)


class Results:
    def __init__(self, folder: Path, build: str, stages: list[str]) -> None:
        self.folder, self.logs = folder, folder / "logs"
        self.logs.mkdir(parents=True, exist_ok=True)
        self.started = self.stage_started = time.monotonic()
        self.stages: dict[str, dict[str, Any]] = {name: {"status": "not run", "steps": []} for name in stages}
        self.stage = self.stages[stages[0]]
        self.record: dict[str, Any] = {
            "status": "unfinished",
            "build": build,
            "started": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
            "seconds": 0,
            "host": {},
            "stages": self.stages,
        }
        self.save()

    def begin(self, stage: str, budget: float) -> None:
        print(f"{stage}: up to {budget:g} s", flush=True)
        self.stage, self.stage_started = self.stages[stage], time.monotonic()
        self.stage.update(status="unfinished", budget_seconds=budget)
        self.save()

    def add(self, name: str, status: Status, detail: str = "", **more: object) -> None:
        if status == "failed":
            print(f"  FAILED {name}", flush=True)
        self.stage["steps"].append({"name": name, "status": status, "detail": detail, **more})
        self.save()

    def explain(self, name: str, detail: str) -> None:
        """Replaces the detail of one of the current stage's steps."""
        for step in self.stage["steps"]:
            if step["name"] == name:
                step["detail"] = detail

    def count(self, status: Status) -> int:
        """Of the current stage's steps."""
        return Counter(step["status"] for step in self.stage["steps"])[status]

    def end(self) -> None:
        if not self.count("passed") and not self.count("failed"):
            self.add("runner", "failed", "Nothing ran in this stage, so it proves nothing; see its logs.")
        self.stage["status"] = "failed" if self.count("failed") else "passed"
        self.stage["seconds"] = round(time.monotonic() - self.stage_started, 1)
        print(f"  {summary.tally(self.stage)}, in {self.stage['seconds']:.0f} s", flush=True)
        self.save()

    def finish(self) -> bool:
        """Prints the summary, and returns whether every stage passed."""
        has_passed = all(stage["status"] == "passed" for stage in self.stages.values())
        self.record["status"] = "passed" if has_passed else "failed"
        self.save()
        print(f"\n{summary.markdown(self.record)}\nThe run {self.record['status']}. See {self.folder}.")
        return has_passed

    def save(self) -> None:
        self.record["seconds"] = round(time.monotonic() - self.started, 1)
        replace(self.folder / "result.json", json.dumps(self.record, indent=1, ensure_ascii=False) + "\n")
        replace(self.folder / "summary.md", summary.markdown(self.record))
