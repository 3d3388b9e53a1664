"""The libraries that move blocks between one file and host memory. These run in workers, one for each."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import data
import numpy as np
from contest import MIB
from numpy.typing import NDArray

Indices = NDArray[np.int32]
Wait = Callable[[], object]


class Mover(Protocol):
    """Holds its file open, and whatever description of each block it can prepare in advance."""

    memory: data.Words

    def whole(self, operation: str) -> Wait:
        """Starts to move all of the memory."""

    def scattered(self, operation: str, in_memory: Indices, in_file: Indices) -> Wait:
        """Starts to move these blocks."""

    def close(self) -> None: ...


class Ferry:
    def __init__(self, file: Path, size: int, block: int, _: str) -> None:
        import gpuferry

        self.ferry, self.block = gpuferry.default_client(), block
        self.handle, self.buffer = self.ferry.open(file, "in_place"), self.ferry.alloc(size)
        self.memory = data.words(self.buffer)
        self.views = [self.buffer[start : start + block] for start in range(0, size, block)]

    def whole(self, operation: str) -> Wait:
        wait: Wait = getattr(self.ferry, operation)(self.handle, self.buffer).result
        return wait

    def scattered(self, operation: str, in_memory: Indices, in_file: Indices) -> Wait:
        offsets = (in_file.astype(np.int64) * self.block).tolist()
        segments = zip(offsets, map(self.views.__getitem__, in_memory.tolist()), strict=True)
        wait: Wait = getattr(self.ferry, f"{operation}v")(self.handle, segments).result
        return wait

    def close(self) -> None:
        self.handle.close()


class Nixl:
    """Its POSIX back end, on a descriptor with O_DIRECT."""

    def __init__(self, file: Path, size: int, block: int, setting: str) -> None:
        from nixl_cu13 import nixl_agent, nixl_agent_config

        queue, _, piece = setting.partition(", ")
        block = min(int(piece.split()[0]) * MIB, size) if piece else block
        self.agent = nixl_agent("benchmark", nixl_agent_config(enable_prog_thread=False, backends=[]))
        self.agent.create_backend("POSIX", {f"use_{queue}": "true"})
        self.memory, self.descriptor = data.huge_memory(size), os.open(file, os.O_RDWR | os.O_DIRECT)
        self.all = np.arange(size // block, dtype=np.int32)

        def blocks(owner: str, kind: str, start: int, length: int, device: int) -> Any:
            self.agent.register_memory([(start, length, device, "")], kind)
            each = [(at, block, device) for at in range(start, start + length, block)]
            return self.agent.prep_xfer_dlist(owner, each, kind)

        self.in_memory = blocks("", "DRAM", self.memory.ctypes.data, size, 0)
        self.in_file = blocks("benchmark", "FILE", 0, file.stat().st_size, self.descriptor)

    def whole(self, operation: str) -> Wait:
        return self.scattered(operation, self.all, self.all)

    def scattered(self, operation: str, in_memory: Indices, in_file: Indices) -> Wait:
        # Merged blocks would be one long I/O, whatever the setting.
        request = self.agent.make_prepped_xfer(
            operation.upper(), self.in_memory, in_memory, self.in_file, in_file, skip_desc_merge=True
        )
        first = self.agent.transfer(request)

        def wait() -> None:
            state = first
            while state == "PROC":
                state = self.agent.check_xfer_state(request)
            request.release()
            if state != "DONE":
                raise RuntimeError(f"NIXL's {operation} failed")

        return wait

    def close(self) -> None:
        self.in_memory.release()
        self.in_file.release()
        os.close(self.descriptor)


class Kvikio:
    def __init__(self, file: Path, size: int, block: int, setting: str) -> None:
        import kvikio
        import kvikio.defaults

        threads, _, piece = setting.partition(", ")
        settings = {"num_threads": int(threads.split()[0]), "task_size": int((piece or "4").split()[0]) * MIB}
        kvikio.defaults.set(settings | {"auto_direct_io_read": True, "auto_direct_io_write": True})
        self.file, self.block, self.memory = kvikio.CuFile(file, "r+"), block, data.huge_memory(size)
        self.views = list(self.memory.reshape(-1, block // 8))

    def whole(self, operation: str) -> Wait:
        wait: Wait = getattr(self.file, f"p{operation}")(self.memory).get
        return wait

    def scattered(self, operation: str, in_memory: Indices, in_file: Indices) -> Wait:
        start, pairs = (
            getattr(self.file, f"p{operation}"),
            zip(in_memory.tolist(), in_file.tolist(), strict=True),
        )
        futures = [start(self.views[view], self.block, place * self.block) for view, place in pairs]
        return lambda: [future.get() for future in futures]

    def close(self) -> None:
        self.file.close()


MOVERS: dict[str, Callable[[Path, int, int, str], Mover]] = {
    "gpuferry": Ferry,
    "NIXL": Nixl,
    "KvikIO": Kvikio,
}
WHOLE_SETTINGS: dict[str, Sequence[str]] = {
    "gpuferry": [""],
    "NIXL": ["uring, 1 MiB", "uring, 16 MiB", "aio, 1 MiB", "aio, 16 MiB"],
    "KvikIO": ["4 threads, 4 MiB", "4 threads, 16 MiB", "16 threads, 4 MiB"],
}
SCATTERED_SETTINGS: dict[str, Sequence[str]] = {
    "gpuferry": [""],
    "NIXL": ["uring", "aio"],
    "KvikIO": ["4 threads", "16 threads", "64 threads"],
}
