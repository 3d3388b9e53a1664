"""Running a job under `gpuferry run --report`, and reading the report."""

import re
import sys
from collections import Counter
from typing import NamedTuple

from support import GPUFERRY, run

ROW = re.compile(
    r"^gpuferry: (\S.*?) +(\d+) +([\d.]+) (\w*B) +[\d.]+  (?:the daemon|stock: (.*))$", re.MULTILINE
)
UNITS = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


class Report(NamedTuple):
    stdout: str
    stderr: str
    # By call and reason, which is empty for the daemon.
    calls: Counter
    bytes: Counter

    def reasons(self, call):
        return {reason for name, reason in self.calls if name == call}

    def share_of_daemon(self):
        """Of the bytes that were saved, or loaded cold."""
        cold = {key: count for key, count in self.bytes.items() if key[1] != "the file is in the page cache"}
        return sum(count for (_, reason), count in cold.items() if not reason) / sum(cold.values())


def reported(*command, **options):
    done, calls, nbytes = run(GPUFERRY, "run", "--report", "--", *command, **options), Counter(), Counter()
    for call, count, amount, unit, reason in ROW.findall(done.stderr):
        calls[call, reason], nbytes[call, reason] = int(count), float(amount) * UNITS[unit]
    return Report(done.stdout, done.stderr, calls, nbytes)


def switched(code, *arguments, **options):
    return reported(sys.executable, "-c", code, *arguments, **options)
