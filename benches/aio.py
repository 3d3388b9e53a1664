#!/usr/bin/env python3
"""DeepSpeed's aio handle, stock against the drop-in. One function drives both, each in its own process.

The stock op needs libaio-dev, and compiles for several minutes the first time.
"""

import os
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from harness import CACHE, Worker, command_line, describe, in_environment, scratch

GIB, MIB = 1 << 30, 1 << 20
# Block size, queue depth, single submission, overlap and threads.
SETTINGS = [
    (MIB, 32, False, True, 1),
    (MIB, 32, False, True, 2),
    (8 * MIB, 8, False, True, 1),
    (8 * MIB, 32, False, True, 2),
]
BATCHES = 300


def set_up(drop_in: bool) -> None:
    os.environ.update(DS_ACCELERATOR="cpu", TORCH_EXTENSIONS_DIR=str(CACHE / "torch-extensions"))
    if drop_in:
        import gpuferry.deepspeed

        gpuferry.deepspeed.install()


@cache
def handle_for(setting: tuple[Any, ...]) -> Any:
    from deepspeed.ops.op_builder import AsyncIOBuilder

    return AsyncIOBuilder().load().aio_handle(*setting)


def cpu_seconds() -> float:
    if "GPUFERRY_DEEPSPEED" not in os.environ:
        return time.process_time()
    import gpuferry

    return time.process_time() + gpuferry.default_client().stats().cpu_seconds


def timed(work: Callable[[], object], amount: float) -> tuple[float, float]:
    """The rate, and the CPU time for each unit."""
    cpu, started = cpu_seconds(), time.perf_counter()
    work()
    return amount / (time.perf_counter() - started), (cpu_seconds() - cpu) / amount


def large(path: str, setting: tuple[Any, ...]) -> dict[str, tuple[float, float]]:
    """Some of this machine's memory is faster than other, so every round takes new tensors."""
    import torch

    handle, results = handle_for(setting), {}
    expected = torch.from_file(path, size=GIB // 8, dtype=torch.int64)[::509].clone()
    for kind in "pinned", "ordinary":
        tensor = (
            handle.new_cpu_locked_tensor(GIB // 8, expected)
            if kind == "pinned"
            else torch.empty(GIB // 8, dtype=torch.int64)
        )
        handle.sync_pread(tensor, path, 0)
        tensor.zero_()
        results[f"{kind} read"] = timed(partial(handle.sync_pread, tensor, path, 0), GIB)
        assert torch.equal(tensor[::509], expected), "wrong bytes"
        results[f"{kind} write"] = timed(partial(handle.sync_pwrite, tensor, path, 0), GIB)
        handle.free_cpu_locked_tensor(tensor)
    return results


def small(path: str, setting: tuple[Any, ...]) -> dict[str, tuple[float, float]]:
    import torch

    handle = handle_for(setting)
    tensor = handle.new_cpu_locked_tensor(64 * 4096, torch.empty(0, dtype=torch.uint8))
    rows = tensor.view(64, 4096).unbind()
    batches = [[4096 * random.randrange(GIB // 4096) for _ in rows] for _ in range(BATCHES)]

    def read(batches: list[list[int]]) -> None:
        for offsets in batches:
            for row, offset in zip(rows, offsets, strict=True):
                handle.async_pread(row, path, offset)
            assert handle.wait() == 64

    read(batches[:10])
    result = timed(partial(read, batches), 64 * BATCHES)
    with open(path, "rb") as file:
        assert tensor.numpy().tobytes() == b"".join(
            os.pread(file.fileno(), 4096, at) for at in batches[-1]
        ), "wrong bytes"
    handle.free_cpu_locked_tensor(tensor)
    return {"small reads": result}


def main() -> None:
    arguments = command_line(__doc__, rounds=7)
    in_environment()
    workers = {"gpuferry": Worker(set_up, True), "DeepSpeed": Worker(set_up, False)}
    samples: defaultdict[tuple[str, str, tuple[Any, ...]], list[tuple[float, float]]] = defaultdict(list)
    with scratch(arguments.folder) as folder:
        path = Path(folder, "data")
        with path.open("wb") as file:
            file.writelines(os.urandom(MIB) for _ in range(1024))
            os.fsync(file.fileno())
        turns = [(name, work, setting) for name in workers for work in (large, small) for setting in SETTINGS]
        for _ in range(arguments.rounds):
            for name, work, setting in random.sample(turns, len(turns)):
                for title, result in workers[name].call(work, str(path), setting).items():
                    samples[title, name, setting].append(result)

    print("Each at its best of four settings.")
    for title in sorted({key[0] for key in samples}):
        medians = []
        for name in workers:
            best = max(
                (samples[title, name, it] for it in SETTINGS),
                key=lambda runs: statistics.median(run[0] for run in runs),
            )
            rates, cpu = [run[0] for run in best], statistics.median(run[1] for run in best)
            shown = (
                f"{describe(rates, 1e3)} thousand/s"
                if "small" in title
                else f"{describe(rates)} GB/s, {cpu * GIB * 1e3:.1f} ms of CPU per GiB"
            )
            print(f"{title:<15} {name:<10} {shown}")
            medians.append(statistics.median(rates))
        print(f"{title:<15} ratio      {medians[0] / medians[1]:.2f}")


if __name__ == "__main__":
    main()
