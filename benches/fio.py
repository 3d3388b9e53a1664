"""fio at its best: io_uring, O_DIRECT, registered files, and registered buffers on reserved huge pages."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from contest import MIB, Contest
from harness import run

HUGE_PAGES = Path("/proc/sys/vm/nr_hugepages")
BEST = "--ioengine=io_uring --direct=1 --iomem=mmaphuge --fixedbufs --registerfiles --scramble_buffers=0"


class Queue(NamedTuple):
    """fio reuses as much memory as it has in flight."""

    mebibytes: int
    depth: int

    def __str__(self) -> str:
        return f"{self.mebibytes}M x {self.depth}"


QUEUES = [Queue(1, 8), Queue(1, 32), Queue(2, 4), Queue(4, 8), Queue(8, 16)]


def is_usable() -> bool:
    return bool(shutil.which("fio")) and os.access(HUGE_PAGES, os.W_OK)


@contextmanager
def reserved_huge_pages(mebibytes: int) -> Iterator[None]:
    """gpuferry does not use them."""
    before = int(HUGE_PAGES.read_text())
    try:
        HUGE_PAGES.write_text(str(before + mebibytes // 2))
    except PermissionError:
        raise PermissionError("reserving huge pages for fio needs root") from None
    try:
        yield
    finally:
        HUGE_PAGES.write_text(str(before))


def job(file: Path, operation: str) -> list[str]:
    name = str(file).replace(":", r"\:")
    return [f"--name={operation}", f"--filename={name}", f"--rw={operation}"]


def jobs(*options: str, mebibytes: int = 8) -> list[dict[str, Any]]:
    """Each job's results. `mebibytes` is the memory that they have in flight.

    In a virtual machine some memory is faster than other. gpuferry gets new memory for each run, so
    fio does too: one reservation for all runs would give it one draw, lucky or not.
    """
    with reserved_huge_pages(mebibytes + 32):
        output = run(["fio", "--output-format=json", *BEST.split(), *options])
    # Notes may come first.
    results: list[dict[str, Any]] = json.loads(output[output.index("{") :])["jobs"]
    return results


def sequential(file: Path, operation: str, size: int, queue: Queue, *more: str, passes: int = 1) -> float:
    """Bytes per second over the file's first `size` bytes, in whole blocks."""
    block = min(queue.mebibytes * MIB, size // MIB * MIB)
    size -= size % block
    options = f"--size={size}", f"--bs={block}", f"--iodepth={queue.depth}", f"--loops={passes}", *more
    done = jobs(*job(file, operation), *options, mebibytes=queue.mebibytes * queue.depth)[0][operation]
    if done["io_bytes"] != size * passes:
        raise RuntimeError(f"fio moved {done['io_bytes']} bytes of {size * passes}")
    return float(done["bw_bytes"])


def new_file(folder: Path, size: int, queue: Queue) -> float:
    """Bytes per second into a new file, with its fsync. Allocating the file is not timed."""
    file = folder / "fio-new"
    rate = sequential(file, "write", size, queue, "--end_fsync=1")
    file.unlink()
    return rate


def read_and_write(source: Path, queue: Queue) -> float:
    """Bytes per second of a copy that needs no order between its reads and its writes."""
    size, target = source.stat().st_size, source.with_name("fio-new")
    block = min(queue.mebibytes * MIB, size)
    shared = f"--size={size}", f"--bs={block}", f"--iodepth={queue.depth}"
    both = *job(source, "read"), *job(target, "write"), "--end_fsync=1"
    reader, writer = jobs(*shared, *both, mebibytes=2 * queue.mebibytes * queue.depth)
    target.unlink()
    if (reader["read"]["io_bytes"], writer["write"]["io_bytes"]) != (size, size):
        raise RuntimeError(f"fio did not move all {size} bytes")
    return float(min(reader["read"]["bw_bytes"], writer["write"]["bw_bytes"]))


def pick_for_new_file(contest: Contest) -> Queue:
    return contest.pick("fio", QUEUES[1::2], partial(new_file, contest.folder, contest.size(256 * MIB)))
