"""Runs the sections, each with a daemon and a scratch folder of its own, and saves after each."""

import importlib
import inspect
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import machine
import report
from contest import Contest, NotMeasured
from harness import build, scratch
from options import SECTIONS, parse
from processes import environment, serving


def measure(name: str, contest: Contest) -> dict[str, Any]:
    module, function = SECTIONS[name][0].split(".")
    section = getattr(importlib.import_module(f"sections.{module}"), function)
    started = time.monotonic()
    record: dict[str, Any] = {
        "started": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        "rounds": contest.rounds,
        "machine": machine.describe(contest.folder, contest.program),
        "method": " ".join(inspect.cleandoc(section.__doc__).split()),
    }
    try:
        with serving(contest) as daemon, environment({"GPUFERRY_SOCKET": daemon.socket}):
            record["rows"] = [row.as_json() for row in section(contest)]
    except NotMeasured as reason:
        record["not_measured"] = str(reason)
    notes = {"trials": contest.trials, "left_out": contest.left_out, "failed": contest.failed}
    return record | notes | {"seconds": round(time.monotonic() - started, 1)}


def main() -> int:
    options = parse()
    results = report.load(options.out) or {"quick": options.quick, "sections": {}, "failures": {}}
    if results["quick"] != options.quick:
        sys.exit(f"quick and measured results do not mix: give another --out than {options.out}")
    given = os.environ.get("GPUFERRY_BIN")
    program = Path(given).resolve() if given else build() / "gpuferry"
    # These would turn the stock contenders into the drop-ins.
    for name in "GPUFERRY", "GPUFERRY_DEEPSPEED":
        os.environ.pop(name, None)
    # Unwinding gives back the huge pages and removes the files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    for name in options.only:
        print(f"{name}: {SECTIONS[name][1]}", file=sys.stderr, flush=True)
        try:
            with scratch(options.folder) as folder:
                contest = Contest(
                    Path(folder), program, options.rounds, options.quick, options.short, options.seconds
                )
                record = measure(name, contest)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            results["failures"][name] = " ".join(f"{type(error).__name__}: {error}".split())
        else:
            results["sections"][name] = record
            results["failures"].pop(name, None)
            print(f"  took {record['seconds']:.0f} s", file=sys.stderr, flush=True)
        report.save(options.out, results)
        os.sync()

    print(report.markdown(results), end="")
    print(f"The results are in {options.out}", file=sys.stderr)
    return int(
        any(name in results["failures"] or results["sections"][name]["failed"] for name in options.only)
    )


if __name__ == "__main__":
    sys.exit(main())
