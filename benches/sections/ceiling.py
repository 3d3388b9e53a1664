"""What one I/O thread could do if storage were free, and how many a large host would need."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import data
import fio
import gpuferry
import numpy as np
from contest import KIB, MIB, Contest, timed
from processes import serving
from rows import Against, Row, Series
from tuned import Setting, transfer

HOST_BYTES_PER_SECOND = 50e9
DEPTH, PASSES = 64, 4
CHUNKS = {"1 MiB": Setting(MIB, 32), "128 KiB": Setting(128 * KIB, DEPTH)}


class Cost(NamedTuple):
    chunks_per_second: float
    cpu_seconds_per_chunk: float


def bare_ring(file: Path, batch: int) -> Cost:
    batches = f"--iodepth_batch_submit={batch}", f"--iodepth_batch_complete_max={DEPTH}"
    options = "--bs=4K", f"--iodepth={DEPTH}", f"--loops={PASSES}", "--gtod_reduce=1", "--invalidate=0"
    job = fio.jobs(*fio.job(file, "read"), *options, *batches)[0]
    if file.stat().st_blocks:
        raise RuntimeError("the file is not sparse")
    cpu_seconds = (job["usr_cpu"] + job["sys_cpu"]) / 100 * job["job_runtime"] / 1000
    return Cost(job["read"]["iops"], cpu_seconds / job["read"]["total_ios"])


def per_chunk(contest: Contest) -> Iterator[Row]:
    """Transfers of 256 MiB from a sparse file in 4 KiB chunks, 64 in flight, with the I/O thread's CPU time
    from schedstat. The bare ring is fio on that file, and includes fio's own work. A projection is the
    chunks in 50 GB/s times a chunk's CPU time. A hole costs no block layer and no driver, so the last
    projection of each row takes the thread's CPU time from real reads of that size on this drive.
    """
    size, sparse, real = contest.size(256 * MIB), contest.folder / "sparse", contest.folder / "real"
    sparse.touch()
    os.truncate(sparse, size)
    sums = {real: data.create(real, size), sparse: np.zeros(size // data.PAGE, np.uint64)}
    with serving(contest) as daemon, gpuferry.connect(daemon.socket) as ferry:
        buffer = ferry.alloc(size)

        def ours(path: Path, setting: Setting) -> Cost:
            with ferry.open(path) as file:
                read = partial(transfer, ferry, file, "read", buffer, setting)
                read()
                data.spoil(data.words(buffer))
                before = daemon.io_thread_seconds()
                seconds = sum(timed(read) for _ in range(PASSES))
                cpu_seconds = daemon.io_thread_seconds() - before
            data.check(data.words(buffer), sums[path], "what gpuferry read")
            chunks = PASSES * size / setting.block
            return Cost(chunks / seconds, cpu_seconds / chunks)

        batch = contest.pick("fio's batch", [16, DEPTH], lambda it: bare_ring(sparse, it).chunks_per_second)
        contenders = {
            "ours": partial(ours, sparse, Setting(4 * KIB, DEPTH)),
            "ring": partial(bare_ring, sparse, batch),
        }
        costs = contest.race(contenders | {name: partial(ours, real, it) for name, it in CHUNKS.items()}, ())

    rates = {name: [it.chunks_per_second for it in runs] for name, runs in costs.items()}
    cpu = {name: [it.cpu_seconds_per_chunk for it in runs] for name, runs in costs.items()}
    own = [whole - ring for whole, ring in zip(cpu["ours"], cpu["ring"], strict=True)]
    ring = Series("bare ring", "thousand/s", rates["ring"], f"batches of {batch}")
    yield Row("chunks of one I/O thread", Series("gpuferry", "thousand/s", rates["ours"]), Against(ring))
    yield Row(
        "its CPU per chunk",
        Series("gpuferry", "ns", cpu["ours"]),
        beside=[Series("bare ring", "ns", cpu["ring"])],
    )
    yield Row("its CPU per chunk, less the bare ring's", Series("gpuferry", "ns", own))
    for name in CHUNKS:
        yield Row(f"its CPU per real chunk of {name}", Series("gpuferry", "µs", cpu[name]))
    for name, setting in CHUNKS.items():
        bases = {"gpuferry": own, "with the ring": cpu["ours"], "with this drive's kernel path": cpu[name]}
        alone, *fuller = (
            Series(basis, "threads", [HOST_BYTES_PER_SECOND / setting.block * it for it in times])
            for basis, times in bases.items()
        )
        yield Row(f"projection: busy I/O threads for 50 GB/s in {name} chunks", alone, beside=fuller)
