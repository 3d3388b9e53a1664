"""Saving checkpoints, against PyTorch's own ways."""

import os
import shutil
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import fio
import models
from contest import MIB, Contest, timed
from models import Tensors
from processes import Worker
from rows import Against, Row, Series, fastest_first

SIZE = 512 * MIB
SETTINGS = {
    "gpuferry": [""],
    "dcp.save": ["1 thread", "2 threads", "8 threads"],
    "torch.save + fsync": ["with CRC", "without CRC"],
}


def writer(name: str, setting: str, folder: Path) -> Any:
    from gpuferry.checkpoint import Writer
    from torch.distributed.checkpoint.filesystem import FileSystemWriter

    # PyTorch warns of each save without a process group.
    warnings.simplefilter("ignore")
    if name == "gpuferry":
        return Writer(folder)
    return FileSystemWriter(folder, thread_count=int(setting.split()[0]), sync_files=True)


@cache
def spare(size: int) -> Tensors:
    return {name: tensor.clone() for name, tensor in models.model(size).items()}


def check_and_remove(folder: Path, size: int) -> None:
    """Loads the checkpoint with PyTorch's own reader."""
    import torch
    from torch.distributed.checkpoint.state_dict_loader import load

    if (folder / "state.pt").exists():
        back = torch.load(folder / "state.pt", mmap=True)
    else:
        back = {name: tensor.zero_() for name, tensor in spare(size).items()}
        load(back, checkpoint_id=folder)
    models.check(back, models.digest(models.model(size)), "the checkpoint")
    del back
    shutil.rmtree(folder)
    os.sync()


def torch_save(state: Tensors, folder: Path) -> None:
    import torch

    folder.mkdir()
    with open(folder / "state.pt", "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())


def save(name: str, folder: Path, size: int, setting: str) -> float:
    """Bytes of tensors per second."""
    import torch
    from torch.distributed.checkpoint import state_dict_saver

    state = models.model(size)
    torch.serialization.set_crc32_options(setting != "without CRC")
    if name.startswith("torch.save"):
        seconds = timed(partial(torch_save, state, folder))
    else:
        seconds = timed(partial(state_dict_saver.save, state, storage_writer=writer(name, setting, folder)))
    check_and_remove(folder, size)
    return sum(int(tensor.nbytes) for tensor in state.values()) / seconds


def durable(contest: Contest) -> Iterator[Row]:
    """A model of 512 MiB in ordinary host tensors, into a new checkpoint, until it is synced. gpuferry is
    `dcp.save` with its `Writer`. fio writes a new file with fsync, and allocating that file is not timed.
    PyTorch's own reader checks each save.
    """
    folder, size = contest.folder / "checkpoint", contest.size(SIZE)
    contenders: dict[str, Callable[[], float]] = {}
    picks: dict[str, object] = {}
    with Worker() as worker:
        for name, settings in SETTINGS.items():
            rate = partial(worker.call, save, name, folder, size)
            picks[name] = contest.pick(name, settings, rate)
            contenders[name] = partial(rate, picks[name])
        picks["fio"] = queue = fio.pick_for_new_file(contest)
        contenders["fio"] = partial(fio.new_file, contest.folder, size, queue)
        rates = contest.race(contenders, ["fio"])
    ours, *peers, disk = (Series(name, "GB/s", rates[name], picks[name]) for name in rates)
    best, *rest = fastest_first(peers, ours)
    yield Row("durable checkpoint, 512 MiB", ours, Against(disk, 0.9))
    yield Row("the same, against PyTorch", ours, Against(best, 1.5), beside=rest)


def stalled(name: str, folder: Path, size: int) -> float:
    from torch.distributed.checkpoint.state_dict_saver import async_save

    state, copies, storage = models.model(size), spare(size), writer(name, "1 thread", folder)
    if name == "one copy":
        return timed(lambda: [copies[key].copy_(tensor) for key, tensor in state.items()])
    started = time.perf_counter()
    saving: Any = async_save(state, storage_writer=storage)
    seconds = time.perf_counter() - started
    saving.result()
    check_and_remove(folder, size)
    return seconds


def stall(contest: Contest) -> Iterator[Row]:
    """How long `dcp.async_save` of 512 MiB takes to return, after one save to warm up."""
    folder, size = contest.folder / "checkpoint", contest.size(SIZE)
    with Worker() as worker:
        names = "gpuferry", "dcp.async_save", "one copy"
        contenders = {name: partial(worker.call, stalled, name, folder, size) for name in names}
        for warm_up in contenders.values():
            warm_up()
        ours, stock, copy = (
            Series(name, "ms", times) for name, times in contest.race(contenders, ["one copy"]).items()
        )
    yield Row("stall of an async save, 512 MiB", ours, Against(copy, 1.3, "within"), beside=[stock])
