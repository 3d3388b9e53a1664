"""Loading safetensors, against the tools that people use. Each has its own process."""

import os
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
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

# A virtual machine may give idle memory back to its host, which makes the next touch of it slow.
IDLE_SECONDS = 3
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
    # Whether a virtual machine has had time to give its free memory back to its host.
    is_after_idling: bool = False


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

    if name == "InstantTensor":
        import instanttensor

        def instant(path: str) -> Tensors:
            with instanttensor.safe_open(path, "pt", device) as file:
                return dict(file.tensors())

        return instant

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


def fault_in(size: int) -> float:
    """Bytes per second at which all the CPUs together touch new huge pages."""
    cpus = len(os.sched_getaffinity(0))
    with ThreadPoolExecutor(cpus) as threads:
        started = time.perf_counter()
        memory = list(threads.map(data.huge_memory, [size // cpus // 8 * 8] * cpus))
        return sum(it.nbytes for it in memory) / (time.perf_counter() - started)


def prepare_free_memory(model: Model) -> None:
    """The kernel hands out the pages that were freed last. Left alone, those are of either kind by chance."""
    if model.is_after_idling:
        time.sleep(IDLE_SECONDS)
    else:
        fault_in(model.file.stat().st_size * 3 // 2)


def first_touch(model: Model) -> float:
    prepare_free_memory(model)
    return fault_in(model.file.stat().st_size)


def load(name: str, setting: str, model: Model, touches: bool = True) -> Loaded:
    with ExitStack() as clean_up:
        function = loader(name, setting, "cpu", clean_up)
        if model.is_cold:
            data.evict(model.file)
        with model.file.open("rb") as file:
            while not model.is_cold and file.read(data.PIECE):
                pass
        prepare_free_memory(model)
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


def race(contest: Contest, title: str, model: Model, entrants: dict[str, list[str]], target: float) -> Row:
    """gpuferry against the fastest other loader. Beside a cold load are the limits of drive and memory."""
    contenders: dict[str, Callable[[], float]] = {}
    picks: dict[str, object] = {}
    with ExitStack() as stack:
        workers = {name: stack.enter_context(Worker()) for name in entrants}

        def rate(model: Model, name: str, setting: str) -> float:
            return workers[name].call(load, name, setting, model).rate

        for name, settings in entrants.items():
            trial = partial(rate, model._replace(is_after_idling=False), name)
            picks[name] = setting = contest.pick(f"{name}, {title}", settings, trial)
            contenders[name] = partial(rate, model, name, setting)
        if model.is_cold:
            contenders["first touch alone"] = partial(first_touch, model)
        if model.is_cold and not model.is_after_idling:
            read = partial(fio.sequential, model.file, "read", model.file.stat().st_size)
            picks["fio"] = queue = contest.pick(f"fio, {title}", fio.QUEUES[::3], read)
            contenders["fio"] = partial(read, queue)
        rates = contest.race(contenders, list(entrants)[1:])
    series = {name: Series(name, "GB/s", rates[name], picks.get(name, "")) for name in rates}
    best, *rest = fastest_first(map(series.pop, list(entrants)[1:]), series["gpuferry"])
    return Row(title, series.pop("gpuferry"), Against(best, target), beside=[*rest, *series.values()])


def cold(contest: Contest) -> Iterator[Row]:
    """An evicted model of 1 GiB into new host tensors, until every page has been touched. The ratio is to the
    fastest peer. Before each turn 1.5 GiB is touched and freed, so that free memory is as ready as on a host
    that is not virtual. fio reuses its memory, and shows the drive's limit. First touch alone is new huge
    pages faulted in by all the CPUs, with no I/O.
    """
    model = create(contest, "model.safetensors")
    with Worker() as worker:
        try:
            worker.call(load, "InstantTensor", "", model)
            entrants = SETTINGS | {"InstantTensor": [""]}
        except (ImportError, ValueError) as error:
            entrants, contest.left_out["InstantTensor"] = SETTINGS, str(error)
    yield race(contest, "cold model load, 1 GiB", model, entrants, 1.5)


def after_idling(contest: Contest) -> Iterator[Row]:
    """As `load`, but each turn follows 3 idle seconds, in which a guest may give free memory to its host."""
    model = create(contest, "model.safetensors")._replace(is_after_idling=not contest.is_quick)
    yield race(contest, "the same into memory that the host has taken back", model, SETTINGS, 1.5)


def warm(contest: Contest) -> Iterator[Row]:
    """As `load`, with the file in the page cache. safetensors maps it, and copies nothing."""
    model = create(contest, "model.safetensors")._replace(is_cold=False)
    yield race(contest, "warm model load, 1 GiB", model, {"gpuferry": [""], "safetensors": ["mmap"]}, 0.95)


def others(contest: Contest) -> Iterator[Row]:
    """Cold loads by gpuferry alone: the growth of its peak memory, and files of many 1 KiB tensors."""
    model = create(contest, "model.safetensors")
    with Worker() as worker:

        def loads(model: Model) -> list[Loaded]:
            return [worker.call(load, "gpuferry", "", model, False) for _ in range(contest.rounds + 1)][1:]

        beyond = [it.resident_growth - model.file.stat().st_size for it in loads(model)]
        yield Row("peak memory beyond the model's size", Series("gpuferry", "MiB", beyond), limit=256)
        for count in (50, 500) if contest.is_quick else (5_000, 50_000):
            many = create(contest, f"{count}.safetensors", count=count)
            times = [many.file.stat().st_size / it.rate / count for it in loads(many)]
            yield Row(f"each of {count:,} small tensors", Series("gpuferry", "µs", times))
