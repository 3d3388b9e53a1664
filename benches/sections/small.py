"""Small random reads, against fio."""

from collections.abc import Callable, Iterator
from functools import partial

import data
import fio
from contest import KIB, MIB, Contest
from harness import run
from processes import bench
from rows import Against, Row, Series

FIO_SETTINGS = {
    "plain": [],
    "batched": ["--iodepth_batch_submit=16", "--iodepth_batch_complete_max=64"],
    "polling thread": ["--sqthread_poll=1"],
}


def race(
    contest: Contest, block: int, depth: int, size: int, passes: int
) -> tuple[dict[str, list[float]], str]:
    """Each contender's reads per second, and fio's setting."""
    size, file = contest.size(size), contest.folder / "fio"

    def ours(validates: bool = False) -> float:
        flags = f"--io_size={size}", f"--block_size={block}", f"--queue_depth={depth}", f"--loops={passes}"
        result = bench(contest, "--random", *flags, validates=validates)
        return float(result["transfers"] / result["e2e_seconds"])

    def rate(setting: str, passes: int = 1) -> float:
        options = f"--bs={block}", f"--iodepth={depth}", f"--loops={passes}", "--gtod_reduce=1"
        return float(
            fio.jobs(*fio.job(file, "randread"), *options, *FIO_SETTINGS[setting])[0]["read"]["iops"]
        )

    def on_new_file(work: Callable[[], float]) -> float:
        """gpuferry gets a new file each time, so its peers do too."""
        file.unlink()
        data.create(file, size)
        contest.settle()
        return work()

    def theirs() -> float:
        rate(setting)
        return rate(setting, passes)

    def bare() -> float:
        return float(
            run([contest.program.parent / "examples/bare_ring", file, *map(str, (block, depth, passes))])
        )

    ours(validates=True)
    data.create(file, size)
    settings = [it for it in FIO_SETTINGS if depth > 1 or it != "batched"]
    setting = contest.pick(f"fio {block // KIB}K x {depth}", settings, rate)
    contenders: dict[str, Callable[[], float]] = {"ours": ours, "fio": partial(on_new_file, theirs)}
    rates = contest.race(contenders | ({"bare": partial(on_new_file, bare)} if depth > 1 else {}))
    file.unlink()
    return rates, setting


def random_reads(contest: Contest) -> Iterator[Row]:
    """`gpuferry bench --random`, where each read is a transfer, against fio's randread. Each turn
    reads every block of a new file once to warm up, and then for the timing: 128 MiB twice at 4 KiB, 128 MiB
    eight times at 64 KiB, and 16 MiB twice one at a time, for which the figure is the mean time of a read.
    gpuferry fills a buffer of the file's size, where fio reuses the blocks that it has in flight. The bare
    ring is one thread that fills such a buffer and does nothing else. gpuferry's bytes are checked in one
    run beforehand. Checking rewrites the buffer before each pass, which slows this drive's reads by 8%, and
    the peers' memory is never rewritten.
    """
    for kibibytes, passes in (4, 2), (64, 8):
        rates, setting = race(contest, kibibytes * KIB, 64, 128 * MIB, passes)
        ours, theirs = (
            Series("gpuferry", "thousand/s", rates["ours"]),
            Series("fio", "thousand/s", rates["fio"], setting),
        )
        yield Row(f"{kibibytes} KiB random reads, 64 in flight", ours, Against(theirs, 0.95))
        bare = Series("bare ring", "thousand/s", rates["bare"])
        yield Row("the same, against a bare ring with the same buffer", ours, Against(bare))
    rates, setting = race(contest, 4 * KIB, 1, 16 * MIB, 2)
    yield Row(
        "one 4 KiB read at a time",
        Series("gpuferry", "µs", [1 / rate for rate in rates["ours"]]),
        Against(Series("fio", "µs", [1 / rate for rate in rates["fio"]], setting), 5, "more"),
    )
