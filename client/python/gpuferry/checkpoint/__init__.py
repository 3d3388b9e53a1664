"""Storage for torch.distributed.checkpoint, in the format of its FileSystemWriter and FileSystemReader.

dcp.async_save(state, storage_writer=gpuferry.checkpoint.Writer(path))
dcp.load(state, storage_reader=gpuferry.checkpoint.Reader(path))
"""

from ._buffers import buffer_bytes, release_buffers, set_buffer_limit
from ._reader import Reader
from ._writer import Writer

__all__ = ["Reader", "Writer", "buffer_bytes", "release_buffers", "set_buffer_limit"]
