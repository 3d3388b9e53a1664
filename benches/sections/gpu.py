"""Transfers and loads on a GPU. With --quick they also run on the CUDA double, and are not GPU speed."""

import errno
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import data
import fio
import models
from contest import GIB, MIB, Contest, NotMeasured, timed
from processes import Worker
from rows import Against, Row, Series, fastest_first

from . import gpu_loaders, gpu_movers
from .aio import EXTENSIONS
from .gpu_movers import PATHS, PEERS, PINNED

OPTIONAL = [*PEERS, "fastsafetensors", "InstantTensor"]


class Conditions:
    """What the host allows: the size to move, and whether a read can be made to come from the drive."""

    def __init__(self, contest: Contest, worker: Worker) -> None:
        kind = worker.call(gpu_movers.kind_of_gpu)
        if kind == "none":
            raise NotMeasured("this host has no GPU")
        if kind == "double" and not contest.is_quick:
            raise NotMeasured("the GPU is the CUDA double")
        self.on_double, self.size = kind == "double", contest.size(4 * GIB)
        trial, trial_size = contest.folder / "trial", contest.size(256 * MIB)
        rate = trial_size / timed(partial(data.create, trial, trial_size))
        if contest.is_short:
            # What the drive writes in half a second, rounded down to a power of two.
            self.size = contest.size(min(max(1 << int(rate / 2).bit_length() - 1, 128 * MIB), 4 * GIB))
        try:
            data.evict(trial)
            self.is_cold = True
        except data.StillCached:
            self.is_cold = False
        trial.unlink()

    def title(self, work: str) -> str:
        notes = ["the file may be cached"] * (not self.is_cold) + [
            "CUDA double: not GPU speed"
        ] * self.on_double
        return f"{work}, {self.size // MIB:,} MiB" + f" ({'; '.join(notes)})" * bool(notes)


def works(contest: Contest, name: str, trial: Callable[[], object]) -> bool:
    """Notes why a contender does not run, so that the others are still measured."""
    try:
        trial()
    except (OSError, RuntimeError, ImportError, data.WrongBytes) as error:
        has_no_gds = name == "gds" and isinstance(error, OSError) and error.errno == errno.EOPNOTSUPP
        is_excused = has_no_gds or (name in OPTIONAL and not isinstance(error, data.WrongBytes))
        (contest.left_out if is_excused else contest.failed)[name] = f"{type(error).__name__}: {error}"
        return False
    return True


def peers(contest: Contest, stack: ExitStack) -> dict[str, Worker]:
    """A process for each that is installed, since each sets cuFile up in its own way."""
    workers = {}
    for name, peer in PEERS.items():
        # DeepSpeed takes minutes to compile its extension.
        if find_spec(peer.package) and not (contest.is_short and peer.package == "deepspeed"):
            workers[name] = stack.enter_context(Worker(TORCH_EXTENSIONS_DIR=EXTENSIONS))
        elif not contest.is_short:
            contest.left_out[name] = f"{peer.package} is not installed"
    return workers


def moves(
    contest: Contest,
    host: Conditions,
    workers: dict[str, Worker],
    operation: str,
    file: Path,
    sums: data.Words,
) -> Iterator[Row]:
    contenders, picks = {}, dict[str, object]()
    for name, worker in workers.items():
        rate = partial(worker.call, gpu_movers.rate, name, operation, file, sums, host.is_cold)
        settings = PEERS[name].settings if name in PEERS else [""]
        if name not in contest.left_out | contest.failed and works(contest, name, partial(rate, settings[0])):
            picks[name] = contest.pick(f"{name} {operation}", settings, rate) if name in PEERS else ""
            contenders[name] = partial(rate, picks[name])
    if not contest.is_short and fio.is_usable():
        drive = partial(fio.sequential, file, operation, host.size)
        picks["fio"] = queue = contest.pick(f"fio {operation}", fio.QUEUES, drive)
        contenders["fio"] = partial(drive, queue)
    elif not contest.is_short:
        contest.left_out["fio"] = "it must be installed, and needs root"
    series = {
        name: Series(name, "GB/s", rates, picks[name]) for name, rates in contest.race(contenders, ()).items()
    }
    against = Against(series.pop(PINNED)) if PINNED in series else None
    beside = [it for name, it in series.items() if name not in PATHS]
    for name in PATHS:
        if name in series:
            yield Row(host.title(f"{operation} by {name}"), series[name], against, beside=beside)


def transfers(contest: Contest) -> Iterator[Row]:
    """An evicted file into a tensor on GPU 0, and back over it with no fsync. The ceilings are a copy from or
    to pinned memory, and fio into host memory.
    """
    with ExitStack() as stack:
        worker = stack.enter_context(Worker())
        host, file = Conditions(contest, worker), contest.folder / "data"
        sums = data.create(file, host.size)
        workers = dict.fromkeys([*PATHS, PINNED], worker) | peers(contest, stack)
        # Reads come first, while the file's sums are known.
        for operation in "read", "write":
            yield from moves(contest, host, workers, operation, file, sums)


def loads(contest: Contest) -> Iterator[Row]:
    """An evicted model into new tensors on GPU 0, all in one process. The ratio is to the fastest peer."""
    with Worker() as worker:
        host, contenders, picks = Conditions(contest, worker), {}, dict[str, str]()
        files = {suffix: contest.folder / f"model{suffix}" for suffix in (".safetensors", ".pt")}
        digests = {suffix: worker.call(models.create, file, host.size) for suffix, file in files.items()}
        for name, settings in gpu_loaders.SETTINGS.items():
            # These load the real CUDA runtime themselves, which does not work on the double.
            if name in OPTIONAL and (host.on_double or not find_spec(name.lower())):
                continue
            suffix = ".pt" if name == "torch.load" else ".safetensors"
            rate = partial(worker.call, gpu_loaders.rate, name, files[suffix], digests[suffix], host.is_cold)
            if works(contest, name, partial(rate, settings[0])):
                picks[name] = contest.pick(f"{name} load", settings, rate) if settings[1:] else ""
                contenders[name] = partial(rate, picks[name])
        rates = contest.race(contenders, ())
    series = {name: Series(name, "GB/s", rates[name], picks[name]) for name in rates}
    others = fastest_first(series.pop(name) for name in gpu_loaders.PEERS if name in series)
    for name, ours in series.items():
        yield Row(
            host.title(f"load by {name}"), ours, Against(others[0]) if others else None, beside=others[1:]
        )


def slowdowns(contest: Contest) -> Iterator[Row]:
    """Products of 8,192-square bfloat16 matrices, alone and while a thread of the same process reads without
    pause, as in a training job. A turn lasts 2 seconds, or 1 with --short.
    """
    seconds = 0.2 if contest.is_quick else 1 if contest.is_short else 2
    with Worker() as worker:
        host, file = Conditions(contest, worker), contest.folder / "data"
        multiply = partial(worker.call, gpu_movers.multiply, file, data.create(file, host.size))
        names = [name for name in (*PATHS, PINNED) if works(contest, name, partial(multiply, 0.1, name))]
        runs = contest.race({name: partial(multiply, seconds, name) for name in (None, *names)}, ())
    for name in names:
        slower = [alone / busy - 1 for (alone, _), (busy, _) in zip(runs[None], runs[name], strict=True)]
        moved = Series("moving meanwhile", "GB/s", [rate for _, rate in runs[name]])
        yield Row(host.title(f"slowdown by {name} reads"), Series(name, "%", slower), beside=[moved])
