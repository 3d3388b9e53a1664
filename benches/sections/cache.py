"""Shared reads and the read-through cache, on sources and drives that bindfs slows to a fixed rate."""

import json
import multiprocessing
import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import data
import models
from contest import GIB, Contest, NotMeasured
from harness import run
from processes import Worker, serving
from rows import Against, Row, Series

from sections.loading import IDLE_SECONDS, arrive, create

SOURCE_RATE, DRIVE_RATE = 100_000_000, 200_000_000
RANKS = 8
# How each job loads, and the format that it needs. The switch is on, so the last two are unedited calls.
LOADERS = {
    "gpuferry.safetensors": "model.safetensors",
    "safetensors.torch": "model.safetensors",
    "torch.load": "model.pt",
}


@dataclass
class Mount:
    point: Path
    server: int

    def bytes_read(self) -> int:
        """Of files, and about 100 for each request."""
        return int(re.findall(r"rchar: (\d+)", Path(f"/proc/{self.server}/io").read_text())[0])


@contextmanager
def slowed(backing: Path, point: Path, rate: int) -> Iterator[Mount]:
    if not shutil.which("bindfs"):
        raise NotMeasured("it needs bindfs")
    point.mkdir()
    with subprocess.Popen(["bindfs", "-f", f"--read-rate={rate}", backing, point]) as server:
        try:
            while not point.is_mount():
                if server.poll() is not None:
                    raise NotMeasured("bindfs cannot mount")
                time.sleep(0.01)
            yield Mount(point, server.pid)
        finally:
            subprocess.run(["umount", "--lazy", point])
            server.terminate()


def settings(source: Mount, directories: list[Path]) -> list[str]:
    folder = (
        f"folders.far = {{ path = {json.dumps(str(source.point))}, cache = {json.dumps(bool(directories))} }}"
    )
    return [
        folder,
        f"cache.directories = {json.dumps(list(map(str, directories)))}",
        "cache.min_free_bytes = 1",
    ]


def slow_model(contest: Contest, stack: ExitStack, name: str, size: int) -> tuple[Mount, dict[str, int]]:
    """The folder `near` holds the model, and the mount shows it slowly."""
    (near := contest.folder / "near").mkdir()
    digest = create(contest, f"near/{name}", size).digest
    return stack.enter_context(slowed(near, contest.folder / "far", SOURCE_RATE)), digest


def function_of(loader: str) -> Callable[[str], models.Tensors]:
    import gpuferry.safetensors
    import safetensors.torch
    import torch

    functions: list[Callable[[str], models.Tensors]]
    functions = [gpuferry.safetensors.load_file, safetensors.torch.load_file, torch.load]
    return dict(zip(LOADERS, functions, strict=True))[loader]


def load(loader: str, file: Path, digest: dict[str, int], wait: Callable[[], object] = lambda: None) -> float:
    """Calls `wait` before and after the timing, so that ranks begin together and check together."""
    function = function_of(loader)
    wait()
    started = time.perf_counter()
    tensors = function(str(file))
    arrive(tensors, "cpu")
    seconds = time.perf_counter() - started
    wait()
    models.check(tensors, digest, f"what {loader} loaded")
    return seconds


def fault_in(size: int, wait: Callable[[], object]) -> float:
    wait()
    started, memory = time.perf_counter(), data.huge_memory(size)
    seconds = time.perf_counter() - started
    wait()
    del memory
    return seconds


def in_ranks(count: int, work: Callable[..., float]) -> float:
    """The time of the slowest. The ranks are forked, since eight imports of PyTorch take long."""
    function_of("torch.load")
    context = multiprocessing.get_context("fork")
    barrier, times = context.Barrier(count, timeout=120), context.SimpleQueue()

    def rank() -> None:
        prepare()
        times.put(work(wait=barrier.wait))

    ranks = [context.Process(target=rank) for _ in range(count)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    if any(process.exitcode for process in ranks):
        raise RuntimeError("a rank failed; see its output")
    return max(float(times.get()) for _ in ranks)


def prepare() -> None:
    """Imports and connects, as a job has done by the time that it loads."""
    import gpuferry

    function_of("torch.load")
    gpuferry.default_client().stats()


def together(contest: Contest) -> Iterator[Row]:
    """Eight new processes load one model of 256 MiB into host tensors from a source of 100 MB/s, against one
    process. Nothing tells them of each other. The time is until the last has touched every page. The cache is
    emptied before each turn, and the source's bytes are those that bindfs has read. The turns run one after
    the other, and then each after 3 idle seconds.
    """
    with ExitStack() as stack:
        source, digest = slow_model(contest, stack, "model.safetensors", GIB // 4)
        create(contest, "near/model.pt", GIB // 4)
        for directories in [], [contest.folder / "cache"]:
            with serving(contest, *settings(source, directories)) as daemon:
                cases = list(product(LOADERS, (0, IDLE_SECONDS)))
                for loader, idle in cases[: 1 if contest.is_quick else None]:
                    yield from one_and_eight(
                        contest, daemon.socket, source, loader, digest, bool(directories), idle
                    )


def one_and_eight(
    contest: Contest,
    socket: str,
    source: Mount,
    loader: str,
    digest: dict[str, int],
    has_cache: bool,
    idle: int,
) -> Iterator[Row]:
    file = source.point / LOADERS[loader]
    size = file.stat().st_size

    def turn(worker: Worker, count: int, work: Callable[..., float]) -> tuple[float, float]:
        if has_cache:
            run([contest.program, "cache", "drop", "--all", f"--socket={socket}"])
        time.sleep(idle)
        before = source.bytes_read()
        seconds = worker.call(in_ranks, count, work)
        return seconds, (source.bytes_read() - before) / size

    loading, floor = partial(load, loader, file, digest), partial(fault_in, size - size % data.PAGE)
    contenders = {
        "eight": (RANKS, loading),
        "one": (1, loading),
        "eight that only fault the memory in": (RANKS, floor),
    }
    with Worker(GPUFERRY="1", GPUFERRY_SOCKET=socket) as worker:
        turns = contest.race(
            {name: partial(turn, worker, *it) for name, it in contenders.items()}, ["one"], lambda it: it[0]
        )
    eight, one, faults = (Series(name, "ms", [it[0] for it in turns[name]]) for name in contenders)
    title = f"{loader}, {'with' if has_cache else 'no'} cache{', after idling' if idle else ''}"
    yield Row(f"{title}: time", eight, Against(one, 1.2, "within"), beside=[faults])
    yield Row(
        f"{title}: bytes from the source", Series("eight", "%", [it[1] for it in turns["eight"]]), limit=105
    )


def hits(contest: Contest) -> Iterator[Row]:
    """`gpuferry.safetensors.load_file` of a model of 1 GiB that is in the cache, against the same file on the
    cache's own drive. Then one read of it into memory that is ready, which shows the cost of the checksums.
    Each turn has a new daemon, and nothing in the page cache.
    """
    with ExitStack() as stack:
        source, digest = slow_model(contest, stack, "model.safetensors", GIB)
        cache = contest.folder / "cache"
        files = {
            "from the cache": source.point / "model.safetensors",
            "local": contest.folder / "near/model.safetensors",
        }
        turn = restarting(contest, settings(source, [cache]), files["from the cache"])
        before, size = source.bytes_read(), files["local"].stat().st_size

        def rate(work: Callable[..., float], file: Path) -> float:
            for cold in files["local"], *cache.glob("*/*/*"):
                data.evict(cold)
            return size / turn(work, file)

        for title, work, target in (
            ("a load after a restart", partial(load, "gpuferry.safetensors", digest=digest), 0.9),
            ("a read after a restart", read, None),
        ):
            rates = contest.race({name: partial(rate, work, file) for name, file in files.items()})
            ours, local = (Series(name, "GB/s", rates[name]) for name in files)
            yield Row(title, ours, Against(local, target))
        yield Row(
            "read from the source, with its requests",
            Series("gpuferry", "MiB", [source.bytes_read() - before]),
        )


def read(file: Path) -> float:
    import gpuferry

    ferry = gpuferry.default_client()
    buffer = ferry.alloc(os.path.getsize(file))
    ferry.read(__file__, buffer[:1]).result()
    return ferry.read(file, buffer).result().timing.total


def restarting(contest: Contest, lines: list[str], file: Path) -> Callable[..., float]:
    """Warms a file, and gives a function that does some work in a new process with a new daemon."""

    def turn(work: Callable[..., float], *arguments: object) -> float:
        with serving(contest, *lines) as daemon, Worker(GPUFERRY_SOCKET=daemon.socket) as worker:
            worker.call(prepare)
            return worker.call(work, *arguments)

    with serving(contest, *lines) as daemon:
        run([contest.program, "cache", "warm", file, f"--socket={daemon.socket}"])
    return turn


def drives(contest: Contest) -> Iterator[Row]:
    """A load of a model of 512 MiB from a cache on two drives, against a cache on one. Each drive is a
    bindfs mount that reads 200 MB/s.
    """
    with ExitStack() as stack:
        source, digest = slow_model(contest, stack, "model.safetensors", GIB // 2)
        file, points = source.point / "model.safetensors", []
        for name in "abc":
            (contest.folder / name).mkdir()
            points.append(
                stack.enter_context(
                    slowed(contest.folder / name, contest.folder / f"slow-{name}", DRIVE_RATE)
                ).point
            )
        work = partial(load, "gpuferry.safetensors", file, digest)
        turns = {
            name: partial(restarting(contest, settings(source, directories), file), work)
            for name, directories in (("two drives", points[:2]), ("one drive", points[2:]))
        }
        size = file.stat().st_size
        two, one = (
            Series(name, "GB/s", [size / it for it in times]) for name, times in contest.race(turns).items()
        )
        yield Row("a load from two cache drives", two, Against(one, 1.8))
