"""A copy of the training state for an async save, and the order in which such saves run.

PyTorch starts a thread for each async save. Two saves at once would interleave their collectives, and
the older could commit last. So each save waits, on its own thread, for the previous one.
"""

from __future__ import annotations

import contextlib
import copy
import os
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed._shard.sharded_tensor.shard import Shard
from torch.distributed.tensor import DTensor

from .._client import tensor_in
from .._memory import is_dense
from .._pinning import pin_if_possible
from . import _buffers
from ._plain import check_allocated

# A tensor of at least this size is page-aligned, both in a snapshot and in a file.
PAGE_ALIGNED = 64 << 10
# If no thread starts to save a snapshot within this time, later saves stop waiting for it.
_UNCLAIMED_SECONDS = 120


class _Turn:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = weakref.ref(snapshot)
        self.creator, self.created = threading.current_thread(), time.monotonic()
        self.saver: threading.Thread | None = None

    def is_over(self) -> bool:
        if self.snapshot() is None:
            # The saver's thread frees the tensors, and so their buffer, just after the snapshot.
            saver, self.saver = self.saver, None
            if saver is not None and saver not in (self.creator, threading.current_thread()):
                saver.join(0.05)
            return True
        if self.saver is None:
            return time.monotonic() - self.created > _UNCLAIMED_SECONDS
        return self.saver is self.creator or not self.saver.is_alive()


_turns: list[_Turn] = []
os.register_at_fork(after_in_child=_turns.clear)


def wait_for_earlier_saves() -> None:
    """Waits for all async saves or, on the thread of an async save, for those requested before it."""
    for turn in list(_turns):
        if turn.saver is threading.current_thread() and turn.snapshot() is not None:
            return
        while not turn.is_over():
            time.sleep(0.002)


class Snapshot(dict[str, Any]):
    """A copied state dict. A save waits for its turn when it first calls `items` or pickles the dict."""

    def __init__(self, state: Mapping[str, Any], begin: Callable[[], None], address: int) -> None:
        super().__init__(state)
        self._begin, self._address = begin, address
        self._turn = _Turn(self)
        _turns.append(self._turn)

    def _take_turn(self) -> None:
        if self._turn.saver in (None, self._turn.creator):
            self._turn.saver = threading.current_thread()
            if self._turn.saver is not self._turn.creator:
                _buffers.hand_to_saver(self._address)
                self._begin()
            wait_for_earlier_saves()

    def items(self) -> ItemsView[str, Any]:  # type: ignore[override]
        self._take_turn()
        return super().items()

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict, (list(self.items()),)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    """The tensors of a nested state that go into a snapshot's buffer."""
    if isinstance(value, ShardedTensor):
        yield from _tensors([shard.tensor for shard in value.local_shards()])
    elif isinstance(value, DTensor):
        yield from _tensors(value._local_tensor)
    elif isinstance(value, torch.Tensor):
        if is_dense(value):
            yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


def _rebuild(value: Any, copies: dict[int, torch.Tensor]) -> Any:
    """A deep copy of a nested state. `copies` has the copies of its `_tensors`, by the originals' ids."""
    if isinstance(value, ShardedTensor):
        shards = [Shard(_rebuild(shard.tensor, copies), shard.metadata) for shard in value.local_shards()]
        sharded = torch.Tensor._make_wrapper_subclass(type(value), value.size(), dtype=value.dtype)
        vars(sharded).update(vars(value), _local_shards=shards)
        return sharded
    if isinstance(value, DTensor):
        # The constructor keeps the local tensor where it is, whatever the mesh's device.
        return type(value)(_rebuild(value._local_tensor, copies), value._spec, requires_grad=False)
    if isinstance(value, torch.Tensor):
        return copies[id(value)] if id(value) in copies else value.detach().clone()
    if isinstance(value, Mapping):
        originals = dict(value.items())
        # The copy of a model's state dict keeps its `_metadata`.
        mapping = copy.copy(value) if type(value) is OrderedDict else {}
        mapping.update((key, _rebuild(item, copies)) for key, item in originals.items())
        return _like(value, mapping, originals.values(), mapping.values())
    if isinstance(value, (list, tuple)):
        items = [_rebuild(item, copies) for item in value]
        return _like(value, items if isinstance(value, list) else tuple(items), value, items)
    return copy.deepcopy(value)


def _like(container: Any, plain: Any, originals: Iterable[Any], copies: Iterable[Any]) -> Any:
    """Gives the `plain` copy of a container that container's class, if the class can be copied."""
    if type(container) is type(plain):
        return plain
    try:
        return copy.deepcopy(container, dict(zip(map(id, originals), copies)))
    except Exception:
        return plain


def take(state: Mapping[str, Any], begin: Callable[[], None]) -> Snapshot:
    """Copies the state into a snapshot. `begin` is called later, on the thread that saves the snapshot."""
    tensors = {id(tensor): tensor for tensor in _tensors(state)}
    places, size = {}, 0
    for key, tensor in tensors.items():
        places[key] = size + -size % (4096 if tensor.nbytes >= PAGE_ALIGNED else 64)
        size = places[key] + tensor.nbytes

    _turns[:] = [turn for turn in _turns if not turn.is_over()]
    buffer = _buffers.borrow(size)
    if buffer is None and size <= _buffers.limit():
        wait_for_earlier_saves()
        buffer = _buffers.borrow(size)
    gpus = {tensor.device for tensor in tensors.values() if tensor.is_cuda}
    if buffer is not None and gpus:
        pin_if_possible(buffer, next(iter(gpus)).index)

    copies = {}
    with torch.no_grad(), contextlib.ExitStack() as at_end:
        # Wait for the GPU copies even after a failure, since the buffer is then reused or unpinned.
        for gpu in gpus:
            at_end.callback(torch.cuda.current_stream(gpu).synchronize)
        for key, tensor in tensors.items():
            shape, dtype = tensor.shape, tensor.dtype
            staged = (
                torch.empty(shape, dtype=dtype, device="cpu")
                if buffer is None
                else tensor_in(buffer, places[key], shape, dtype)
            )
            check_allocated(tensor)
            staged.copy_(tensor, non_blocking=tensor.is_cuda)
            # Keep the tensor's class and attributes, which may tell the planner that it is a shard.
            copies[key] = (
                staged.as_subclass(type(tensor)) if hasattr(tensor, "__create_write_items__") else staged
            )
            vars(copies[key]).update(vars(tensor))
        return Snapshot(_rebuild(state, copies), begin, 0 if buffer is None else buffer.address)
