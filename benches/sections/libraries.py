"""Whole files and KV-cache traffic from Python, against NIXL and KvikIO."""

import ctypes.util
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import data
import fio
import numpy as np
from contest import GIB, KIB, Contest, timed
from harness import ROOT, run
from processes import Worker
from rows import Against, Row, Series, fastest_first

from .host_movers import MOVERS, SCATTERED_SETTINGS, WHOLE_SETTINGS

BLOCK, BLOCKS_PER_REQUEST, STEPS = 32 * KIB, 1024, 16

Work = Callable[[str, str], float]
Race = Callable[[str, Work, Mapping[str, Sequence[str]], Callable[[], float] | None], Row]


def whole(operation: str, file: Path, sums: data.Words, name: str, setting: str) -> float:
    size = len(sums) * data.PAGE
    with closing(MOVERS[name](file, size, size, setting)) as mover:
        mover.whole("read")()
        data.spoil(mover.memory)
        seconds = timed(lambda: mover.whole(operation)())
        if operation == "read":
            data.check(mover.memory, sums, f"what {name} read")
        else:
            data.check_file(file, data.page_sums(mover.memory), f"what {name} wrote")
    return size / seconds


def traffic(file: Path, sums: data.Words, name: str, setting: str) -> float:
    """Reads go from the file's first half to the memory's, and writes between the second halves."""
    size, generator = len(sums) * data.PAGE, np.random.default_rng()
    count = min(BLOCKS_PER_REQUEST, size // 8 // BLOCK)

    def draw(nbytes: int, half: int) -> np.typing.NDArray[np.int32]:
        blocks = nbytes // BLOCK // 2
        return (generator.choice(blocks, count, replace=False) + half * blocks).astype(np.int32)

    steps = [[(draw(size // 4, half), draw(size, half)) for half in (0, 1)] for _ in range(STEPS + 2)]
    with closing(MOVERS[name](file, size // 4, BLOCK, setting)) as mover:
        mover.memory[:] = generator.bit_generator.random_raw(len(mover.memory))

        def move(first: int, last: int) -> None:
            for reads, writes in steps[first:last]:
                for wait in mover.scattered("read", *reads), mover.scattered("write", *writes):
                    wait()

        move(0, 2)
        seconds = timed(partial(move, 2, len(steps)))
        held = data.page_sums(mover.memory).reshape(-1, BLOCK // data.PAGE)
        (filled, sources), (emptied, targets) = steps[-1]
        if not np.array_equal(held[filled], sums.reshape(-1, BLOCK // data.PAGE)[sources]):
            raise data.WrongBytes(f"what {name} read")
        block = data.huge_memory(BLOCK)
        with data.opened(file, os.O_RDONLY | os.O_DIRECT) as descriptor:
            for source, target in zip(emptied, targets.tolist(), strict=True):
                os.preadv(descriptor, [block.data], target * BLOCK)
                data.check(block, held[source], f"what {name} wrote")
    return 2 * STEPS * count * BLOCK / seconds


@contextmanager
def rivals(contest: Contest) -> Iterator[Race]:
    """Gives a function that races the libraries at some work, each at its best setting."""
    variables = {"KVIKIO_COMPAT_MODE": "ON", "NIXL_LOG_LEVEL": "ERROR"}
    stand_in: dict[str, str] = {}
    if not ctypes.util.find_library("cuda"):
        source = ROOT / "benches/programs/no_gpu.c"
        run(["cc", "-shared", "-fPIC", source, "-o", contest.folder / "libcuda.so.1"])
        stand_in["LD_LIBRARY_PATH"] = str(contest.folder)
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(Worker(**variables, **(stand_in if name == "KvikIO" else {})))
            for name in MOVERS
        }

        def race(
            title: str, work: Work, settings: Mapping[str, Sequence[str]], drive: Callable[[], float] | None
        ) -> Row:
            rates = {name: partial(worker.call, work, name) for name, worker in workers.items()}
            picks = {name: contest.pick(f"{name}, {title}", settings[name], rates[name]) for name in rates}
            contenders: dict[str, Callable[[], float]] = {it: partial(rates[it], picks[it]) for it in rates}
            samples = contest.race(contenders | ({"fio": drive} if drive else {}), list(MOVERS)[1:])
            series = {name: Series(name, "GB/s", samples[name], picks.get(name, "")) for name in samples}
            best, *rest = fastest_first(map(series.pop, list(MOVERS)[1:]), series["gpuferry"])
            return Row(title, series.pop("gpuferry"), Against(best, 1), beside=[*rest, *series.values()])

        yield race


def whole_file(contest: Contest) -> Iterator[Row]:
    """All of an open file of 1 GiB, to or from new huge pages that one read has warmed. gpuferry is `read`
    and `write` at their defaults. NIXL is its POSIX back end, with its descriptor lists prepared. Both peers
    use O_DIRECT. Where there is no CUDA driver, KvikIO gets a stand-in that calls every pointer the host's.
    """
    file = contest.folder / "data"
    sums = data.create(file, contest.size(GIB))
    with rivals(contest) as race:
        # Reads come first, while the file's sums are known.
        for operation, title in ("read", "read"), ("write", "overwrite"):
            work = partial(whole, operation, file, sums)
            yield race(f"{title} from Python, 1 GiB, against NIXL and KvikIO", work, WHOLE_SETTINGS, None)


def kv_cache(contest: Contest) -> Iterator[Row]:
    """Each of 16 steps starts a read and a write of 1,024 pieces of 32 KiB, and waits for both. The pieces
    are scattered over a file of 1 GiB and over 256 MiB of memory, and each library has its views of them
    ready. The last step is checked. fio makes as many random reads and writes, 256 at a time.
    """
    file, size = contest.folder / "data", contest.size(GIB)
    sums = data.create(file, size)
    data.create(contest.folder / "fio", size)

    def drive() -> float:
        options = (
            f"--bs={BLOCK}",
            "--iodepth=256",
            "--iodepth_batch_submit=16",
            "--iodepth_batch_complete_max=256",
        )
        job = fio.jobs(*fio.job(contest.folder / "fio", "randrw"), *options)[0]
        return float(job["read"]["bw_bytes"] + job["write"]["bw_bytes"])

    with rivals(contest) as race:
        title = "KV cache: 1,024 pieces of 32 KiB, reads beside writes"
        yield race(title, partial(traffic, file, sums), SCATTERED_SETTINGS, drive)
