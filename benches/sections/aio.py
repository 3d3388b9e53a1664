"""DeepSpeed's aio handle, stock against the drop-in. One function drives both, each in its own process.

The stock op needs libaio-dev, and compiles for several minutes the first time.
"""

import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import data
from contest import GIB, MIB, Contest, timed
from processes import Daemon, Worker
from rows import Against, Row, Series

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "gpuferry")
EXTENSIONS = str(CACHE / "torch-extensions")


class Setting(NamedTuple):
    block: int
    depth: int
    threads: int

    def __str__(self) -> str:
        return f"{self.block // MIB}M x {self.depth} x {self.threads}"

    def arguments(self) -> tuple[int, int, bool, bool, int]:
        """For a handle that submits in batches and overlaps them."""
        return self.block, self.depth, False, True, self.threads


SETTINGS = [Setting(MIB, 32, 1), Setting(MIB, 32, 2), Setting(8 * MIB, 8, 1), Setting(8 * MIB, 32, 2)]


class Sample(NamedTuple):
    rate: float
    cpu_seconds_per_gib: float


class Files(NamedTuple):
    source: Path
    sums: data.Words
    target: Path


Work = Callable[[Files, Setting, bool], Sample]


@cache
def handle_for(setting: Setting) -> Any:
    from deepspeed.ops.op_builder import AsyncIOBuilder

    return AsyncIOBuilder().load().aio_handle(*setting.arguments())


def cpu_seconds() -> float:
    if "GPUFERRY_DEEPSPEED" not in os.environ:
        return time.process_time()
    import gpuferry

    ferry = gpuferry.default_client()
    return time.process_time() + Daemon(ferry.daemon_pid, ferry.socket).cpu_seconds()


def sample(work: Callable[[], object], amount: int) -> Sample:
    cpu = cpu_seconds()
    seconds = timed(work)
    return Sample(amount / seconds, (cpu_seconds() - cpu) / amount * GIB)


KEPT: list[tuple[Any, Any, bool]] = []


def tensor_for(handle: Any, files: Files, is_pinned: bool, is_trial: bool) -> Any:
    """Some memory is faster than other, so each turn takes a new tensor, and warms it with a read."""
    import torch

    if KEPT and is_trial and KEPT[0][2] == is_pinned:
        return KEPT[0][1]
    drop_tensor()
    size, example = len(files.sums) * data.PAGE, torch.empty(0, dtype=torch.uint8)
    tensor = handle.new_cpu_locked_tensor(size, example) if is_pinned else example.new_empty(size)
    KEPT.append((handle, tensor, is_pinned))
    handle.sync_pread(tensor, str(files.source), 0)
    return tensor


def drop_tensor() -> None:
    while KEPT:
        handle, tensor, _ = KEPT.pop()
        handle.free_cpu_locked_tensor(tensor)


def whole(operation: str, is_pinned: bool, files: Files, setting: Setting, is_trial: bool) -> Sample:
    handle = handle_for(setting)
    tensor = tensor_for(handle, files, is_pinned, is_trial)
    memory = data.words(tensor.numpy())
    data.spoil(memory)
    if operation == "read":
        result = sample(partial(handle.sync_pread, tensor, str(files.source), 0), memory.nbytes)
        data.check(memory, files.sums, "what the aio handle read")
    else:
        result = sample(partial(handle.sync_pwrite, tensor, str(files.target), 0), memory.nbytes)
        if not is_trial:
            data.check_file(files.target, data.page_sums(memory), "what the aio handle wrote")
    if not is_trial:
        drop_tensor()
    return result


def small(files: Files, setting: Setting, is_trial: bool) -> Sample:
    import torch

    handle, path = handle_for(setting), str(files.source)
    tensor = handle.new_cpu_locked_tensor(64 * data.PAGE, torch.empty(0, dtype=torch.uint8))
    rows = tensor.view(64, data.PAGE).unbind()
    batches = [random.sample(range(len(files.sums)), 64) for _ in range(50 if is_trial else 300)]

    def read(batches: list[list[int]]) -> None:
        for pages in batches:
            for row, page in zip(rows, pages, strict=True):
                handle.async_pread(row, path, page * data.PAGE)
            handle.wait()

    read(batches[:10])
    result = sample(partial(read, batches), 64 * len(batches))
    data.check(data.words(tensor.numpy()), files.sums[batches[-1]], "what the aio handle read")
    handle.free_cpu_locked_tensor(tensor)
    return result


@contextmanager
def rivals(
    contest: Contest, size: int = GIB
) -> Iterator[Callable[..., list[tuple[str, Setting, list[Sample]]]]]:
    """Gives a function that races the drop-in and the stock op at some work, each at its best setting.

    With `pinned`, the drop-in's peer is instead itself at that other work, and the stock op runs beside them.
    """
    source, target, size = contest.folder / "source", contest.folder / "target", contest.size(size)
    files = Files(source, data.create(source, size), target)
    data.create(target, size)
    start = files._replace(sums=files.sums[: contest.size(GIB) // data.PAGE])
    variables = {"DS_ACCELERATOR": "cpu", "TORCH_EXTENSIONS_DIR": EXTENSIONS}
    with Worker(**variables, GPUFERRY_DEEPSPEED="1") as drop_in, Worker(**variables) as stock:

        def race(
            title: str, work: Work, by_cpu: bool = False, pinned: Work | None = None
        ) -> list[tuple[str, Setting, list[Sample]]]:
            sides = {"gpuferry": partial(drop_in.call, work)}
            sides |= {"our pinned one": partial(drop_in.call, pinned)} if pinned else {}
            sides |= {"DeepSpeed aio": partial(stock.call, work)}

            def merit(name: str, setting: Setting) -> float:
                trial = sides[name](start, setting, True)
                return 1 / trial.cpu_seconds_per_gib if by_cpu else trial.rate

            picks = {name: contest.pick(f"{name} {title}", SETTINGS, partial(merit, name)) for name in sides}
            samples = contest.race(
                {name: partial(sides[name], files, picks[name], False) for name in sides},
                list(sides)[1:2],
                lambda it: it.cpu_seconds_per_gib if by_cpu else it.rate,
            )
            return [(name, picks[name], samples[name]) for name in sides]

        yield race


def speed_row(
    title: str, unit: str, sides: list[tuple[str, Setting, list[Sample]]], target: float | None
) -> Row:
    ours, theirs, *rest = (Series(name, unit, [it.rate for it in runs], pick) for name, pick, runs in sides)
    return Row(title, ours, Against(theirs, target), beside=rest)


def cpu_row(title: str, sides: list[tuple[str, Setting, list[Sample]]]) -> Row:
    ours, theirs = (
        Series(name, "ms/GiB", [it.cpu_seconds_per_gib for it in runs], pick) for name, pick, runs in sides
    )
    return Row(title, ours, Against(theirs, 10, "lower"))


def pinned(contest: Contest) -> Iterator[Row]:
    """`sync_pread` and `sync_pwrite` of a new, warmed, pinned tensor of 1 GiB: the drop-in against the stock
    op, by the same code. Settings are block x depth x threads. gpuferry's CPU includes all of the daemon's.
    It is given for those same reads, and for reads with each side at the setting that costs it least.
    """
    read, write = partial(whole, "read", True), partial(whole, "write", True)
    with rivals(contest) as race:
        reads = race("read", read)
        yield speed_row("read from Python, 1 GiB", "GB/s", reads, 1.1)
        yield speed_row("overwrite from Python, 1 GiB", "GB/s", race("write", write), 1)
        yield cpu_row("CPU per GiB read, at the fastest settings", reads)
        yield cpu_row("CPU per GiB read, at the cheapest settings", race("CPU", read, by_cpu=True))


def large(contest: Contest) -> Iterator[Row]:
    """As `aio`, with 10 GiB. Settings are tried on the first GiB."""
    with rivals(contest, 10 * GIB) as race:
        for operation, title, target in ("read", "read", 1.1), ("write", "overwrite", 1):
            sides = race(title, partial(whole, operation, True))
            yield speed_row(f"{title} from Python, 10 GiB", "GB/s", sides, target)


def ordinary(contest: Contest) -> Iterator[Row]:
    """As `aio`, with a tensor from `torch.empty`, against the drop-in with a pinned one."""
    with rivals(contest) as race:
        for operation, title, target in ("read", "read", 0.8), ("write", "overwrite", 0.9):
            sides = race(title, partial(whole, operation, False), pinned=partial(whole, operation, True))
            yield speed_row(f"{title} of an ordinary tensor, 1 GiB", "GB/s", sides, target)


def batches(contest: Contest) -> Iterator[Row]:
    """As `aio`, with 300 batches of 64 random `async_pread` calls of 4 KiB and one `wait`."""
    with rivals(contest) as race:
        yield speed_row("batches of 64 reads of 4 KiB from Python", "thousand/s", race("small", small), 3)


def others(contest: Contest) -> Iterator[Row]:
    """The sections `ordinary` and `batches`."""
    yield from ordinary(contest)
    for name in "source", "target":
        (contest.folder / name).unlink()
    yield from batches(contest)
