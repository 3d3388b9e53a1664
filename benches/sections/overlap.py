"""Whether a GPU transfer's two stages overlap. Both are slowed by set delays, on the CUDA double."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import data
import gpuferry
from contest import MIB, Contest, timed
from harness import ROOT, run
from processes import FOLDER, Worker, serving
from rows import Against, Row, Series

from .gpu_movers import PATHS

# Each makes its stage take about as long as the others, which puts the sum furthest from the slower.
US_PER_MIB, DRIVE_MIB_PER_SECOND = 2000, 500
# Whether the drive is slow, and whether the copy is.
CASES = {"both": (True, True), "drive alone": (True, False), "copy alone": (False, True)}


def delays(cufile: bool, copy: bool) -> dict[str, str]:
    return {
        "CUDA_DOUBLE_CUFILE_MIB_US": str(US_PER_MIB * cufile),
        "CUDA_DOUBLE_COPY_US": str(US_PER_MIB * copy),
    }


def doubled() -> dict[str, str]:
    """The environment in which a process gets one doubled GPU, with no delays."""
    lines = run([ROOT / "tests/cuda-double/with-gpus", "1", "env", "-0"]).split("\0")
    variables = dict(line.split("=", 1) for line in lines if line)
    return variables | {"CUDA_VISIBLE_DEVICES": "0", "CUDA_DOUBLE_CUFILE_US": "0"} | delays(False, False)


@cache
def client(socket: str, size: int, copy: str) -> tuple[gpuferry.Client, gpuferry.Buffer]:
    ferry = gpuferry.connect(socket)
    buffer = ferry.alloc(size, device=0)
    if copy == "daemon":
        ferry.register(buffer)
    return ferry, buffer


def read(socket: str, name: str, file: Path, sums: data.Words) -> float:
    way = PATHS[name]
    ferry, buffer = client(socket, len(sums) * data.PAGE, way.copy)
    step = min(len(buffer), MIB)
    starts = range(0, len(buffer), step)
    for start in starts:
        buffer[start : start + step] = bytes(step)
    transfer = partial(ferry.read, f"{FOLDER}:{file.name}", buffer, route=way.route, copy=way.copy)
    seconds = timed(lambda: way.check(transfer().result()))
    for start in starts:
        expected = sums[start // data.PAGE : (start + step) // data.PAGE]
        data.check(data.words(bytes(buffer[start : start + step])), expected, f"what {name} read")
    return seconds


def compare(contest: Contest, name: str, file: Path, sums: data.Words) -> Row:
    variables, contenders = doubled(), {}
    with ExitStack() as stack:
        for case, (drive, copy) in CASES.items():
            limit = f"folders.{FOLDER}.bytes_per_second = '{DRIVE_MIB_PER_SECOND}M'"
            settings = [limit] if drive and name != "gds" else []
            daemon = stack.enter_context(serving(contest, *settings, **variables | delays(drive, copy)))
            client_is_slow = copy and PATHS[name].copy == "client"
            worker = stack.enter_context(Worker(**variables | delays(False, client_is_slow)))
            contenders[case] = partial(worker.call, read, daemon.socket, name, file, sums)
            contenders[case]()
        times = contest.race(contenders, ())
    both, *alone = (Series(case, "ms", times[case]) for case in CASES)
    slower, faster = sorted(alone, key=lambda it: -it.median)
    total = Series("their sum", "ms", map(sum, zip(times["drive alone"], times["copy alone"], strict=True)))
    return Row(f"{name}, both stages slow", both, Against(slower, 1.1, "within"), beside=[faster, total])


def stages(contest: Contest) -> Iterator[Row]:
    """A read of 256 MiB on the CUDA double, with a slow drive, a slow copy, and both. A copy takes 2 ms per
    MiB, in whichever process copies. For `gds` so does cuFile's drive; otherwise the drive is a folder
    limited to 500 MiB/s. The target is at most 1.1 times the slower stage alone. The times are set, and are
    not GPU speed.
    """
    file = contest.folder / "data"
    sums = data.create(file, 64 * MIB if contest.is_quick else 256 * MIB)
    for name in PATHS:
        yield compare(contest, name, file, sums)
