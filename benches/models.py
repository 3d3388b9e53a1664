#!/usr/bin/env python3
"""Loading safetensors and saving checkpoints, against the tools that people use. Each has its own process."""

import os
import random
import re
import shutil
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from harness import Worker, command_line, describe, fio, in_environment, scratch

PEERS = "fastsafetensors==0.5.0", "runai-model-streamer==0.18.0"
LOADERS = "gpuferry", "safetensors", "safetensors pread", "fastsafetensors", "Run:ai"
SAVERS = "gpuferry", "dcp.save", "dcp.save 2 threads", "torch.save + fsync"


@cache
def model() -> dict[str, Any]:
    """About 1 GiB, in the shapes of a transformer."""
    import torch

    torch.manual_seed(0)
    layer = {"attention": (4 * 1536, 1536), "up": (4096, 1536), "down": (1536, 4096), "norm": (1536,)}
    shapes = {f"{index}.{name}": shape for index in range(22) for name, shape in layer.items()}
    shapes["embedding"] = (32000, 1536)
    return {
        name: torch.randint(-(1 << 14), 1 << 14, shape, dtype=torch.int16).view(torch.bfloat16)
        for name, shape in shapes.items()
    }


def digest(tensors: dict[str, Any]) -> int:
    """Touches every page, so that what is only mapped is really read."""
    import torch

    return sum(int(tensor.view(-1).view(torch.int16)[::2048].sum()) for tensor in tensors.values())


def create(path: str, count: int | None) -> tuple[int, int]:
    import safetensors.torch
    import torch

    tensors = model() if count is None else {f"layer.{index}": torch.randn(256) for index in range(count)}
    safetensors.torch.save_file(tensors, path)
    os.sync()
    return digest(tensors), os.path.getsize(path)


def loader(name: str) -> Callable[[str], dict[str, Any]]:
    import gpuferry.safetensors
    import safetensors.torch

    def fast(path: str) -> dict[str, Any]:
        from fastsafetensors import SafeTensorsFileLoader

        files = SafeTensorsFileLoader(None, "cpu", nogds=True)
        files.add_filenames({0: [path]})
        buffers = files.copy_files_to_device()
        # Its tensors are views of memory that is freed by hand.
        CLEAN_UP.extend([buffers.close, files.close])
        return {key: buffers.get_tensor(key) for key in files.get_keys()}

    def streamer(path: str) -> dict[str, Any]:
        from runai_model_streamer import SafetensorsStreamer

        os.environ["RUNAI_STREAMER_MEMORY_LIMIT"] = "-1"
        with SafetensorsStreamer() as stream:
            stream.stream_file(path)
            return dict(stream.get_tensors())

    return {
        "gpuferry": gpuferry.safetensors.load_file,
        "safetensors": safetensors.torch.load_file,
        "safetensors pread": lambda path: safetensors.torch.load_file(path, backend="pread"),
        "fastsafetensors": fast,
        "Run:ai": streamer,
        "a copy of safetensors'": lambda path: {
            key: it.clone() for key, it in safetensors.torch.load_file(path).items()
        },
    }[name]


CLEAN_UP: list[Callable[[], object]] = []


def kibibytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def load(name: str, path: str, is_cold: bool, expected: int, touches: bool = True) -> tuple[float, int]:
    """Seconds, and how far the process's resident memory grew."""
    function = loader(name)
    with open(path, "rb") as file:
        if is_cold:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        while not is_cold and file.read(16 << 20):
            pass
    Path("/proc/self/clear_refs").write_text("5")
    resident, started = kibibytes("VmRSS"), time.perf_counter()
    tensors = function(path)
    found = digest(tensors) if touches else None
    seconds, grown = time.perf_counter() - started, kibibytes("VmHWM") - resident
    assert (digest(tensors) if found is None else found) == expected, f"{name} loaded wrong bytes"
    del tensors
    while CLEAN_UP:
        CLEAN_UP.pop(0)()
    return seconds, grown << 10


def save(name: str, folder: Path) -> float:
    import torch
    from gpuferry.checkpoint import Writer
    from torch.distributed.checkpoint import filesystem, state_dict_loader, state_dict_saver

    warnings.simplefilter("ignore")
    state, started = model(), time.perf_counter()
    if name == "torch.save + fsync":
        folder.mkdir()
        with open(folder / "state.pt", "wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        return time.perf_counter() - started
    stock = filesystem.FileSystemWriter(folder, thread_count=2 if "threads" in name else 1)
    state_dict_saver.save(state, storage_writer=Writer(folder) if name == "gpuferry" else stock)
    seconds, back = time.perf_counter() - started, {"embedding": torch.empty_like(state["embedding"])}
    state_dict_loader.load(back, checkpoint_id=folder)
    assert torch.equal(back["embedding"].view(torch.int16), state["embedding"].view(torch.int16))
    return seconds


@cache
def flat_copies() -> tuple[Any, Any]:
    import torch

    source = torch.cat([tensor.view(-1) for tensor in model().values()])
    return source, source.clone()


def stall(name: str, folder: Path) -> float:
    from gpuferry.checkpoint import Writer
    from torch.distributed.checkpoint import filesystem, state_dict_saver

    warnings.simplefilter("ignore")
    state, (source, target), started = model(), flat_copies(), time.perf_counter()
    if name == "one copy":
        target.copy_(source)
        return time.perf_counter() - started
    writer = Writer(folder) if name == "gpuferry" else filesystem.FileSystemWriter(folder)
    saving: Any = state_dict_saver.async_save(state, storage_writer=writer)
    seconds = time.perf_counter() - started
    saving.result()
    return seconds


def race(names: tuple[str, ...], rounds: int, measure: Callable[[str], float]) -> dict[str, list[float]]:
    """The first round only warms up."""
    results: defaultdict[str, list[float]] = defaultdict(list)
    for _ in range(rounds + 1):
        for name in random.sample(names, len(names)):
            results[name].append(measure(name))
    return {name: results[name][1:] for name in names}


def report(title: str, results: dict[str, list[float]], size: int | None) -> None:
    print(title)
    ours = statistics.median(results["gpuferry"])
    for name, times in results.items():
        shown = f"{describe([size / it for it in times])} GB/s" if size else f"{describe(times, 1e-3)} ms"
        print(
            f"  {name:<24} {shown:<28} gpuferry is {statistics.median(times) / ours:.2f}x as fast", flush=True
        )


def compare_loads(folder: Path, rounds: int) -> None:
    path, workers = str(folder / "model.safetensors"), defaultdict[str, Worker](Worker)
    expected, size = Worker().call(create, path, None)
    peaks = []

    def measure(name: str, is_cold: bool) -> float:
        seconds, grown = workers[name].call(load, name, path, is_cold, expected)
        peaks.extend([grown] * (name == "gpuferry"))
        return seconds

    report("cold load", race(LOADERS, rounds, lambda name: measure(name, True)), size)
    report(
        "warm load",
        race((*LOADERS, "a copy of safetensors'"), rounds, lambda name: measure(name, False)),
        size,
    )
    print(f"gpuferry's peak memory is the model's size {(max(peaks) - size) / 2**20:+.0f} MiB")
    for count in 5_000, 50_000:
        expected, _ = workers["gpuferry"].call(create, path, count)
        times = [
            workers["gpuferry"].call(load, "gpuferry", path, True, expected, False)[0] / count
            for _ in range(rounds)
        ]
        print(f"{count} tensors: {describe(times, 1e-6)} us each")


def compare_saves(folder: Path, rounds: int) -> None:
    worker, target = Worker(), folder / "checkpoint"
    size = worker.call(create, str(target), None)[1]
    target.unlink()

    def measure(function: Callable[[str, Path], float], name: str) -> float:
        if name == "fio":
            target.mkdir()
            job = "--name=job", "--rw=write", "--bs=2M", "--iodepth=16", "--end_fsync=1", f"--size={size}"
            seconds = size / float(fio(*job, f"--filename={target}/fio")[0]["write"]["bw_bytes"])
        else:
            seconds = worker.call(function, name, target)
        shutil.rmtree(target, ignore_errors=True)
        os.sync()
        return seconds

    report("durable save", race((*SAVERS, "fio"), rounds, lambda name: measure(save, name)), size)
    report(
        "stall of an async save",
        race(("gpuferry", "one copy", "dcp.async_save"), rounds, lambda name: measure(stall, name)),
        None,
    )


def main() -> None:
    arguments = command_line(__doc__, rounds=7, parts=["load", "save"])
    in_environment(*PEERS)
    with scratch(arguments.folder) as folder:
        for part, compare in ("load", compare_loads), ("save", compare_saves):
            if arguments.only in (None, part):
                compare(Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()
