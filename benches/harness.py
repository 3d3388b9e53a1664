"""What the side-by-side benchmarks share: their command line, building, worker processes, and fio."""

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parent.parent
HUGE_PAGES = Path("/proc/sys/vm/nr_hugepages")
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "gpuferry")

T = TypeVar("T")


def command_line(description: str | None, rounds: int, parts: Sequence[str] = ()) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="a directory on the drive to measure")
    parser.add_argument("--rounds", type=int, default=rounds)
    if parts:
        parser.add_argument("--only", choices=parts)
    return parser.parse_args()


def scratch(folder: Path) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(dir=folder.resolve())


def describe(values: Sequence[float], unit: float = 1e9) -> str:
    """The median and the range."""
    return f"{statistics.median(values) / unit:.2f} ({min(values) / unit:.2f} to {max(values) / unit:.2f})"


def in_environment(*packages: str) -> None:
    """Starts this script again in the tests' environment, with a release build and these packages."""
    if "GPUFERRY_BENCH_READY" not in os.environ:
        programs = Path(run([ROOT / "tests/python/environment", "release"]).strip(), "bin")
        if packages:
            run([programs / "uv", "pip", "install", "--python", programs / "python", *packages])
        os.environ.update(GPUFERRY_BENCH_READY="1", PATH=f"{programs}:{os.environ['PATH']}")
        os.execv(programs / "python", [str(programs / "python"), *sys.argv])


class Worker:
    """A process that keeps its imports and buffers from one call to the next."""

    def __init__(self, set_up: Callable[..., object] | None = None, *arguments: Any) -> None:
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), set_up, arguments)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        return self.pool.submit(function, *arguments).result()


def run(command: Sequence[str | Path]) -> str:
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout


def build() -> Path:
    """Builds the release programs, and returns their directory."""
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
    if not shutil.which("fio"):
        sys.exit("fio is missing: apt-get install fio")
    best = ["--ioengine=io_uring", "--direct=1", "--iomem=mmaphuge", "--fixedbufs", "--registerfiles"]
    with reserved_huge_pages(mebibytes):
        jobs: list[dict[str, Any]] = json.loads(run(["fio", "--output-format=json", *best, *options]))["jobs"]
    return jobs


def lay_out(file: Path, size: str) -> None:
    """Fills a file with random data, and syncs it."""
    fill = ["--rw=write", "--bs=4M", "--refill_buffers", "--end_fsync=1"]
    fio("--name=fill", f"--filename={file}", f"--size={size}", *fill)
