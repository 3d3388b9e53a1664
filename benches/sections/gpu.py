"""Transfers and loads on a real GPU. With --quick it also runs on the CUDA double, and keeps no figure."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import data
import fio
from contest import GIB, Contest, NotMeasured
from processes import Worker
from rows import Against, Row, Series

from . import gpu_movers, loading
from .aio import EXTENSIONS
from .gpu_movers import ROUTES, SETTINGS

SIZE = 4 * GIB


def usable(stack: ExitStack, file: Path, sums: data.Words, missing: list[str]) -> dict[str, Worker]:
    """A process for each mover that can read here. Wrong bytes are no excuse, and end the section."""
    workers = {}
    for name, settings in SETTINGS.items():
        worker = stack.enter_context(Worker(TORCH_EXTENSIONS_DIR=EXTENSIONS))
        try:
            worker.call(gpu_movers.rate, name, "read", file, sums, settings[0])
            workers[name] = worker
        except (ImportError, OSError, RuntimeError) as error:
            if name in ("staged", "pinned copy"):
                raise
            print(f"  {name} cannot run here: {error}", file=sys.stderr)
            missing.append(name)
    return workers


def moves(
    contest: Contest, workers: dict[str, Worker], operation: str, file: Path, sums: data.Words
) -> Iterator[Row]:
    contenders, picks = {}, dict[str, object]()
    for name, worker in workers.items():
        rate = partial(worker.call, gpu_movers.rate, name, operation, file, sums)
        picks[name] = contest.pick(f"{name} {operation}", SETTINGS[name], rate)
        contenders[name] = partial(rate, picks[name])
    drive = partial(fio.sequential, file, operation, len(sums) * data.PAGE)
    picks["fio"] = queue = contest.pick(f"fio {operation}", fio.QUEUES, drive)
    rates = contest.race(contenders | {"fio": partial(drive, queue)})
    series = {name: Series(name, "GB/s", rates[name], picks[name]) for name in rates}
    beside = [it for name, it in series.items() if name not in (*ROUTES, "pinned copy")]
    for route in ROUTES:
        if route in series:
            yield Row(
                f"`{route}` {operation}, 4 GiB", series[route], Against(series["pinned copy"]), beside=beside
            )


def slowdowns(contest: Contest, workers: dict[str, Worker], file: Path, size: int) -> Iterator[Row]:
    """Everything runs in one process, as in a training job."""
    seconds = 0.2 if contest.is_quick else 2
    multiply = partial(workers["staged"].call, gpu_movers.multiply, file, size, seconds)
    names = [name for name in (*ROUTES, "pinned copy") if name in workers]
    multiply(None)
    runs = contest.race({name: partial(multiply, name) for name in (None, *names)})
    for name in names:
        slower = [alone / busy - 1 for (alone, _), (busy, _) in zip(runs[None], runs[name], strict=True)]
        moved = Series("moving meanwhile", "GB/s", [rate for _, rate in runs[name]])
        yield Row(
            f"slowdown of a matrix multiply by `{name}` reads", Series(name, "%", slower), beside=[moved]
        )


def measure(contest: Contest) -> Iterator[Row]:
    file, size, missing = contest.folder / "data", contest.size(SIZE), list[str]()
    sums = data.create(file, size)
    with ExitStack() as stack:
        workers = usable(stack, file, sums, missing)
        # Reads come first, while the file's sums are known.
        rows = [*moves(contest, workers, "read", file, sums), *moves(contest, workers, "write", file, sums)]
        rows += slowdowns(contest, workers, file, size)
    if missing:
        rows[0].work += f" (not measured here: {', '.join(missing)})"
    yield from rows
    file.unlink()

    model, pickled = (
        loading.create(contest, it, SIZE)._replace(device="cuda:0") for it in ("m.safetensors", "m.pt")
    )
    entrants = {name: (model, loading.SETTINGS[name]) for name in ("gpuferry", "safetensors")}
    yield loading.race(
        contest, "cold load of 4 GiB", entrants | {"torch.load": (pickled, ["read", "mmap"])}, None
    )


def transfers(contest: Contest) -> Iterator[Row]:
    """An evicted file into a tensor on GPU 0, and back over it with no fsync. The ceilings are a copy from or
    to pinned memory, and fio into host memory. Then products of 8,192-square bfloat16 matrices for 2 seconds,
    alone and while a thread reads without pause; and `load` to the GPU, by the `auto` route.
    """
    with Worker() as worker:
        kind = worker.call(gpu_movers.kind_of_gpu)
    if kind == "real":
        return measure(contest)
    if kind == "double" and contest.is_quick:
        raise NotMeasured(
            f"{len(list(measure(contest)))} rows ran on the CUDA double, whose figures are dropped"
        )
    raise NotMeasured("this host has no GPU" if kind == "none" else "the GPU is the CUDA double")
