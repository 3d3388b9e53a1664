#!/usr/bin/env python3
"""What recording and metrics cost the transfers, and how `trace merge` scales."""

import json
import os
import random
import signal
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness import build, command_line, describe, run, scratch

WORK = {
    "1 GiB transfers": ["--io_size=1G", "--loops=5"],
    "4 KiB, 64 in flight": [
        "--io_size=128M",
        "--random",
        "--block_size=4K",
        "--queue_depth=64",
        "--time_limit=2",
    ],
}
COLUMNS = ["GPUTL", "GRACT", "SMACT", "SMOCC", "FBUSD", "FBTTL", "DRAMA", "PCITX", "PCIRX", "TENSO", "POWER"]


@contextmanager
def running(command: list[str], ready: str) -> Iterator[None]:
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr and any(ready in line for line in process.stderr), f"{command} did not start"
        try:
            yield
        finally:
            process.send_signal(signal.SIGINT)
            rest = process.stderr.read()
        assert "missed" not in rest or "missed 0" in rest, rest


def rate(program: Path, folder: Path, work: list[str], observers: str) -> float:
    gpuferry = [str(program), f"--socket={folder}/s.sock"]
    with ExitStack() as stack:
        stack.enter_context(running([*gpuferry, "serve", *["--metrics=0"] * bool(observers)], "listening"))
        if "recording" in observers:
            stack.enter_context(
                running([*gpuferry, "trace", "record", f"--output={folder}/trace"], "Recording")
            )
        result = json.loads(run([*gpuferry, "bench", f"--folder={folder}", "--read", "--json", *work]))
    (folder / "trace").unlink(missing_ok=True)
    return float(result["bytes_per_second"])


def compare_overhead(program: Path, folder: Path, rounds: int) -> None:
    for title, work in WORK.items():
        rates: dict[str, list[float]] = {"": [], "metrics": [], "metrics and recording": []}
        for _ in range(rounds):
            for observers in random.sample(list(rates), len(rates)):
                rates[observers].append(rate(program, folder, work, observers))
        plain = rates.pop("")
        print(f"{title}: {describe(plain, 1e6)} MB/s")
        for observers, observed in rates.items():
            ratios = [one / other for one, other in zip(observed, plain, strict=True)]
            print(f"  with {observers}, round by round: {describe(ratios, 1)} times that", flush=True)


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
    for _ in range(min(rounds, 3)):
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
    arguments = command_line(__doc__, rounds=11, parts=["overhead", "merge"])
    program = build() / "gpuferry"
    with scratch(arguments.folder) as folder:
        for part, compare in ("overhead", compare_overhead), ("merge", compare_merges):
            if arguments.only in (None, part):
                compare(program, Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()
