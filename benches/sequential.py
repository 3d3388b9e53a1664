#!/usr/bin/env python3
"""Sequential reads and overwrites of 1 GiB: `gpuferry bench` at its defaults against fio at its best."""

import argparse
import json
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from harness import build, fio, lay_out, run

FIO_SETTINGS = [("1M", 8), ("1M", 32), ("2M", 4), ("4M", 8), ("8M", 16)]


def fio_rate(file: Path, operation: str, block: str, depth: int) -> float:
    """One pass to warm up and three timed, as in `gpuferry bench`."""
    job = ["--name=job", f"--filename={file}", f"--rw={operation}", f"--bs={block}", f"--iodepth={depth}"]
    fio(*job)
    return float(fio(*job, "--loops=3")[0][operation]["bw_bytes"])


def describe(rates: list[float]) -> str:
    return f"{statistics.median(rates) / 1e9:.2f} GB/s ({min(rates) / 1e9:.2f} to {max(rates) / 1e9:.2f})"


def compare(program: Path, folder: Path, operation: str, rounds: int) -> None:
    bench = [str(program), "bench", f"--folder={folder}", "--io_size=1G", "--json"]
    ours: list[dict[str, float]] = []
    theirs: defaultdict[tuple[str, int], list[float]] = defaultdict(list)
    for turn in range(rounds):
        # gpuferry gets a new file each time, so fio does too.
        file = folder / "fio"
        lay_out(file, "1G")
        for index, setting in enumerate(FIO_SETTINGS):
            if index == turn % len(FIO_SETTINGS):
                ours.append(json.loads(run(bench + ["--read"] * (operation == "read"))))
            theirs[setting].append(fio_rate(file, operation, *setting))
        file.unlink()

    (block, depth), best = max(theirs.items(), key=lambda item: statistics.median(item[1]))
    rates = [result["bytes_per_second"] for result in ours]
    cpu = statistics.median(result["cpu_seconds_per_gib"] for result in ours)
    print(f"{operation}: {statistics.median(rates) / statistics.median(best):.2f}x fio")
    print(f"  gpuferry      {describe(rates)}, {cpu * 1000:.1f} ms of CPU per GiB")
    print(f"  fio {block} x {depth:<4} {describe(best)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a directory on the drive to measure")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    program = build() / "gpuferry"
    with tempfile.TemporaryDirectory(dir=arguments.folder.resolve()) as folder:
        for operation in ("read", "write"):
            compare(program, Path(folder), operation, arguments.rounds)


if __name__ == "__main__":
    main()
