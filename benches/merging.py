#!/usr/bin/env python3
"""How `trace merge` scales."""

import os
import random
import statistics
import subprocess
import time
from pathlib import Path

from harness import build, command_line, describe, scratch

COLUMNS = ["GPUTL", "GRACT", "SMACT", "SMOCC", "FBUSD", "FBTTL", "DRAMA", "PCITX", "PCIRX", "TENSO", "POWER"]


def write_logs(folder: Path, mebibytes: int) -> None:
    header = f"#Entity    {'  '.join(COLUMNS)}\nID\n"
    rows = (
        f"GPU {row % 8}      {''.join(f'{random.random():<14.3f}' for _ in COLUMNS)}\n"
        for row in range(8 * 14)
    )
    block = header + "".join(rows)
    folder.mkdir()
    for trainer in range(8):
        (folder / f"dcgm.{trainer}").write_text(block * ((mebibytes << 17) // len(block)))


def compare_merges(program: Path, folder: Path, rounds: int) -> None:
    results: dict[int, list[tuple[float, int]]] = {100: [], 1024: []}
    for size in results:
        write_logs(folder / str(size), size)
    for _ in range(rounds):
        for size, runs in results.items():
            os.sync()
            merge: list[str | Path] = [
                program,
                "trace",
                "merge",
                folder / str(size),
                "--start=0",
                "--interval=1",
                "-o",
                folder / "out",
            ]
            started = time.monotonic()
            with subprocess.Popen(merge, stderr=subprocess.DEVNULL) as process:
                peak = 0
                while process.poll() is None:
                    status = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()
                    peak = int(status[0]) if status else peak
                    time.sleep(0.02)
            assert process.returncode == 0
            runs.append((time.monotonic() - started, peak << 10))
            (folder / "out").unlink()
    for size, runs in results.items():
        seconds, peaks = zip(*runs, strict=True)
        print(f"merging {size} MiB: {describe(list(seconds), 1)} s, {max(peaks) >> 20} MiB resident")
    small, large = (statistics.median(it[0] for it in runs) for runs in results.values())
    print(f"  10.24 times the logs take {large / small:.1f} times as long")


def main() -> None:
    arguments = command_line(__doc__, rounds=3)
    program = build() / "gpuferry"
    with scratch(arguments.folder) as folder:
        compare_merges(program, Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()
