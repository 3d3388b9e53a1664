"""One client and eight drives. They are RAM disks, held to a rate that two CPUs can serve."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import data
import gpuferry
import numpy as np
from contest import MIB, Contest, NotMeasured, timed
from harness import run
from processes import serving
from rows import Against, Row, Series

COUNT, RATE = 8, 200_000_000
VERSION_1, VERSION_2 = Path("/sys/fs/cgroup/blkio"), Path("/sys/fs/cgroup")


@contextmanager
def mounted(point: Path, *arguments: str | Path) -> Iterator[Path]:
    point.mkdir()
    run(["mount", *arguments, point])
    try:
        yield point
    finally:
        run(["umount", point])


def ram_disks(contest: Contest, stack: ExitStack, size: int) -> list[Path]:
    memory, points = stack.enter_context(mounted(contest.folder / "memory", "-ttmpfs", "tmpfs")), []
    for number in range(COUNT):
        run(
            [
                "mkfs.ext4",
                "-q",
                "-b4096",
                "-Elazy_itable_init=0",
                memory / str(number),
                f"{size // MIB + 64}M",
            ]
        )
        points.append(
            stack.enter_context(mounted(contest.folder / str(number), "-oloop", memory / str(number)))
        )
    return points


@contextmanager
def throttled(points: list[Path]) -> Iterator[Path]:
    """A cgroup that may read each disk at `RATE`."""
    group = (VERSION_1 if VERSION_1.exists() else VERSION_2) / f"gpuferry-benchmark-{os.getpid()}"
    group.mkdir()
    try:
        for device in (point.stat().st_dev for point in points):
            name = f"{os.major(device)}:{os.minor(device)}"
            if VERSION_1.exists():
                (group / "blkio.throttle.read_bps_device").write_text(f"{name} {RATE}")
            else:
                (group / "io.max").write_text(f"{name} rbps={RATE}")
        yield group
    finally:
        group.rmdir()


def eight(contest: Contest) -> Iterator[Row]:
    """One thread of one client reads 256 MiB from each of eight drives at once, against eight times its rate
    from one of them. A drive is ext4 on a loop device in memory, which a cgroup lets the daemon read at
    200 MB/s. The memory is a shared buffer, and then an ordinary array, which the client fills in pieces.
    """
    if os.geteuid() != 0:
        raise NotMeasured("it needs root, to mount")
    size = contest.size(256 * MIB)
    with ExitStack() as stack:
        points = ram_disks(contest, stack, size)
        sums = [data.create(point / "data", size) for point in points]
        group = stack.enter_context(throttled(points))
        daemon = stack.enter_context(serving(contest))
        (group / "cgroup.procs").write_text(str(daemon.pid))
        ferry = stack.enter_context(gpuferry.connect(daemon.socket))

        def rate(memory: data.Words, count: int) -> float:
            parts = np.split(memory, COUNT)[:count]
            data.spoil(memory)
            files = [point / "data" for point in points[:count]]
            seconds = timed(lambda: [it.result() for it in list(map(ferry.read, files, parts))])
            for part, expected in zip(parts, sums, strict=False):
                data.check(part, expected, "what gpuferry read")
            return COUNT * size / seconds

        for kind, memory in (
            ("a shared buffer", data.words(ferry.alloc(COUNT * size))),
            ("ordinary memory", data.huge_memory(COUNT * size)),
        ):
            rate(memory, COUNT)
            rates = contest.race({count: partial(rate, memory, count) for count in (COUNT, 1)})
            alone = Series("eight times one drive", "GB/s", rates[1])
            ours = Series("gpuferry", "GB/s", rates[COUNT])
            yield Row(f"one client, eight drives of 200 MB/s, into {kind}", ours, Against(alone, 0.95))
