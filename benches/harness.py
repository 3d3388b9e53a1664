"""What the side-by-side benchmarks share: building, huge pages for fio, and running fio."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
HUGE_PAGES = Path("/proc/sys/vm/nr_hugepages")


def run(command: Sequence[str | Path]) -> str:
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout


def build() -> Path:
    """Builds the release programs, and returns their directory."""
    if not shutil.which("fio"):
        sys.exit("fio is missing: apt-get install fio")
    run(["cargo", "build", "--locked", "--release", "--bins", "--examples"])
    metadata = json.loads(run(["cargo", "metadata", "--no-deps", "--format-version=1"]))
    return Path(metadata["target_directory"]) / "release"


@contextmanager
def reserved_huge_pages(mebibytes: int) -> Iterator[None]:
    """fio is at its best only on reserved huge pages. gpuferry does not use them."""
    before = int(HUGE_PAGES.read_text())
    try:
        HUGE_PAGES.write_text(str(before + mebibytes // 2))
    except PermissionError:
        sys.exit("reserving huge pages for fio needs root")
    try:
        yield
    finally:
        HUGE_PAGES.write_text(str(before))


def fio(*options: str, mebibytes: int = 160) -> list[dict[str, Any]]:
    """Runs fio on io_uring with registered huge-page buffers, and returns its jobs' results.

    In a virtual machine some memory is faster than other. gpuferry gets new memory for each run, so
    fio does too: one reservation for all runs would give it one draw, lucky or not.
    """
    best = ["--ioengine=io_uring", "--direct=1", "--iomem=mmaphuge", "--fixedbufs", "--registerfiles"]
    with reserved_huge_pages(mebibytes):
        jobs: list[dict[str, Any]] = json.loads(run(["fio", "--output-format=json", *best, *options]))["jobs"]
    return jobs


def lay_out(file: Path, size: str) -> None:
    """Fills a file with random data, and syncs it."""
    fill = ["--rw=write", "--bs=4M", "--refill_buffers", "--end_fsync=1"]
    fio("--name=fill", f"--filename={file}", f"--size={size}", *fill)
