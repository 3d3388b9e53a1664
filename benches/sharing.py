#!/usr/bin/env python3
"""Sharing one drive: an urgent reader beside a bulk writer against fio pairs, and two equal jobs.

Every user must be able to reach the folder.
"""

import json
import os
import random
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness import build, command_line, fio, lay_out, scratch

SECONDS = 3
FIO_WRITER_MEBIBYTES = [256, 32, 16, 8, 4, 2]
QUEUE_TIMES_US = [500, 1000, 2000]


@dataclass
class Load:
    bytes_per_second: float
    p99_seconds: float


@contextmanager
def daemon(programs: Path, folder: Path, queue_time_us: int) -> Iterator[Path]:
    socket, config = folder / "ferry.sock", folder / "ferry.toml"
    config.write_text(f"socket = 'ferry.sock'\nscheduler.queue_time_us = {queue_time_us}\n")
    serve = [str(programs / "gpuferry"), "serve", f"--config={config}"]
    with subprocess.Popen(serve, env=os.environ | {"GPUFERRY_LOG": "warn"}) as process:
        try:
            while not socket.exists() and process.poll() is None:
                time.sleep(0.01)
            yield socket
        finally:
            process.terminate()


def gpuferry(programs: Path, folder: Path, queue_time_us: int, *loads: str) -> list[Load]:
    """Runs the loads together. Each has a user of its own, and so is its own job."""
    with daemon(programs, folder, queue_time_us) as socket:
        clients = [
            subprocess.Popen(
                [folder / "load", *load.split(), str(SECONDS)],
                cwd=folder,
                env={"GPUFERRY_SOCKET": str(socket)},
                user=43000 + index,
                group=43000 + index,
                extra_groups=[],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            for index, load in enumerate(loads)
        ]
        for client in clients:
            assert client.stdout and client.stdout.readline() == b"ready\n", "a client failed"
        for client in clients:
            assert client.stdin
            client.stdin.close()
        results = [Load(**json.load(client.stdout)) for client in clients if client.stdout]
        assert all(client.wait() == 0 for client in clients), "a client failed"
        return results


def fio_pair(folder: Path, mebibytes: int) -> list[Load]:
    reader = ["--name=reader", f"--filename={folder / 'a'}", "--rw=read", "--iodepth=1"]
    writer = ["--name=writer", f"--filename={folder / 'b'}", "--rw=write", f"--iodepth={mebibytes // 2}"]
    common = ["--bs=2M", "--time_based", f"--runtime={SECONDS}", "--lat_percentiles=1"]
    jobs = fio(*common, *reader, *writer, mebibytes=mebibytes + 32)
    sides = jobs[0]["read"], jobs[1]["write"]
    return [Load(side["bw_bytes"], side["lat_ns"]["percentile"]["99.000000"] / 1e9) for side in sides]


def measure(contenders: dict[str, Callable[[], list[Load]]], rounds: int) -> None:
    results: defaultdict[str, list[list[Load]]] = defaultdict(list)
    for _ in range(rounds):
        for name in random.sample(list(contenders), len(contenders)):
            results[name].append(contenders[name]())
    print("| Pair | First's p99, ms | First, GB/s | Second, GB/s | Together, GB/s |\n|---|---|---|---|---|")
    for name in contenders:
        columns = [
            [runs[0].p99_seconds * 1e3 for runs in results[name]],
            *([runs[side].bytes_per_second / 1e9 for runs in results[name]] for side in (0, 1)),
            [sum(load.bytes_per_second for load in runs) / 1e9 for runs in results[name]],
        ]
        cells = [f"{statistics.median(it):.2f} ({min(it):.1f} to {max(it):.1f})" for it in columns]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    arguments = command_line(__doc__, rounds=5, parts=["priority", "shares"])
    programs = build()
    with scratch(arguments.folder) as name:
        folder = Path(name)
        (folder / "load").write_bytes((programs / "examples/load").read_bytes())
        for file in "ab":
            lay_out(folder / file, "1G")
        for path in [folder, *folder.iterdir()]:
            path.chmod(0o777 if path.name in "ab" else 0o755)

        ours = partial(gpuferry, programs, folder)
        pair = "a read urgent 2M 1", "b write bulk 2M 128"
        priority = {f"gpuferry, queue time {us} us": partial(ours, us, *pair) for us in QUEUE_TIMES_US}
        priority |= {f"fio, writer at {it} MiB": partial(fio_pair, folder, it) for it in FIO_WRITER_MEBIBYTES}
        shares = {
            f"{size} x {depth} beside x {16 * depth}": partial(
                ours, 1000, f"a read normal {size} {depth}", f"b read normal {size} {16 * depth}"
            )
            for size, depth in [("2M", 1), ("2M", 4), ("256K", 8)]
        }
        for title, contenders in ("priority", priority), ("shares", shares):
            if arguments.only in (None, title):
                measure(dict(contenders), arguments.rounds)


if __name__ == "__main__":
    main()
