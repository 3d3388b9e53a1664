"""Keeps thousands of buffers and transfers alive with few descriptors.

many_buffers.py DIRECTORY
"""

import os
import random
import resource
import signal
import sys
from pathlib import Path

import gpuferry
import torch
from gpuferry.deepspeed._ops import aio_handle

resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
ferry, folder, choices = gpuferry.connect(strict=True), Path(sys.argv[1]), random.Random(1)
(folder / "f").write_bytes(data := choices.randbytes(1 << 20))
byte, handle = torch.empty(0, dtype=torch.uint8), aio_handle()
kinds = [
    lambda size: ferry.empty(size, torch.uint8),
    lambda size: torch.from_dlpack(ferry.alloc(size)),
    lambda size: handle.new_cpu_locked_tensor(size, byte),
]


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def new(file):
    """A tensor, its offset in the file, and the read that fills it."""
    tensor, offset = choices.choice(kinds)(choices.randrange(1, 30_000)), 4096 * choices.randrange(200)
    assert not tensor.any()
    return tensor, offset, ferry.read(file, tensor, offset)


def check(entries):
    for tensor, offset, _ in entries:
        assert tensor.numpy().tobytes() == data[offset : offset + len(tensor)]


def fill(count):
    """The reads stay pending until all are submitted, and outlive their descriptor."""
    os.kill(ferry.daemon_pid, signal.SIGSTOP)
    try:
        with open(folder / "f") as file:
            entries = [new(file) for _ in range(count)]
    finally:
        os.kill(ferry.daemon_pid, signal.SIGCONT)
    assert all(read.result().bytes == len(tensor) for tensor, _, read in entries)
    return entries


torch.set_num_threads(1)
before, live = descriptors(), fill(3000)
most = descriptors()
assert most < 200

# Freed memory is used again, also if it had been made private.
for _ in range(3):
    private = ferry.alloc(20_000)
    private[:5] = b"first"
    private._make_private()
    assert bytes(private[:5]) == b"first"
    private[:5] = b"later"
    del private, live[1000::2]
    check(live := live + fill(1000))
assert descriptors() <= most + 1

# What a child still uses is not, and the child allocates elsewhere.
reading, writing = os.pipe()
if (child := os.fork()) == 0:
    os.read(reading, 1)
    own = [new(folder / "f") for _ in range(100)]
    [read.result() for *_, read in own]
    check(live + own)
    os._exit(0)
del live[1000:]
live += fill(500)
os.write(writing, b"!")
assert os.waitpid(child, 0)[1] == 0
check(live)
check(fill(100))

# Transfers on more files than there are descriptors wait for each other.
writes = []
for index in range(1500):
    with open(folder / str(index), "wb") as file:
        writes.append(ferry.write(file, live[0][0][:1]))
assert sum(write.result().bytes for write in writes) == 1500

del live
while descriptors() > before + 20:
    ferry.stats()
print("done")
