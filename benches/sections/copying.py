"""`gpuferry cp` against `cp` and `sync`."""

import itertools
import os
import random
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import data
import fio
from contest import GIB, MIB, Contest, timed
from harness import run
from rows import Against, Row, Series


def cold(contest: Contest) -> Iterator[Row]:
    """The whole command, from an evicted file to a new one on the same drive: `gpuferry cp` through a running
    daemon, against `cp` and then `sync` of the copy and its directory. fio reads that source in one job
    while another writes a new file with fsync, and the slower job counts. Its start and the new file's
    allocation are not timed.
    """
    size, target = contest.size(4 * GIB), contest.folder / "copy"
    source, short = contest.folder / "source", contest.folder / "short"
    sums = {source: data.create(source, size), short: data.create(short, contest.size(256 * MIB))}

    def rate(file: Path, *commands: list[str | Path]) -> float:
        data.evict(file)
        seconds = timed(lambda: [run(command) for command in commands])
        data.check_file(target, sums[file], f"the copy by {commands[0][0]}")
        target.unlink()
        os.sync()
        return file.stat().st_size / seconds

    def ours(file: Path, _: str = "") -> float:
        return rate(file, [contest.program, "cp", file, target])

    def theirs(file: Path, flag: str) -> float:
        return rate(file, ["cp", flag, file, target], ["sync", target, contest.folder])

    contest.pick("gpuferry", [""], partial(ours, short))
    flag = contest.pick("cp", ["--reflink=auto", "--reflink=never"], partial(theirs, short))
    queue = contest.pick("fio", fio.QUEUES, partial(fio.read_and_write, short))
    rates = contest.race(
        {
            "ours": partial(ours, source),
            "cp": partial(theirs, source, flag),
            "fio": partial(fio.read_and_write, source, queue),
        },
        ["fio"],
    )
    series = Series("gpuferry", "GB/s", rates["ours"])
    yield Row(
        "`cp` of 4 GiB, cold and durable", series, Against(Series("fio", "GB/s", rates["fio"], queue), 0.9)
    )
    yield Row(
        "the same, against GNU cp", series, Against(Series("cp + sync", "GB/s", rates["cp"], flag), 1.2)
    )


def small_files(contest: Contest) -> Iterator[Row]:
    """A tree of 20,000 files of 128 KiB in 100 directories, to a new tree on the same drive: `gpuferry cp -r`
    through a running daemon, against `cp -r` and then `sync`. The files are evicted first, or all cached.
    """
    count, size = 200 if contest.is_quick else 20_000, 128 << 10
    source, target = contest.folder / "tree", contest.folder / "copy"
    sums, turns = dict[Path, int](), itertools.count()
    for index in range(count):
        name = Path(str(index * 100 // count), str(index))
        (source / name.parent).mkdir(parents=True, exist_ok=True)
        (source / name).write_bytes(content := os.urandom(size))
        sums[name] = zlib.crc32(content)
    os.sync()

    def rate(is_cold: bool, *commands: list[str | Path]) -> float:
        for name in sums:
            data.evict(source / name) if is_cold else (source / name).read_bytes()
        contest.settle()
        seconds = timed(lambda: [run(command) for command in commands])
        assert sum(len(files) for _, _, files in os.walk(target)) == count, "files are missing"
        for name in random.sample(list(sums), count // 10):
            if zlib.crc32((target / name).read_bytes()) != sums[name]:
                raise data.WrongBytes(f"the copy of {name} by {commands[0][0]} differs")
        # ext4 creates files slowly for a while after many were removed, so a copy is only emptied.
        for name in sums:
            os.truncate(target / name, 0)
        target.rename(contest.folder / f"emptied{next(turns)}")
        os.sync()
        return count / seconds

    for state, is_cold in ("cold", True), ("cached", False):
        rates = contest.race(
            {
                "ours": partial(rate, is_cold, [contest.program, "cp", "-r", source, target]),
                "cp": partial(rate, is_cold, ["cp", "-r", source, target], ["sync"]),
            }
        )
        yield Row(
            f"`cp -r` of {count:,} files of 128 KiB, {state}, durable",
            Series("gpuferry", "thousand/s", rates["ours"]),
            Against(Series("cp -r + sync", "thousand/s", rates["cp"]), 2),
        )
