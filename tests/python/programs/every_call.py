"""Saves and loads in each way that the switch covers, and checks the results. It knows nothing of gpuferry.

every_call.py DIRECTORY BYTES cold|warm
"""

import os
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from safetensors.torch import save_file as renamed
from torch import load, save
from torch.distributed.checkpoint import async_save


def main(folder, nbytes, temperature):
    warnings.simplefilter("ignore")
    os.chdir(folder)
    state = {"t": torch.randn(int(nbytes) // 4)}
    save(state, "a:b.pt")
    renamed(state, "a:b.safetensors")
    dcp.save(state, checkpoint_id="sync")
    async_save(state, checkpoint_id="async").result()
    assert sorted(os.listdir("sync")) == sorted(os.listdir("async")) == [".metadata", "__0_0.distcp"]
    for path in filter(Path.is_file, Path().rglob("*")):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            file.read() if temperature == "warm" else os.posix_fadvise(
                file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED
            )
    results = [load("a:b.pt"), load_file("a:b.safetensors")]
    for name in "sync", "async":
        results.append({"t": torch.zeros_like(state["t"])})
        dcp.load(results[-1], storage_reader=dcp.FileSystemReader(name))
    assert all(torch.equal(it["t"], state["t"]) for it in results)


if __name__ == "__main__":
    main(*sys.argv[1:])
