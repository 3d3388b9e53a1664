"""A C program against the same program in Rust."""

import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import data
import numpy as np
from contest import KIB, MIB, Contest, NotMeasured, take_turns
from harness import ROOT, run
from rows import Against, Row, Series

# The two differ by less than one turn's noise, so they need many more turns than other contenders do.
PAIRS_PER_ROUND = 12


def programs(contest: Contest) -> dict[str, Path]:
    library, rust = (contest.program.parent / name for name in ("libgpuferry_c.so", "examples/reads"))
    if not (library.exists() and rust.exists()):
        raise NotMeasured(f"libgpuferry_c.so and examples/reads were not built beside {contest.program}")
    link, program = contest.folder / "libgpuferry.so.0", contest.folder / "reads"
    link.symlink_to(library)
    flags = "-O2", f"-I{ROOT}/client/c", f"-Wl,-rpath,{contest.folder}"
    run(["cc", *flags, ROOT / "benches/programs/reads.c", link, "-o", program])
    return {"C": program, "Rust": rust}


def race(
    contest: Contest, contenders: dict[str, Path], offsets: data.Words, block: int, depth: int, passes: int
) -> dict[str, list[float]]:
    """Each program's reads per second, in each turn."""
    file = contest.folder / f"blocks-of-{block}"
    sums = data.create(file, len(offsets) * block)
    contest.settle()

    def rate(program: Path) -> float:
        command = [str(it) for it in (program, file, block, depth, passes)]
        done = subprocess.run(command, input=offsets.tobytes(), stdout=subprocess.PIPE, check=True)
        output = data.words(done.stdout)
        if not np.array_equal(output[1:], sums):
            raise data.WrongBytes(f"what {program} read")
        return passes * len(offsets) / (int(output[0]) / 1e9)

    turns = {name: partial(rate, program) for name, program in contenders.items()}
    return take_turns(turns, contest.rounds * (1 if contest.is_quick else PAIRS_PER_ROUND), lambda: None)


def reads(contest: Contest) -> Iterator[Row]:
    """One program in C and in Rust, which reads an open file into a shared buffer, with a transfer for each
    block and in C a batch for each transfer. Each turn is a new process, which reads the file once to warm up
    and then for the timing: 256 MiB eight times in order, 8 blocks of 16 MiB in flight, or 128 MiB twice in
    random order. A round has 12 pairs of turns, in alternating order. The ratio is the median over the pairs,
    and its brackets hold a 95% confidence interval.
    """
    contenders = programs(contest)

    def row(work: str, unit: str, scale: int, rates: dict[str, list[float]]) -> Row:
        c, rust = (Series(name, unit, [scale * rate for rate in rates[name]]) for name in contenders)
        return Row(work, c, Against(rust, 0.97))

    size = contest.size(256 * MIB)
    block = size // 16
    offsets = np.arange(0, size, block, dtype=np.uint64)
    yield row("sequential read from C", "GB/s", block, race(contest, contenders, offsets, block, 8, 8))

    offsets = np.arange(0, contest.size(128 * MIB), 4 * KIB, dtype=np.uint64)
    np.random.default_rng().shuffle(offsets)
    rates = race(contest, contenders, offsets, 4 * KIB, 64, 2)
    yield row("4 KiB random reads from C, 64 in flight", "thousand/s", 1, rates)
