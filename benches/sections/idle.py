"""What a daemon costs when it has no work."""

import re
import time
from collections.abc import Iterator
from pathlib import Path

import data
import gpuferry
from contest import MIB, Contest
from processes import serving
from rows import Row, Series


def cost(contest: Contest) -> Iterator[Row]:
    """A daemon serves aligned, bounced and atomic transfers of 64 MiB, and its client leaves. 12 seconds
    later, when its pools have ended, all its CPU time is counted once for 5 seconds, and then its memory.
    """
    file, size = contest.folder / "data", contest.size(64 * MIB)
    data.create(file, size)
    settling, watching = (0.5, 0.5) if contest.is_quick else (12, 5)
    with serving(contest) as daemon:
        with gpuferry.connect(daemon.socket) as ferry:
            buffer = ferry.alloc(size)
            ferry.read(file, buffer).result()
            ferry.read(file, buffer[1:]).result()
            ferry.write(file, buffer, mode="atomic").result()
        time.sleep(settling)
        before = daemon.cpu_seconds()
        time.sleep(watching)
        used = daemon.cpu_seconds() - before
        resident = int(re.findall(r"VmRSS:\s+(\d+)", Path(f"/proc/{daemon.pid}/status").read_text())[0]) << 10
    yield Row(f"idle daemon, CPU in {watching} s", Series("gpuferry", "µs", [used]), limit=0)
    yield Row("idle daemon, resident memory", Series("gpuferry", "MiB", [resident]), limit=32)
