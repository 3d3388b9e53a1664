"""`gpuferry cp` against `cp` and `sync`."""

import os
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
    daemon, against `cp` and then `sync` of the copy and its directory. fio only writes.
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
    queue = fio.pick_for_new_file(contest)
    rates = contest.race(
        {
            "ours": partial(ours, source),
            "cp": partial(theirs, source, flag),
            "fio": partial(fio.new_file, contest.folder, size, queue),
        }
    )
    yield Row(
        "gpuferry cp, 4 GiB, cold, durable",
        Series("gpuferry", "GB/s", rates["ours"]),
        Against(Series("cp + sync", "GB/s", rates["cp"], flag), 1.2),
        disk=Against(Series("fio", "GB/s", rates["fio"], queue), 0.9),
    )
