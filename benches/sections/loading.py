"""Loading safetensors, against the tools that people use. Each has its own process."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import data
import fio
import models
from contest import GIB, Contest
from models import Tensors
from processes import Worker, environment
from rows import Against, Row, Series, fastest_first

SETTINGS = {
    "gpuferry": [""],
    "safetensors": ["mmap", "pread"],
    "fastsafetensors": ["16 threads, direct", "4 threads, direct", "16 threads, buffered"],
    "Run:ai": ["io_uring_direct", "libaio_direct", "sync_buffered"],
}


class Model(NamedTuple):
    file: Path
    digest: dict[str, int]
    is_cold: bool = True


class Loaded(NamedTuple):
    rate: float
    resident_growth: int


def loader(name: str, setting: str, device: str, clean_up: ExitStack) -> Callable[[str], Tensors]:
    """Imports, so that the function need not."""
    import torch

    if name == "gpuferry":
        import gpuferry.safetensors

        return lambda path: gpuferry.safetensors.load_file(path, device)
    if name == "torch.load":
        return lambda path: torch.load(path, map_location=device, mmap=setting == "mmap")
    if name == "safetensors":
        import safetensors.torch

        return lambda path: safetensors.torch.load_file(path, device, backend=setting)
    if name == "a copy of safetensors'":
        mapped = loader("safetensors", "mmap", device, clean_up)
        return lambda path: {key: tensor.clone() for key, tensor in mapped(path).items()}
    if name == "fastsafetensors":
        from fastsafetensors import SafeTensorsFileLoader

        clean_up.enter_context(environment({"FASTSAFETENSORS_ODIRECT": str(int("direct" in setting))}))

        def fast(path: str) -> Tensors:
            files = SafeTensorsFileLoader(None, device, nogds=True, max_threads=int(setting.split()[0]))
            # Its tensors are views of memory that is freed by hand.
            clean_up.callback(files.close)
            files.add_filenames({0: [path]})
            buffers = files.copy_files_to_device()
            clean_up.callback(buffers.close)
            return {key: buffers.get_tensor(key) for key in files.get_keys()}

        return fast

    from runai_model_streamer import SafetensorsStreamer

    strategies = ",".join(dict.fromkeys([setting, "sync_buffered"]))
    variables = {"RUNAI_STREAMER_MEMORY_LIMIT": "-1", "RUNAI_STREAMER_FS_STRATEGY": strategies}
    clean_up.enter_context(environment(variables))

    def streamer(path: str) -> Tensors:
        stream = clean_up.enter_context(SafetensorsStreamer())
        stream.stream_file(path)
        return dict(stream.get_tensors())

    return streamer


def arrive(tensors: Tensors, device: str) -> None:
    """Waits for the GPU, or touches every page, so that what is only mapped is really read."""
    import torch

    if device != "cpu":
        return torch.cuda.synchronize()
    for tensor in tensors.values():
        tensor.view(-1).view(torch.uint8)[:: data.PAGE].sum()


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def load(name: str, setting: str, model: Model, touches: bool = True) -> Loaded:
    with ExitStack() as clean_up:
        function = loader(name, setting, "cpu", clean_up)
        if model.is_cold:
            data.evict(model.file)
        with model.file.open("rb") as file:
            while not model.is_cold and file.read(data.PIECE):
                pass
        Path("/proc/self/clear_refs").write_text("5")
        before, started = resident("VmRSS"), time.perf_counter()
        tensors = function(str(model.file))
        if touches:
            arrive(tensors, "cpu")
        seconds, growth = time.perf_counter() - started, resident("VmHWM") - before
        models.check(tensors, model.digest, f"what {name} loaded")
        del tensors
    return Loaded(model.file.stat().st_size / seconds, growth)


def create(contest: Contest, name: str, size: int = GIB, count: int = 0) -> Model:
    file = contest.folder / name
    with Worker() as worker:
        return Model(file, worker.call(models.create, file, contest.size(size), count))


def race(
    contest: Contest, title: str, entrants: dict[str, tuple[Model, list[str]]], target: float | None
) -> Row:
    """gpuferry against the fastest other loader, and for a cold load, beside fio."""
    contenders: dict[str, Callable[[], float]] = {}
    picks: dict[str, object] = {}
    with ExitStack() as stack:
        workers = {name: stack.enter_context(Worker()) for name in entrants}

        def rate(name: str, setting: str) -> float:
            return workers[name].call(load, name, setting, entrants[name][0]).rate

        for name, (_, settings) in entrants.items():
            picks[name] = setting = contest.pick(f"{name}, {title}", settings, partial(rate, name))
            contenders[name] = partial(rate, name, setting)
        model = entrants["gpuferry"][0]
        if model.is_cold:
            read = partial(fio.sequential, model.file, "read", model.file.stat().st_size)
            picks["fio"] = queue = contest.pick(f"fio, {title}", fio.QUEUES[::3], read)
            contenders["fio"] = partial(read, queue)
        series = {
            name: Series(name, "GB/s", rates, picks[name]) for name, rates in contest.race(contenders).items()
        }
    best, *rest = fastest_first(series[name] for name in entrants if name != "gpuferry")
    return Row(
        title,
        series["gpuferry"],
        Against(best, target),
        beside=rest + [series["fio"]] if model.is_cold else rest,
    )


def cold(contest: Contest) -> Iterator[Row]:
    """A model of 1 GiB into new host tensors, until every page has been touched. The file is evicted before
    each turn. The ratio is to the fastest peer. fio reads the same file into memory that it reuses, and
    shows the drive's ceiling.
    """
    model = create(contest, "model.safetensors")
    yield race(contest, "cold safetensors load", {name: (model, it) for name, it in SETTINGS.items()}, 1.5)


def others(contest: Contest) -> Iterator[Row]:
    """As `load`, with the file in the page cache, where a loader that maps it copies nothing. Then gpuferry
    alone, cold: the growth of its peak resident memory, and files of many 1 KiB tensors.
    """
    model = create(contest, "model.safetensors")
    warm, settings = model._replace(is_cold=False), SETTINGS | {"a copy of safetensors'": [""]}
    yield race(contest, "warm safetensors load", {name: (warm, it) for name, it in settings.items()}, None)
    with Worker() as worker:

        def loads(model: Model) -> list[Loaded]:
            return [worker.call(load, "gpuferry", "", model, False) for _ in range(contest.rounds + 1)][1:]

        beyond = [it.resident_growth - model.file.stat().st_size for it in loads(model)]
        yield Row("peak memory beyond the model's size", Series("gpuferry", "MiB", beyond))
        for count in (50, 500) if contest.is_quick else (5_000, 50_000):
            many = create(contest, f"{count}.safetensors", count=count)
            times = [many.file.stat().st_size / it.rate / count for it in loads(many)]
            yield Row(f"each of {count:,} small tensors", Series("gpuferry", "µs", times))
