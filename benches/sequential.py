#!/usr/bin/env python3
"""Sequential reads and overwrites of 1 GiB: `gpuferry bench` at its defaults against fio at its best."""

import json
import statistics
from collections import defaultdict
from pathlib import Path

from harness import build, command_line, describe, fio, lay_out, run, scratch

# Block size in MiB, and depth. fio reuses that much memory; only the last fills 1 GiB, as gpuferry does.
FIO_SETTINGS = [(1, 8), (1, 32), (2, 4), (4, 8), (4, 256)]


def fio_rate(file: Path, operation: str, block: int, depth: int) -> float:
    """One pass to warm up and three timed, as in `gpuferry bench`."""
    job = ["--name=job", f"--filename={file}", f"--rw={operation}", f"--bs={block}M", f"--iodepth={depth}"]
    fio(*job, mebibytes=block * depth + 32)
    return float(fio(*job, "--loops=3", mebibytes=block * depth + 32)[0][operation]["bw_bytes"])


def compare(program: Path, folder: Path, operation: str, rounds: int) -> None:
    bench = [str(program), "bench", f"--folder={folder}", "--io_size=1G", "--json"]
    ours: list[dict[str, float]] = []
    theirs: defaultdict[tuple[int, int], list[float]] = defaultdict(list)
    for turn in range(rounds):
        # gpuferry gets a new file each time, so fio does too.
        file = folder / "fio"
        lay_out(file, "1G")
        for index, setting in enumerate(FIO_SETTINGS):
            if index == turn % len(FIO_SETTINGS):
                ours.append(json.loads(run(bench + ["--read"] * (operation == "read"))))
            theirs[setting].append(fio_rate(file, operation, *setting))
        file.unlink()

    best = max(theirs.values(), key=statistics.median)
    rates = [result["bytes_per_second"] for result in ours]
    cpu = statistics.median(result["cpu_seconds_per_gib"] for result in ours)
    print(f"{operation}: {statistics.median(rates) / statistics.median(best):.2f}x the best of fio")
    print(f"  gpuferry      {describe(rates)} GB/s, {cpu * 1000:.1f} ms of CPU per GiB")
    for (block, depth), their_rates in theirs.items():
        print(f"  fio {block}M x {depth:<4} {describe(their_rates)} GB/s", flush=True)


def main() -> None:
    arguments = command_line(__doc__, rounds=9)
    program = build() / "gpuferry"
    with scratch(arguments.folder) as folder:
        for operation in ("read", "write"):
            compare(program, Path(folder), operation, arguments.rounds)


if __name__ == "__main__":
    main()
