"""The result as Markdown. What matters most comes last, since a remote shell may keep only the end."""

import json
from collections import Counter
from typing import Any

DETAIL_LINES = 12


def tally(stage: dict[str, Any]) -> str:
    counts = Counter(step["status"] for step in stage["steps"])
    return ", ".join(f"{counts[status]} {status}" for status in ("passed", "skipped", "failed"))


def overview(stages: dict[str, Any]) -> list[str]:
    lines = ["| Stage | Result | Steps | Seconds | Budget |", "|---|---|---|---|---|"]
    for name, stage in stages.items():
        times = f"{stage.get('seconds', '')} | {stage.get('budget_seconds', '')}"
        lines.append(f"| {name} | {stage['status']} | {tally(stage)} | {times} |")
    return lines


def failure(stage: str, step: dict[str, Any]) -> list[str]:
    last = step["detail"].strip().splitlines()[-DETAIL_LINES:]
    return [f"- {stage}: {step['name']}", "", *(f"      {line[:300]}" for line in last), ""]


def markdown(record: dict[str, Any]) -> str:
    steps = [(name, step) for name, stage in record["stages"].items() for step in stage["steps"]]
    skips = Counter(f"{name}, since {step['explanation']}" for name, step in steps if "explanation" in step)
    sections = {
        "Host": [f"- {key}: {json.dumps(value)}" for key, value in record["host"].items()],
        "Doctor's warnings": [f"- {step['detail']}" for _, step in steps if step.get("level") == "warning"],
        "Probes": [
            f"- {step['question']}\n  `{json.dumps(step['answer'])}`"
            for _, step in steps
            if step.get("answer")
        ],
        "Expected skips": [f"- {count} in {where}" for where, count in skips.items()],
        "Speed": [f"- {step['name']}: {step['detail']}" for _, step in steps if "row" in step],
        "Failures": [
            line for name, step in steps if step["status"] == "failed" for line in failure(name, step)
        ],
        f"Result: {record['status']}, after {record['seconds']:.0f} s": overview(record["stages"]),
    }
    parts = ["# gpuferry on a GPU host", f"{record['build']}, started {record['started']}."]
    if record["host"].get("is_double"):
        parts.append("**The GPU is the CUDA double, so no answer or figure here is that of a real GPU.**")
    parts += [f"## {title}\n\n" + "\n".join(lines).rstrip() for title, lines in sections.items() if lines]
    return "\n\n".join(parts) + "\n"
