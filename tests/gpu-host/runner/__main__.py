"""Tests and measures gpuferry on this host's GPU, with files under DIR."""

import argparse
import signal
import sys
import tempfile
import time
from pathlib import Path

from . import archive
from .commands import OutOfTime
from .results import Results
from .session import Session
from .stages import HOST, STAGES, Stage


def parse() -> argparse.Namespace:
    listing = "".join(f"  {it.name:<8}{it.seconds:>4} s  {it.purpose}\n" for it in STAGES)
    parser = argparse.ArgumentParser(
        prog="run",
        description=__doc__,
        epilog=f"stages and their budgets:\n{listing}\nThe exit status is 0 if all of it passed, and else 1.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add, names = parser.add_argument, [stage.name for stage in STAGES]
    add("directory", metavar="DIR", type=Path, help="a directory on the drive to test, with 10 GiB free")
    add("--only", nargs="+", choices=names, default=names, metavar="STAGE", help="the stages to run")
    add("--out", type=Path, default="gpuferry-gpu-results", metavar="FOLDER", help="default: %(default)s")
    add("--budget-factor", type=float, default=1, metavar="N", help="multiplies each budget, for a slow host")
    options = parser.parse_args()
    if not options.directory.is_dir():
        parser.error(f"{options.directory} is not a directory; name one on the drive to test")
    if not options.budget_factor > 0:
        parser.error("--budget-factor must be more than 0")
    return options


def run_stage(stage: Stage, session: Session, budget: float) -> None:
    session.results.begin(stage.name, budget)
    session.commands.begin(stage.name, time.monotonic() + budget)
    try:
        with tempfile.TemporaryDirectory(
            prefix="gpuferry-", dir=session.directory, ignore_cleanup_errors=True
        ) as scratch:
            # Some tests reach their files as a second user.
            Path(scratch).chmod(0o755)
            stage.run(session, Path(scratch))
    except OutOfTime as error:
        session.fail(
            "time budget", f"{error} was stopped after the stage's {budget:g} s; see --budget-factor"
        )
    except (OSError, ValueError, KeyError) as error:
        session.fail("runner", f"The stage could not go on: {type(error).__name__}: {error}")
    session.results.end()


def main() -> int:
    options = parse()
    stages = [HOST, *(stage for stage in STAGES if stage.name in options.only)]
    try:
        results = Results(options.out.resolve(), archive.build(), [stage.name for stage in stages])
    except OSError as error:
        sys.exit(f"run: {error}; unpack the whole archive, and give --out a folder that this user may write")
    # Unwinding stops the stage's processes and removes its files.
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)
    try:
        with Session.open(options.directory.resolve(), results) as session:
            for stage in stages:
                run_stage(stage, session, stage.seconds * options.budget_factor)
                if not session.host.gpus:
                    break
    except KeyboardInterrupt:
        print("run: interrupted", file=sys.stderr)
    return 0 if results.finish() else 1


if __name__ == "__main__":
    sys.exit(main())
