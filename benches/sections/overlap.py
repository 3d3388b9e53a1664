"""Whether a GPU transfer's two stages overlap. Both are slowed by set delays, on the CUDA double."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Literal

import data
import gpuferry
from contest import MIB, Contest, timed
from harness import ROOT, run
from processes import FOLDER, Worker, serving
from rows import Against, Row, Series

Route = Literal["staged", "gds"]

# Each makes its stage take about as long as the others, which puts the sum furthest from the slower.
COPY_US_PER_MIB, DRIVE_MIB_PER_SECOND, CUFILE_US_PER_CALL = 2000, 500, 40_000
# Whether the drive is slow, and whether the copy is.
CASES = {"both": (True, True), "drive alone": (True, False), "copy alone": (False, True)}


def doubled() -> dict[str, str]:
    """The environment in which a process gets one doubled GPU, with no delays."""
    lines = run([ROOT / "tests/cuda-double/with-gpus", "1", "env", "-0"]).split("\0")
    variables = dict(line.split("=", 1) for line in lines if line)
    return variables | {"CUDA_VISIBLE_DEVICES": "0", "CUDA_DOUBLE_COPY_US": "0", "CUDA_DOUBLE_CUFILE_US": "0"}


@cache
def client(socket: str, size: int) -> tuple[gpuferry.Client, gpuferry.Buffer]:
    ferry = gpuferry.connect(socket)
    buffer = ferry.alloc(size, device=0)
    ferry.register(buffer)
    return ferry, buffer


def read(socket: str, route: Route, file: Path, sums: data.Words) -> float:
    ferry, buffer = client(socket, len(sums) * data.PAGE)
    step = min(len(buffer), MIB)
    starts = range(0, len(buffer), step)
    for start in starts:
        buffer[start : start + step] = bytes(step)
    seconds = timed(lambda: ferry.read(f"{FOLDER}:{file.name}", buffer, route=route).result())
    for start in starts:
        expected = sums[start // data.PAGE : (start + step) // data.PAGE]
        data.check(data.words(bytes(buffer[start : start + step])), expected, f"what {route} read")
    return seconds


def compare(contest: Contest, route: Route, file: Path, sums: data.Words) -> Row:
    variables, contenders = doubled(), {}
    with ExitStack() as daemons, Worker(**variables) as worker:
        for case, (drive, copy) in CASES.items():
            delays = {
                "CUDA_DOUBLE_COPY_US": str(COPY_US_PER_MIB * copy),
                "CUDA_DOUBLE_CUFILE_US": str(CUFILE_US_PER_CALL * drive),
            }
            limit = [f"folders.{FOLDER}.bytes_per_second = '{DRIVE_MIB_PER_SECOND}M'"] * (
                drive and route == "staged"
            )
            daemon = daemons.enter_context(serving(contest, *limit, **variables | delays))
            contenders[case] = partial(worker.call, read, daemon.socket, route, file, sums)
            contenders[case]()
        times = contest.race(contenders)
    both, *alone = (Series(case, "ms", times[case]) for case in CASES)
    slower, faster = sorted(alone, key=lambda it: -it.median)
    total = Series("their sum", "ms", map(sum, zip(times["drive alone"], times["copy alone"], strict=True)))
    # The pipeline has to fill and drain, so a quarter more than the slower stage counts as its time.
    against = Against(slower, round(slower.median / 4, 1), "more")
    return Row(f"`{route}`, both stages slow", both, against, beside=[faster, total])


def stages(contest: Contest) -> Iterator[Row]:
    """A read of 256 MiB on the CUDA double, with a slow drive, a slow copy, and both. A copy takes 2 ms per
    MiB. The drive is a folder limited to 500 MiB/s for `staged`, and 40 ms per cuFile call for `gds`. The
    target is at most a quarter more than the slower stage alone. The times are set, and are not GPU speed.
    """
    file = contest.folder / "data"
    sums = data.create(file, 64 * MIB if contest.is_quick else 256 * MIB)
    yield compare(contest, "staged", file, sums)
    yield compare(contest, "gds", file, sums)
