"""Unedited calls with GPUFERRY=1, against the same calls without it."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import data
import fio
import models
import numpy as np
from contest import GIB, KIB, MIB, Contest, take_turns, timed
from processes import Worker
from rows import Against, Row, Series

from sections.loading import arrive

SWITCH = {"gpuferry": "1", "stock": "0"}


def paired(work: str, unit: str, samples: dict[str, list[float]], target: float | None) -> Row:
    ours, stock, *others = (Series(name, unit, values) for name, values in samples.items())
    return Row(work, ours, Against(stock, target), beside=others)


def make_cold(files: list[Path]) -> None:
    for file in files:
        data.evict(file)


def make_warm(files: list[Path]) -> None:
    for file in files:
        with file.open("rb") as stream:
            while stream.read(data.PIECE):
                pass


def race_in_new_processes(
    contest: Contest,
    prepare: Callable[[], None],
    work: Callable[..., float],
    *arguments: Any,
) -> dict[str, list[float]]:
    """A job loads its model once, into memory that it has never used, so each turn is a new process."""

    def turn(switch: str) -> float:
        prepare()
        with Worker(GPUFERRY=switch) as worker:
            return worker.call(work, *arguments)

    return contest.race({name: partial(turn, switch) for name, switch in SWITCH.items()})


def create_pretrained(folder: Path, size: int) -> dict[str, int]:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    width = 2048 if size >= GIB else 256
    shape = {"hidden_size": width, "intermediate_size": 11 * width // 4, "vocab_size": 16 * width}
    config: Any = LlamaConfig
    with torch.device("meta"):
        model: Any = LlamaForCausalLM(config(num_hidden_layers=8, **shape))
    generator = np.random.default_rng(0)
    state = {
        name: torch.from_numpy(generator.integers(1 << 16, size=it.shape, dtype=np.uint16)).view(
            torch.bfloat16
        )
        for name, it in model.state_dict().items()
    }
    model.load_state_dict(state, assign=True)
    model.save_pretrained(folder, max_shard_size=size // 3)
    os.sync()
    return models.digest(state)


def load_pretrained(folder: Path, digest: dict[str, int]) -> float:
    from transformers import LlamaForCausalLM, logging

    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    started = time.perf_counter()
    state = LlamaForCausalLM.from_pretrained(folder).state_dict()
    arrive(state, "cpu")
    seconds = time.perf_counter() - started
    models.check(state, digest, "the model")
    return sum(int(tensor.nbytes) for tensor in state.values()) / seconds


def pretrained(contest: Contest) -> Iterator[Row]:
    """`from_pretrained` of a Llama of 1 GiB in four shards, on the host, until every page has been touched.
    Each turn is a new process.
    """
    folder = contest.folder / "model"
    with Worker() as worker:
        digest = worker.call(create_pretrained, folder, contest.size(GIB))
    files = list(folder.glob("*.safetensors"))
    for work, prepare, target in (
        ("cold from_pretrained", make_cold, 1.5),
        ("warm from_pretrained", make_warm, 0.95),
    ):
        rates = race_in_new_processes(contest, partial(prepare, files), load_pretrained, folder, digest)
        yield paired(work, "GB/s", rates, target)


def save_state(file: Path, size: int, is_synced: bool) -> float:
    import torch

    state, started = models.model(size), time.perf_counter()
    torch.save(state, file)
    if is_synced:
        with data.opened(file, os.O_RDONLY) as descriptor:
            os.fsync(descriptor)
    seconds = time.perf_counter() - started
    models.check(torch.load(file, mmap=True), models.digest(state), "the saved file")
    rate = file.stat().st_size / seconds
    file.unlink()
    os.sync()
    return rate


def load_state(file: Path, digest: dict[str, int]) -> float:
    import torch

    started = time.perf_counter()
    state = torch.load(file)
    seconds = time.perf_counter() - started
    models.check(state, digest, "the loaded state")
    return file.stat().st_size / seconds


def torch_files(contest: Contest) -> Iterator[Row]:
    """A model of 2 GiB in ordinary host tensors. `torch.save` writes a new file with its checksums, and both
    contenders then call fsync, or neither does. fio writes a new file too, with fsync. `torch.load` reads the
    evicted file in a new process.
    """
    file, size = contest.folder / "state.pt", contest.size(2 * GIB)
    with Worker(GPUFERRY="1") as ours, Worker(GPUFERRY="0") as stock:
        workers = dict(zip(SWITCH, (ours, stock), strict=True))
        for work, is_synced, target in (
            ("torch.save, durable", True, 3),
            ("torch.save, no fsync", False, None),
        ):
            saves = {
                name: partial(it.call, save_state, file, size, is_synced) for name, it in workers.items()
            }
            if is_synced:
                saves["fio"] = partial(fio.new_file, contest.folder, size, fio.pick_for_new_file(contest))
            yield paired(work, "GB/s", contest.race(saves, ["stock"]), target)
        digest = stock.call(models.create, file, size)
    rates = race_in_new_processes(contest, partial(make_cold, [file]), load_state, file, digest)
    yield paired("cold torch.load", "GB/s", rates, 2)


def start_up(contest: Contest) -> Iterator[Row]:
    """`python -c pass`, 10 times in each round, with compiled bytecode. The wheel's `gpuferry` command is
    itself a Python, and the packages' is a compiled program.
    """
    python = [sys.executable, "-c", "pass"]
    variables = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(contest.folder)}

    def start(command: list[Any], switch: str = "0") -> Callable[[], float]:
        environment = os.environ | variables | {"GPUFERRY": switch}
        return partial(timed, partial(subprocess.run, command, env=environment, check=True))

    contenders = {
        "stock": start(python),
        "GPUFERRY=1": start(python, "1"),
        "gpuferry run, compiled": start([contest.program, "run", *python]),
        "gpuferry run, from the wheel": start([Path(sys.executable).with_name("gpuferry"), "run", *python]),
    }
    take_turns(contenders, 1, lambda: None)
    times = take_turns(contenders, 10 * contest.rounds, lambda: None)
    stock = Series("stock", "ms", times.pop("stock"))
    for name, samples in times.items():
        yield Row(f"start of Python, {name}", Series("gpuferry", "ms", samples), Against(stock, 20, "more"))


class Arrays:
    """A dataset whose samples are the last words of its files."""

    def __init__(self, module: str, files: list[Path]) -> None:
        self.load, self.files = __import__(module, fromlist=["load"]).load, files

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> int:
        return int(self.load(self.files[index])[-1])


def epoch(module: str, files: list[Path], ends: list[int], is_cold: bool) -> float:
    import torch

    arrays: Any = Arrays(module, files)
    (make_cold if is_cold else make_warm)(files)
    started = time.perf_counter()
    loader = torch.utils.data.DataLoader(
        arrays, 16, num_workers=2, collate_fn=list, multiprocessing_context="fork"
    )
    loaded = [sample for batch in loader for sample in batch]
    seconds = time.perf_counter() - started
    if loaded != ends:
        raise data.WrongBytes(f"what {module} loaded")
    return len(files) * files[0].stat().st_size / seconds


def arrays(contest: Contest) -> Iterator[Row]:
    """One epoch over 512 MiB of .npy files in a `DataLoader` with two workers: `gpuferry.numpy.load` against
    `numpy.load`. The files are evicted, or are in the page cache.
    """
    generator, modules = np.random.default_rng(0), {"gpuferry": "gpuferry.numpy", "NumPy": "numpy"}
    for size, label in (128 * KIB, "128 KiB"), (8 * MIB, "8 MiB"):
        (folder := contest.folder / "arrays").mkdir()
        files, ends = [folder / f"{index}.npy" for index in range(contest.size(512 * MIB) // size)], []
        for file in files:
            np.save(file, array := generator.integers(1 << 62, size=size // 8))
            ends.append(int(array[-1]))
        os.sync()
        with Worker() as worker:
            for is_cold in True, False:
                epochs = {
                    name: partial(worker.call, epoch, it, files, ends, is_cold)
                    for name, it in modules.items()
                }
                work = f"{'cold' if is_cold else 'warm'} arrays of {label} in a DataLoader"
                yield paired(work, "GB/s", contest.race(epochs), 1)
        shutil.rmtree(folder)
