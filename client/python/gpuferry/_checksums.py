"""The CRC-32 that a zip holds for a tensor's bytes.

GPU bytes are copied to the host a second time for it, a few pieces at once, so that the write itself
can take any route.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from . import _native
from ._client import tensor_in
from ._memory import Span
from ._pinning import pin_if_possible
from ._pool import Pool

MAX_IN_FLIGHT = 3
_PIECES = Pool(4 << 20, max_idle=MAX_IN_FLIGHT)


def computes_checksums() -> bool:
    """They can be turned off from PyTorch 2.6 on."""
    return bool(getattr(torch.serialization, "get_crc32_options", lambda: True)())


class Checksums:
    """Computes one file's CRCs. All are 0 after `torch.serialization.set_crc32_options(False)`."""

    def __init__(self) -> None:
        self._is_on = computes_checksums()
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._buffers: list[torch.Tensor] = []

    def of(self, span: Span, earlier: int = 0) -> int:
        """The CRC of a span that follows bytes whose CRC is `earlier`.

        On a GPU, it is computed after the work queued on the current stream.
        """
        address, nbytes, on_gpu, _ = span
        if not (self._is_on and nbytes):
            return earlier
        if not on_gpu:
            return _native.crc32(address, nbytes, earlier)
        storage: Any = span[3]

        def check() -> None:
            """Nothing stops a resize here, as a pending transfer does. It must not cause a wrong CRC."""
            if not 0 <= address - storage.data_ptr() <= storage.nbytes() - nbytes:
                raise ValueError("the tensor's storage has been freed or shrunk; keep it until the save ends")

        check()
        data = torch.empty(0, dtype=torch.uint8, device=storage.device)
        return self._from_gpu(
            data.set_(storage, address - storage.data_ptr(), (nbytes,), (1,)), check, earlier
        )

    def _buffer(self, index: int, gpu: torch.device) -> torch.Tensor:
        if index == len(self._buffers):
            pin_if_possible(buffer := _PIECES.borrow(), gpu.index)
            self._buffers.append(tensor_in(buffer, 0, (len(buffer),), torch.uint8))
        return self._buffers[index]

    def _from_gpu(self, data: torch.Tensor, check: Callable[[], None], checksum: int) -> int:
        if data.device not in self._streams:
            self._streams[data.device] = torch.cuda.Stream(data.device)
        stream = self._streams[data.device]
        pieces = data.split(_PIECES.nbytes)
        buffers = [self._buffer(index, data.device) for index in range(min(len(pieces), MAX_IN_FLIGHT))]
        copies: deque[tuple[torch.Tensor, torch.cuda.Event]] = deque()

        def add_oldest() -> None:
            nonlocal checksum
            on_host, copied = copies.popleft()
            copied.synchronize()
            checksum = _native.crc32(on_host.data_ptr(), len(on_host), checksum)
            check()

        stream.wait_stream(torch.cuda.current_stream(data.device))
        try:
            with torch.cuda.stream(stream):
                for index, piece in enumerate(pieces):
                    if len(copies) == len(buffers):
                        add_oldest()
                    on_host = buffers[index % len(buffers)][: len(piece)].copy_(piece, non_blocking=True)
                    copies.append((on_host, stream.record_event()))
            while copies:
                add_oldest()
        except BaseException:
            # The buffers return to the pool, so no copy into them may still be in flight.
            stream.synchronize()
            raise
        return checksum
