"""Eight processes load one cold file together. Prints what the drive read, as a multiple of its size.

rank_load.py FILE DAEMON_PID
"""

import multiprocessing
import os
import sys

import gpuferry.safetensors

path, daemon = sys.argv[1:]


def bytes_from_drive():
    with open(f"/proc/{daemon}/io") as counters:
        return int(dict(line.split(": ") for line in counters)["read_bytes"])


def load(barrier, rank, way):
    if way == "launched":
        os.environ["LOCAL_WORLD_SIZE"] = "8"
    gpuferry.default_client()
    barrier.wait()
    if way in ("launched", "unannounced"):
        gpuferry.safetensors.load_file(path)
    elif way == "get_slice":
        with gpuferry.safetensors.safe_open(path) as file:
            [file.get_slice(name)[:, 128 * rank : 128 * (rank + 1)] for name in file.offset_keys()]
    else:
        gpuferry.safetensors.load_file(path, split=lambda _: way, rank=rank, world_size=8)


context = multiprocessing.get_context("fork")
for way in "launched", "unannounced", 0, 1, "get_slice":
    with open(path) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    barrier, before = context.Barrier(8), bytes_from_drive()
    ranks = [context.Process(target=load, args=(barrier, rank, way)) for rank in range(8)]
    [rank.start() for rank in ranks]
    assert all(rank.join() or rank.exitcode == 0 for rank in ranks)
    print(way, (bytes_from_drive() - before) / os.path.getsize(path))
