"""Sequential reads and overwrites, against fio on the same file."""

from collections.abc import Iterator
from functools import partial

import data
import fio
import gpuferry
from contest import GIB, MIB, Contest, timed
from rows import Against, Row, Series
from tuned import Setting, transfer

SETTINGS = [Setting(), Setting(MIB, 8), Setting(MIB, 32), Setting(4 * MIB, 8)]


class Subject:
    """The file. With `warms`, a turn takes new memory, and makes one pass to warm up and two timed."""

    def __init__(self, contest: Contest, ferry: gpuferry.Client, size: int, warms: bool) -> None:
        self.ferry, self.file, self.size, self.warms = ferry, contest.folder / "data", size, warms
        self.sums = data.create(self.file, size)
        self.buffer = self.filled_buffer()

    def filled_buffer(self) -> gpuferry.Buffer:
        """The read also pins it, as fio does with its own before it starts the clock."""
        buffer = self.ferry.alloc(self.size)
        self.ferry.read(self.file, buffer).result()
        return buffer

    def one_pass(self, operation: str, size: int, setting: Setting, checks: bool = False) -> float:
        buffer = self.buffer[:size]
        memory = data.words(buffer)
        if checks:
            data.spoil(memory)
        with self.ferry.open(self.file, "read" if operation == "read" else "in_place") as file:
            seconds = timed(partial(transfer, self.ferry, file, operation, buffer, setting))
        if checks and operation == "read":
            data.check(memory, self.sums, "what gpuferry read")
        elif checks:
            data.check_file(self.file, data.page_sums(memory), "what gpuferry wrote")
        return size / seconds

    def ours(self, operation: str, setting: Setting) -> float:
        if not self.warms:
            return self.one_pass(operation, self.size, setting, checks=True)
        self.buffer = self.filled_buffer()
        if operation == "write":
            self.one_pass(operation, self.size, setting)
        return 2 / sum(1 / self.one_pass(operation, self.size, setting, checks) for checks in (False, True))

    def theirs(self, operation: str, queue: fio.Queue) -> float:
        if self.warms:
            fio.sequential(self.file, operation, self.size, queue)
        return fio.sequential(self.file, operation, self.size, queue, passes=1 + self.warms)


def compare(contest: Contest, gibibytes: int) -> Iterator[Row]:
    with gpuferry.connect() as ferry:
        subject, part = (
            Subject(contest, ferry, contest.size(gibibytes * GIB), gibibytes == 1),
            contest.size(GIB),
        )
        # Reads come first, while the file's sums are known.
        for operation, title in ("read", "read"), ("write", "overwrite"):
            setting = contest.pick(f"gpuferry {title}", SETTINGS, partial(subject.one_pass, operation, part))
            queue = contest.pick(
                f"fio {title}", fio.QUEUES, partial(fio.sequential, subject.file, operation, part)
            )
            wide = fio.Queue(2, part // (2 * MIB))
            rates = contest.race(
                {
                    "ours": partial(subject.ours, operation, setting),
                    "fio": partial(subject.theirs, operation, queue),
                    "wide": partial(subject.theirs, operation, wide),
                },
                ["fio"],
            )
            yield Row(
                f"sequential {title}, {gibibytes} GiB",
                Series("gpuferry", "GB/s", rates["ours"], setting),
                Against(Series("fio", "GB/s", rates["fio"], queue), 0.97),
                beside=[Series("fio with 1 GiB of memory", "GB/s", rates["wide"], wide)],
            )


def one_gibibyte(contest: Contest) -> Iterator[Row]:
    """One transfer of a whole shared buffer, against fio on the same file. Each turn takes new memory, and
    makes a pass to warm up and two timed ones, of which the last is checked. Neither syncs. fio reuses the
    memory that it has in flight, which at its best setting fits the CPU's cache. So beside it is fio with
    1 GiB in flight, which like gpuferry touches memory once in a GiB, though with a far deeper queue.
    """
    return compare(contest, 1)


def ten_gibibytes(contest: Contest) -> Iterator[Row]:
    """As for 1 GiB, with one buffer and one timed pass in each turn. Settings are tried on the first GiB."""
    return compare(contest, 10)
