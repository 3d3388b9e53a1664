"""Small random reads, against fio."""

from collections.abc import Iterator

import data
import fio
from contest import KIB, MIB, Contest
from processes import bench
from rows import Against, Row, Series

FIO_SETTINGS = {
    "plain": [],
    "batched": ["--iodepth_batch_submit=16", "--iodepth_batch_complete_max=64"],
    "polling thread": ["--sqthread_poll=1"],
}


def race(
    contest: Contest, block: int, depth: int, size: int, passes: int
) -> tuple[list[float], list[float], str]:
    """Reads per second of gpuferry and of fio, and fio's setting."""
    size, file = contest.size(size), contest.folder / "fio"

    def ours() -> float:
        flags = f"--io_size={size}", f"--block_size={block}", f"--queue_depth={depth}", f"--loops={passes}"
        result = bench(contest, "--random", *flags)
        return float(result["transfers"] / result["e2e_seconds"])

    def rate(setting: str, passes: int = 1) -> float:
        options = f"--bs={block}", f"--iodepth={depth}", f"--loops={passes}", "--gtod_reduce=1"
        return float(
            fio.jobs(*fio.job(file, "randread"), *options, *FIO_SETTINGS[setting])[0]["read"]["iops"]
        )

    def theirs(setting: str) -> float:
        """gpuferry gets a new file each time, so fio does too."""
        file.unlink()
        data.create(file, size)
        rate(setting)
        return rate(setting, passes)

    data.create(file, size)
    settings = [it for it in FIO_SETTINGS if depth > 1 or it != "batched"]
    setting = contest.pick(f"fio {block // KIB}K x {depth}", settings, rate)
    rates = contest.race({"ours": ours, "fio": lambda: theirs(setting)})
    file.unlink()
    return rates["ours"], rates["fio"], setting


def random_reads(contest: Contest) -> Iterator[Row]:
    """`gpuferry bench --random --validate`, where each read is a transfer, against fio's randread. Each turn
    reads every block of a new file once to warm up, and then for the timing: 128 MiB twice at 4 KiB, 128 MiB
    eight times at 64 KiB, and 16 MiB twice one at a time, for which the figure is the mean time of a read.
    """
    for kibibytes, passes in (4, 2), (64, 8):
        ours, theirs, setting = race(contest, kibibytes * KIB, 64, 128 * MIB, passes)
        yield Row(
            f"{kibibytes} KiB random reads, 64 in flight",
            Series("gpuferry", "thousand/s", ours),
            Against(Series("fio", "thousand/s", theirs, setting), 0.85),
        )
    ours, theirs, setting = race(contest, 4 * KIB, 1, 16 * MIB, 2)
    yield Row(
        "one 4 KiB read at a time",
        Series("gpuferry", "µs", [1 / rate for rate in ours]),
        Against(Series("fio", "µs", [1 / rate for rate in theirs], setting), 80, "more"),
    )
