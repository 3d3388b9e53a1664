"""What metrics and `trace record` cost the transfers."""

import re
import signal
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from contest import KIB, MIB, Contest
from processes import bench, environment, serving
from rows import Against, Row, Series

PASSES = 2
METRICS = "metrics = '127.0.0.1:0'"


@contextmanager
def recorder(contest: Contest, transfers: int) -> Iterator[None]:
    trace = contest.folder / "trace.json"
    command = [str(contest.program), "trace", "record", f"--output={trace}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr and any("Recording" in line for line in process.stderr), "it did not record"
        try:
            yield
        finally:
            process.send_signal(signal.SIGINT)
            summary = process.stderr.read()
    counts = re.search(r"Recorded (\d+) transfers, and missed 0", summary)
    if not counts or int(counts[1]) < transfers:
        raise RuntimeError(f"the recorder should have seen {transfers} transfers: {summary}")
    trace.unlink()


def small_reads(contest: Contest) -> Iterator[Row]:
    """The 4 KiB reads of `random`, through a daemon with metrics while `trace record` writes every one of
    them to the same drive, against a daemon with neither. A turn in which the recorder misses any fails.
    """
    size = contest.size(128 * MIB)
    flags = "--random", f"--io_size={size}", "--block_size=4K", "--queue_depth=64", f"--loops={PASSES}"

    def rate(has_metrics: bool, records: bool) -> float:
        with ExitStack() as stack:
            daemon = stack.enter_context(serving(contest, *[METRICS] * has_metrics))
            stack.enter_context(environment({"GPUFERRY_SOCKET": daemon.socket}))
            if records:
                stack.enter_context(recorder(contest, (1 + PASSES) * size // (4 * KIB)))
            result = bench(contest, *flags)
        return float(result["transfers"] / result["e2e_seconds"])

    cases = {"gpuferry": (True, True), "not recording": (False, False), "metrics alone": (True, False)}
    rates = contest.race({name: partial(rate, *case) for name, case in cases.items()}, ["not recording"])
    ours, plain, metrics = (Series(name, "thousand/s", rates[name]) for name in cases)
    yield Row("4 KiB random reads while recording", ours, Against(plain, 0.9), beside=[metrics])
