"""Pins the integrations' buffers. GPU copies work without pinning, so a failure only makes them slower."""

import logging

from ._native import Buffer

_has_warned = False


def pin_if_possible(buffer: Buffer, gpu: int) -> None:
    global _has_warned
    try:
        buffer.pin(gpu)
    except OSError as error:
        if not _has_warned:
            _has_warned = True
            logging.getLogger("gpuferry").warning(
                "gpuferry: %d bytes of host memory could not be pinned (%s), so copies between it and the "
                "GPU are slower; check the free memory and `ulimit -l`",
                len(buffer),
                error,
            )
