"""The ways to move a file to and from GPU memory. These functions run in workers."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import data
import gpuferry
from contest import MIB, timed

from .aio import Setting


class Way(NamedTuple):
    """What to ask gpuferry for."""

    route: Literal["auto", "gds", "staged"]
    copy: Literal["daemon", "client"]

    def check(self, done: gpuferry.Completion) -> None:
        """A figure must not carry the name of a way that its bytes did not take."""
        if (done.route, done.copied_by) != ("host" if self.copy == "client" else self.route, self.copy):
            raise RuntimeError(f"{self} went by {done.route}, copied by {done.copied_by}: {done.reason}")


class Peer(NamedTuple):
    package: str
    settings: Sequence[Any]


PATHS = {"gds": Way("gds", "daemon"), "staged": Way("staged", "daemon"), "client copy": Way("auto", "client")}
PINNED = "pinned copy"
PEERS = {
    "KvikIO": Peer(
        "kvikio", ["4 threads, 16 MiB", "16 threads, 4 MiB", "16 threads, 16 MiB", "64 threads, 4 MiB"]
    ),
    "DeepSpeed GDS": Peer("deepspeed", [Setting(MIB, 128, 1), Setting(MIB, 32, 8), Setting(8 * MIB, 32, 8)]),
}


def kind_of_gpu() -> str:
    import torch

    if not torch.cuda.is_available():
        return "none"
    return "double" if "test double" in torch.cuda.get_device_name(0) else "real"


@cache
def tensors(size: int) -> tuple[Any, Any]:
    """On the GPU, and in pinned host memory."""
    import torch

    return torch.empty(size, dtype=torch.uint8, device="cuda:0"), torch.empty(
        size, dtype=torch.uint8, pin_memory=True
    )


@cache
def client(size: int, copy: str) -> gpuferry.Client:
    ferry = gpuferry.connect()
    if copy == "daemon":
        ferry.register(tensors(size)[0])
    return ferry


GDS_HANDLES: dict[Setting, Any] = {}


def gds_handle(setting: Setting, tensor: Any) -> Any:
    """The cuFile driver is set up for one handle's settings, so only one exists at a time."""
    from deepspeed.ops.op_builder import GDSBuilder

    if setting not in GDS_HANDLES:
        while GDS_HANDLES:
            GDS_HANDLES.popitem()[1].unpin_device_tensor(tensor)
        GDS_HANDLES[setting] = GDSBuilder().load().gds_handle(*setting.arguments())
        GDS_HANDLES[setting].pin_device_tensor(tensor)
    return GDS_HANDLES[setting]


def mover(name: str, operation: str, file: Path, size: int, setting: Any = "") -> Callable[[], object]:
    """Does the setting up, and gives the function to time, which returns when the bytes have arrived."""
    (tensor, pinned), reads = tensors(size), operation == "read"
    if way := PATHS.get(name):
        transfer = getattr(client(size, way.copy), operation)
        return lambda: way.check(transfer(file, tensor, route=way.route, copy=way.copy).result())
    if name == PINNED:
        return lambda: tensor.copy_(pinned) if reads else pinned.copy_(tensor)
    if name == "DeepSpeed GDS":
        handle = gds_handle(setting, tensor)
        return lambda: (handle.sync_pread if reads else handle.sync_pwrite)(tensor, str(file), 0)

    import kvikio
    import kvikio.defaults

    threads, _, mebibytes, _ = setting.split()
    kvikio.defaults.set({"num_threads": int(threads), "task_size": int(mebibytes) * MIB})

    def by_kvikio() -> None:
        with kvikio.CuFile(file, "r" if reads else "r+") as opened:
            (opened.pread if reads else opened.pwrite)(tensor).get()

    return by_kvikio


def spoil(size: int) -> data.Words:
    """Changes every page of the tensor by way of the host, so that no kernel is needed. Gives its bytes."""
    import torch

    tensor, pinned = tensors(size)
    memory = data.words(pinned.numpy())
    data.spoil(memory)
    tensor.copy_(pinned)
    torch.cuda.synchronize()
    return memory


def check_tensor(sums: data.Words, what: str) -> None:
    tensor, pinned = tensors(len(sums) * data.PAGE)
    pinned.copy_(tensor)
    data.check(data.words(pinned.numpy()), sums, what)


def rate(name: str, operation: str, file: Path, sums: data.Words, is_cold: bool, setting: Any) -> float:
    import torch

    size = len(sums) * data.PAGE
    move = mover(name, operation, file, size, setting)
    if name == PINNED:
        return size / timed(move)
    memory = spoil(size)
    os.sync()
    if is_cold:
        data.evict(file)
    seconds = timed(move) + timed(torch.cuda.synchronize)
    if operation == "read":
        check_tensor(sums, f"what {name} read")
    else:
        data.check_file(file, data.page_sums(memory), f"what {name} wrote")
    return size / seconds


def multiply(file: Path, sums: data.Words, seconds: float, name: str | None) -> tuple[float, float]:
    """Products per second, and the bytes per second that the named mover read meanwhile."""
    import torch

    size = len(sums) * data.PAGE
    spoil(size)
    # No kernel runs on the double.
    device, side = ("cuda:0", 8192) if kind_of_gpu() == "real" else ("cpu", 64)
    left, right, product = (torch.randn(side, side, dtype=torch.bfloat16, device=device) for _ in range(3))
    move, stop = mover(name, "read", file, size) if name else None, threading.Event()

    def keep_moving() -> float:
        count, started = 0, time.perf_counter()
        # On the default stream, each transfer would wait for the products.
        with torch.cuda.stream(torch.cuda.Stream()):
            while move and not (count and stop.is_set()):
                move()
                count += 1
        return count * size / (time.perf_counter() - started)

    torch.cuda.synchronize()
    with ThreadPoolExecutor(1) as pool:
        moving, count, started = pool.submit(keep_moving), 0, time.perf_counter()
        try:
            while time.perf_counter() - started < seconds:
                for _ in range(16):
                    torch.mm(left, right, out=product)
                torch.cuda.current_stream().synchronize()
                count += 16
            products = count / (time.perf_counter() - started)
        finally:
            stop.set()
        moved = moving.result()
    if name in PATHS:
        check_tensor(sums, f"what {name} read during the products")
    return products, moved
