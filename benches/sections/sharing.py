"""Sharing one drive: many clients, an urgent reader beside a writer or a new buffer, and two equal jobs."""

import json
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import data
import fio
import gpuferry
from contest import GIB, MIB, Contest
from harness import ROOT
from processes import Daemon, bench, serving
from rows import Against, Row, Series

PAIR = "a read urgent 2M 1", "b write bulk 2M 128"


class Load(NamedTuple):
    bytes_per_second: float
    p99_seconds: float
    worst_seconds: float


def seconds(contest: Contest) -> int:
    return 1 if contest.is_quick else 2


def prepare(contest: Contest) -> data.Words:
    """Two files, and the example `load`, where every user can use them. Returns the second's page sums."""
    folders = contest.program.parent, ROOT / "target/release"
    if not (found := [it / "examples/load" for it in folders if (it / "examples/load").exists()]):
        raise FileNotFoundError("the example `load` is missing: cargo build --release --examples")
    shutil.copy(found[0], contest.folder)
    sums = [data.create(contest.folder / name, contest.size(512 * MIB)) for name in "ab"]
    for name, mode in (".", 0o755), ("load", 0o755), ("a", 0o666), ("b", 0o666):
        (contest.folder / name).chmod(mode)
    return sums[1]


def start_load(contest: Contest, daemon: Daemon, load: str, user: int) -> subprocess.Popen[bytes]:
    """A load with a user of its own, and so its own job. It runs once its input is closed."""
    client = subprocess.Popen(
        [contest.folder / "load", *load.split(), str(seconds(contest))],
        cwd=contest.folder,
        env={"GPUFERRY_SOCKET": daemon.socket},
        user=user,
        group=user,
        extra_groups=[],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    assert client.stdout and client.stdout.readline() == b"ready\n", "a client failed"
    return client


def result_of(client: subprocess.Popen[bytes]) -> Load:
    assert client.stdout
    output = client.stdout.read()
    assert client.wait() == 0, "a client failed"
    return Load(**json.loads(output))


def ferry_pair(contest: Contest, loads: tuple[str, ...], *settings: str) -> list[Load]:
    """Runs the loads together."""
    with serving(contest, *settings) as daemon, ExitStack() as stack:
        running = [
            stack.enter_context(start_load(contest, daemon, load, user))
            for user, load in enumerate(loads, 43000)
        ]
        for client in running:
            assert client.stdin
            client.stdin.close()
        return [result_of(client) for client in running]


def beside_buffer(contest: Contest, sums: data.Words, earlier_transfers: int, is_paced: bool) -> Load:
    """An urgent reader, while this process reads into a buffer that it has used so many times before."""
    step = len(sums) * data.PAGE
    path = json.dumps(str(contest.folder / "paced"), ensure_ascii=False)
    paced = f"folders.paced = {{ path = {path}, bytes_per_second = '600M' }}"
    with serving(contest, paced) as daemon, gpuferry.Client(daemon.socket) as client:
        memory = memoryview(client.alloc(contest.size(4 * GIB)))
        starts = (0, step) if is_paced else range(0, len(memory), step)
        segments = [(0, memory[start : start + step]) for start in starts]
        for _ in range(earlier_transfers):
            client.readv(contest.folder / "b", segments).result()
        data.spoil(data.words(memory))
        contest.settle()
        with start_load(contest, daemon, f"--pause=5 {PAIR[0]}", 43000) as reader:
            assert reader.stdin
            reader.stdin.close()
            time.sleep(0.1)
            client.readv("paced:b" if is_paced else contest.folder / "b", segments).result()
            result = result_of(reader)
        for _, part in segments:
            data.check(data.words(part), sums, "the large buffer")
        return result


def fio_pair(contest: Contest, mebibytes: int) -> list[Load]:
    reader = *fio.job(contest.folder / "a", "read"), "--iodepth=1"
    writer = *fio.job(contest.folder / "b", "write"), f"--iodepth={mebibytes // 2}"
    common = "--bs=2M", "--time_based", f"--runtime={seconds(contest)}", "--lat_percentiles=1"
    jobs = fio.jobs(*common, *reader, *writer, mebibytes=mebibytes)
    sides = jobs[0]["read"], jobs[1]["write"]
    return [
        Load(side["bw_bytes"], side["lat_ns"]["percentile"]["99.000000"] / 1e9, side["lat_ns"]["max"] / 1e9)
        for side in sides
    ]


def p99(name: str, runs: list[list[Load]]) -> Series:
    return Series(name, "ms", [reader.p99_seconds for reader, _ in runs])


def together(name: str, runs: list[list[Load]]) -> Series:
    return Series(name, "GB/s", [sum(load.bytes_per_second for load in pair) for pair in runs])


def clients(contest: Contest) -> Iterator[Row]:
    """`gpuferry bench --validate` with 16 processes that each read a file of 32 MiB, against one process
    and 512 MiB: a pass to warm up, and three timed from the common start to the last one's end.
    """

    def rate(count: int) -> float:
        size = contest.size(512 * MIB) // count
        return float(bench(contest, f"--multi_process={count}", f"--io_size={size}")["bytes_per_second"])

    rates = contest.race({count: partial(rate, count) for count in (16, 1)})
    one = Series("one client", "GB/s", rates[1])
    yield Row("16 clients on one drive, in total", Series("gpuferry", "GB/s", rates[16]), Against(one, 0.95))


def urgent(contest: Contest) -> Iterator[Row]:
    """For 2 seconds, a reader makes one 2 MiB read at a time while a writer offers 256 MiB: two users of one
    daemon, against two fio jobs. Beside them is a fio writer held to 8 MiB by hand. Only the counts of these
    bytes are checked.
    """
    prepare(contest)
    held = "fio held to 8 MiB"
    runs = contest.race(
        {
            "gpuferry": partial(ferry_pair, contest, PAIR),
            "fio": partial(fio_pair, contest, 256),
            held: partial(fio_pair, contest, 8),
        },
        ["fio"],
        lambda pair: pair[0].p99_seconds,
    )
    ours, theirs, by_hand = (p99(*it) for it in runs.items())
    yield Row("urgent reader beside a bulk writer, p99", ours, Against(theirs, 10, "lower"), beside=[by_hand])
    ours, theirs, by_hand = (together(*it) for it in runs.items())
    yield Row("that reader and writer together", ours, Against(theirs), beside=[by_hand])


def new_buffer(contest: Contest) -> Iterator[Row]:
    """For 2 seconds, an urgent reader makes one 2 MiB read every 5 ms, while another job fills a buffer of
    4 GiB at full speed. A cloud disk that reaches its quota stalls every reader, so the job also runs held to
    600 MiB/s, and then fills 1 GiB. The daemon maps the buffer for its first transfer, and registers it
    during that or, before Linux 7.2, during its second. The control is its fourth, when it is registered.
    """
    sums = prepare(contest)
    (contest.folder / "paced").mkdir()
    (contest.folder / "paced/b").hardlink_to(contest.folder / "b")
    earlier = {"first": 0, "second": 1, "fourth": 3}
    for speed, is_paced in ("at full speed", False), ("at 600 MiB/s", True):
        turns = {name: partial(beside_buffer, contest, sums, earlier[name], is_paced) for name in earlier}
        waits = {name: [it.worst_seconds for it in loads] for name, loads in contest.race(turns, ()).items()}
        control = Series("beside a registered buffer", "ms", waits.pop("fourth"))
        for name, worst in waits.items():
            work = f"urgent reader beside a new 4 GiB buffer's {name} transfer {speed}, worst wait"
            yield Row(work, Series("gpuferry", "ms", worst), limit=10, beside=[control])


def queues(contest: Contest) -> Iterator[Row]:
    """The pair of `urgent` at three queue times, each beside fio pairs whose writer is held by hand."""
    prepare(contest)
    depths = {500: (2, 4), 1000: (8, 16), 2000: (32, 256)}
    pairs = {f"{us}": partial(ferry_pair, contest, PAIR, f"scheduler.queue_time_us = {us}") for us in depths}
    pairs |= {f"fio at {it} MiB": partial(fio_pair, contest, it) for some in depths.values() for it in some}
    runs = contest.race(pairs, ())
    for us, some in depths.items():
        for title, series in ("reader's p99", p99), ("together", together):
            beside = [series(f"fio at {it} MiB", runs[f"fio at {it} MiB"]) for it in some]
            yield Row(f"queue time {us} µs, {title}", series("gpuferry", runs[f"{us}"]), beside=beside)


def shares(contest: Contest) -> Iterator[Row]:
    """Two users read for 2 seconds, and the second keeps 64 transfers of 2 MiB in flight. Their sum is
    compared with what the second reads alone.
    """
    prepare(contest)
    deep = "b read normal 2M 64"
    loads: dict[str, tuple[str, ...]] = {
        f"{depth} × {size}": (f"a read normal {size} {depth}", deep)
        for size, depth in [("2M", 1), ("2M", 4), ("256K", 8)]
    }
    turns = {name: partial(ferry_pair, contest, it) for name, it in ({"alone": (deep,)} | loads).items()}
    results = contest.race(turns, figure=lambda pair: sum(load.bytes_per_second for load in pair))
    alone = together("the deep job alone", results.pop("alone"))
    for queue, runs in results.items():
        each = [
            Series(name, "GB/s", [pair[index].bytes_per_second for pair in runs])
            for index, name in enumerate(["the shallow job", "the deep job"])
        ]
        work = f"a deep job beside one with {queue} in flight, together"
        yield Row(work, together("gpuferry", runs), Against(alone, 0.9), beside=each)
