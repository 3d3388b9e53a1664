"""Many small files in one batch, against a pool of threads."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import data
import fio
import gpuferry
import numpy as np
from contest import KIB, Contest, timed
from processes import FOLDER
from rows import Against, Row, Series

SIZE = 128 * KIB


class Pool(NamedTuple):
    threads: int
    is_direct: bool

    def __str__(self) -> str:
        return f"{self.threads} threads, {'O_DIRECT' if self.is_direct else 'buffered'}"


POOLS = [Pool(threads, is_direct) for threads in (4, 16, 64) for is_direct in (True, False)]


def read_each(pairs: list[tuple[str, memoryview]], flags: int) -> None:
    for path, view in pairs:
        descriptor = os.open(path, flags)
        os.preadv(descriptor, [view], 0)
        os.close(descriptor)


def batch(contest: Contest) -> Iterator[Row]:
    """Both sides open and read every file from Python, into warm huge pages: gpuferry submits all the reads
    and then waits, and each running thread of the pool takes an equal share. The files' pages are evicted
    before each turn, and their inodes stay cached. fio makes as many reads of that size from one open file,
    and shows the drive's ceiling.
    """
    count = 64 if contest.is_quick else 2000
    files = [contest.folder / f"{number}.bin" for number in range(count)]
    content = np.random.SFC64().random_raw(count * SIZE // 8)
    for file, piece in zip(files, content.reshape(count, -1), strict=True):
        file.write_bytes(piece.data)
    (contest.folder / "whole").write_bytes(content.data)
    os.sync()
    sums = data.page_sums(content)
    names = {"by path": list(map(str, files)), "by folder": [f"{FOLDER}:{file.name}" for file in files]}

    def cold(memory: data.Words, work: Callable[[], object]) -> float:
        for file in files:
            data.evict(file)
        data.spoil(memory)
        seconds = timed(work)
        data.check(memory, sums, "the small files")
        return count / seconds

    def ceiling(depth: int) -> float:
        options = *fio.job(contest.folder / "whole", "randread"), f"--bs={SIZE}", f"--iodepth={depth}"
        return float(fio.jobs(*options, mebibytes=16)[0]["read"]["iops"])

    with gpuferry.connect() as ferry, ThreadPoolExecutor(max(pool.threads for pool in POOLS)) as threads:
        buffer, private = ferry.alloc(count * SIZE), data.huge_memory(count * SIZE)
        slices = [buffer[start : start + SIZE] for start in range(0, len(buffer), SIZE)]
        pairs = list(zip(names["by path"], (row.data for row in private.reshape(count, -1)), strict=True))

        def ours(naming: str) -> float:
            return cold(
                data.words(buffer),
                lambda: [it.result() for it in list(map(ferry.read, names[naming], slices))],
            )

        def theirs(pool: Pool) -> float:
            shares = [pairs[first :: pool.threads] for first in range(pool.threads)]
            read = partial(read_each, flags=os.O_RDONLY | os.O_DIRECT * pool.is_direct)
            return cold(private, lambda: list(threads.map(read, shares)))

        for naming in names:
            ours(naming)
        pool, depth = contest.pick("pool", POOLS, theirs), contest.pick("fio", [16, 64, 128], ceiling)
        contenders: dict[str, Callable[[], float]] = {"pool": partial(theirs, pool)}
        contenders |= {naming: partial(ours, naming) for naming in names}
        rates = contest.race(contenders | {"fio": partial(ceiling, depth)}, names)
    peer = Series("threads calling pread", "thousand/s", rates["pool"], pool)
    yield Row(
        "2,000 cold files of 128 KiB, by ordinary paths",
        Series("gpuferry", "thousand/s", rates["by path"]),
        Against(peer, 1.3),
        beside=[Series("fio", "thousand/s", rates["fio"], f"{depth} in flight")],
    )
    yield Row(
        "the same as FOLDER:path", Series("gpuferry", "thousand/s", rates["by folder"]), Against(peer, 1.2)
    )
