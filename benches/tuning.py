#!/usr/bin/env python3
"""The pick of `gpuferry tune` against the best of an exhaustive, repeated sweep by `gpuferry bench`."""

import itertools
import json
import random
import statistics
import time
from pathlib import Path

from harness import build, command_line, run, scratch

MIB = 1 << 20


def flags(block: int, depth: int, parallel: int, single: bool, sequential: bool) -> str:
    words = f"--block_size={block // MIB}M --queue_depth={depth} --io_parallel={parallel}"
    return words + " --single_submit" * single + " --sequential_requests" * sequential


def sweep(program: Path, folder: str, settings: list[str], rounds: int) -> dict[str, float]:
    """Each setting's median sum of read and write speed, over interleaved rounds."""
    sums: dict[str, list[float]] = {setting: [] for setting in settings}
    for _ in range(rounds):
        for setting in random.sample(settings, len(settings)):
            bench = [
                str(program),
                "bench",
                f"--folder={folder}",
                "--io_size=400M",
                "--json",
                *setting.split(),
            ]
            speeds = [json.loads(run(bench + side))["bytes_per_second"] for side in (["--read"], [])]
            sums[setting].append(sum(speeds))
    return {setting: statistics.median(values) for setting, values in sums.items()}


def main() -> None:
    arguments = command_line(__doc__, rounds=3)
    program = build() / "gpuferry"
    with scratch(arguments.folder) as folder:
        started = time.monotonic()
        aio = json.loads(run([program, "tune", "--nvme_dir", folder, "--log_dir", folder, "--json"]))["aio"]
        sizes = aio["block_size"], aio["queue_depth"], aio["intra_op_parallelism"]
        pick = flags(*sizes, aio["single_submit"], not aio["overlap_events"])
        print(f"tune took {time.monotonic() - started:.0f} s and picked {pick}", flush=True)

        both = False, True
        every = [flags(*it) for it in itertools.product((MIB, 8 * MIB), (32, 128), (1, 2, 4, 8), both, both)]
        speeds = sweep(program, folder, every, arguments.rounds)
        # The highest of 64 noisy figures is partly luck, so the leaders are measured again too.
        leaders = sorted(speeds, key=lambda setting: -speeds[setting])[:3]
        again = sweep(program, folder, list({pick, *leaders}), 5 * arguments.rounds)
        for setting, speed in sorted(again.items(), key=lambda item: -item[1]):
            print(f"{speed / 1e9:6.2f} GB/s, read plus write: {setting}")
        print(f"the pick has {again[pick] / max(again[it] for it in leaders):.3f}x the best leader's speed")


if __name__ == "__main__":
    main()
