"""Prints the driver calls of this process and its daemon for three reads of 10,000 pieces of 4 KiB.

small_pieces.py DIRECTORY COPIER
"""

import os
import sys
from pathlib import Path

import gpuferry
import torch

COUNT, PIECE = 10_000, 4096
ferry, file, log = gpuferry.connect(), Path(sys.argv[1], "f"), Path(os.environ["CUDA_DOUBLE_CALL_LOG"])
file.write_bytes(data := os.urandom(COUNT * PIECE))


def calls():
    return log.read_bytes().count(b"\n")


def new(*shape):
    return torch.empty(*shape, dtype=torch.uint8, device="cuda")


for name, pieces in (
    ("rows of one tensor", list(new(COUNT, 2 * PIECE)[:, :PIECE])),
    ("separate tensors", [new(PIECE) for _ in range(COUNT)]),
):
    # The first reads also make the context, the imports, the bounce buffers and their threads.
    counts = []
    for _ in range(3):
        before = calls()
        ferry.readv(file, zip(range(0, len(data), PIECE), pieces), copy=sys.argv[2]).result()
        counts.append(calls() - before)
    print(name, *counts)
    assert all(pieces[at].cpu().numpy().tobytes() == data[at * PIECE :][:PIECE] for at in range(0, COUNT, 37))
