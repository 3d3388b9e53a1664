"""Ranks load one model together, each way in turn. Prints what PID has read per byte of the model.

shared_load.py FOLDER PID RANKS
"""

import multiprocessing
import re
import sys
import time
from pathlib import Path

import gpuferry
import gpuferry.checkpoint
import gpuferry.numpy
import gpuferry.safetensors
import numpy
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

folder, server, count = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
MODEL = {
    f"layer.{index}": torch.arange(1 << 20, dtype=torch.int32).view(1024, 1024) + index for index in range(12)
}
SIZE = sum(tensor.nbytes for tensor in MODEL.values())


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path(f"/proc/{server}/io").read_text())[1])


def columns(rank):
    with safetensors.safe_open(folder / "columns", "pt") as file:
        part = slice(32 * rank, 32 * (rank + 1))
        return all(file.get_slice(name)[:, part].equal(MODEL[name][:, part]) for name in MODEL)


def split(rank):
    found = gpuferry.safetensors.load_file(folder / "split", split=lambda _: 1, rank=rank, world_size=8)
    return all(found[name].equal(MODEL[name].chunk(8, 1)[rank]) for name in MODEL)


def checkpoint(_):
    found = {name: torch.empty_like(tensor) for name, tensor in MODEL.items()}
    dcp.load(found, storage_reader=gpuferry.checkpoint.Reader(folder / "checkpoint"), no_dist=True)
    return is_model(found)


def is_model(found):
    return all(found[name].equal(MODEL[name]) for name in MODEL)


def stream(_):
    with gpuferry.open(folder / "stream") as file:
        return all(file.read(it.nbytes) == it.numpy().tobytes() for it in MODEL.values())


WAYS = {
    "ours": lambda _: is_model(gpuferry.safetensors.load_file(folder / "ours")),
    "split": split,
    "unedited": lambda _: is_model(safetensors.torch.load_file(folder / "unedited")),
    "columns": columns,
    "torch": lambda _: is_model(torch.load(folder / "torch")),
    "checkpoint": checkpoint,
    "numpy": lambda _: is_model(dict(zip(MODEL, torch.from_numpy(gpuferry.numpy.load(folder / "a.npy"))))),
    "stream": stream,
}


def save():
    for name in "ours", "split", "unedited", "columns":
        safetensors.torch.save_file(MODEL, folder / name)
    torch.save(MODEL, folder / "torch")
    dcp.save(MODEL, checkpoint_id=folder / "checkpoint", no_dist=True)
    numpy.save(folder / "a.npy", array := numpy.stack(list(MODEL.values())))
    array.tofile(folder / "stream")


def rank(barrier, number, way):
    gpuferry.default_client()
    barrier.wait()
    time.sleep(0.02 * number)
    try:
        assert way(number)
    finally:
        # A job goes on after its load. A file's shared bytes are freed when its last reader disconnects.
        barrier.wait()


if not count:
    sys.exit(save())
context = multiprocessing.get_context("fork")
for name, way in WAYS.items():
    barrier, before = context.Barrier(count), bytes_read()
    ranks = [context.Process(target=rank, args=(barrier, number, way)) for number in range(count)]
    [process.start() for process in ranks]
    assert all(process.join() or process.exitcode == 0 for process in ranks), name
    print(name, (bytes_read() - before) / SIZE)
