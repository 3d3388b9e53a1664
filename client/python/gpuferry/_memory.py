"""Finds where a tensor, an array or a buffer keeps its bytes.

The bytes of an object are those of its elements in row-major order. If the object is not contiguous in
that order, a write uses a copy where the object can make one, and a read is refused.
"""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Union

from . import _captures, _imports, _native, _storages

# Address, length, whether it is on a GPU, and the object that keeps it allocated. For a write of a CUDA
# tensor, that is its storage.
Span = tuple[int, int, bool, object]

# A file offset and its memory. A strided range adds the length of each run and their stride in the file.
Range = Union[tuple[int, Span], tuple[int, Span, int, int]]

# The CUDA stream or streams that a transfer waits for. With None, a transfer of GPU memory waits for all.
Stream = Union[int, tuple[int, ...], None]

_DLPACK_ON_GPU = {1: False, 2: True, 3: False, 13: True}
_LEGACY_STREAM = 1


def describe(memory: Any, fills: bool) -> tuple[Span, Stream]:
    """Returns the memory's span and stream. `fills` is true if a read will write into the memory.

    Autograd counts a tensor that will be filled as changed in place, both now and when the read ends.
    """
    if type(memory) is _native.Buffer:
        on_gpu = (device := memory.device) != "cpu"
        return (memory.address, memory.nbytes, on_gpu, memory), _default_streams(
            lambda: device
        ) if on_gpu else None
    # If a library has not been imported, the object cannot be one of its types.
    if (torch := sys.modules.get("torch")) and isinstance(memory, torch.Tensor):
        return _tensor(torch, memory, fills, fills)
    if (numpy := sys.modules.get("numpy")) and isinstance(memory, numpy.ndarray):
        return _array(numpy, memory, fills), None
    if (interface := getattr(memory, "__cuda_array_interface__", None)) is not None:
        return _cuda_array(memory, interface, fills)
    try:
        view = memoryview(memory)
    except (TypeError, BufferError):
        if hasattr(memory, "__dlpack__"):
            return _dlpack(memory, fills)
        raise TypeError(
            f"cannot transfer a {type(memory).__name__}; give a tensor, an array, or an object with the "
            "buffer protocol, DLPack or __cuda_array_interface__"
        ) from None
    return _view(view, fills), None


def describe_for_later(memory: Any) -> Span:
    """The span of memory that later transfers may fill. Autograd sees no change, and no tensor is kept."""
    if (torch := sys.modules.get("torch")) and isinstance(memory, torch.Tensor):
        return _tensor(torch, memory, True, False)[0]
    return describe(memory, fills=True)[0]


def describe_all(segments: Iterable[tuple[int, Any]], fills: bool) -> tuple[list[Range], Stream]:
    ranges: list[Range] = []
    streams = set()
    for offset, memory in segments:
        # A request may have thousands of pieces, and its drive is idle until they have all been described.
        if type(memory) is _native.Buffer and (on_host := memory._host_span()):
            ranges.append((offset, on_host))
            continue
        span, stream = describe(memory, fills)
        ranges.append((offset, span))
        if span[2]:
            streams.add(stream)
    return ranges, merge_streams(streams)


def as_tuple(stream: Stream) -> tuple[int, ...]:
    return (stream,) if isinstance(stream, int) else stream or ()


def merge_streams(streams: Iterable[Stream]) -> Stream:
    """The streams that one transfer must wait for, given those of each of its GPU ranges."""
    distinct = set(streams)
    return None if None in distinct else tuple({it for stream in distinct for it in as_tuple(stream)}) or None


def _default_streams(device: Callable[[], str | int]) -> Stream:
    """Without a known stream: all streams or, during a graph capture, the current and legacy streams."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    _captures.watch()
    return _native.ALL_STREAMS, torch.cuda.current_stream(device()).cuda_stream, _LEGACY_STREAM


def _not_contiguous(kind: str, remedy: str) -> ValueError:
    return ValueError(f"the {kind} is not contiguous in row-major order; {remedy}")


def _check_writable(read_only: bool, fills: bool) -> None:
    if read_only and fills:
        raise ValueError("cannot read a file into read-only memory; give a writable buffer")


def is_dense(tensor: Any) -> bool:
    """Whether a torch tensor is a plain strided tensor, whose elements are all in its own storage."""
    torch = sys.modules["torch"]
    kind, plain = type(tensor), torch.Tensor
    is_plain = kind is plain or kind.__torch_dispatch__ is plain.__torch_dispatch__
    return is_plain and tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def _tensor(torch: Any, tensor: Any, in_place: bool, fills: bool) -> tuple[Span, Stream]:
    if not is_dense(tensor):
        raise TypeError(
            "only a dense, plain tensor has bytes to transfer; use to_local(), to_dense() or int_repr() first"
        )
    on_gpu = tensor.is_cuda
    if not (on_gpu or tensor.is_cpu):
        raise TypeError(f"cannot transfer a tensor on {tensor.device}; move it to cpu or cuda")
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        if in_place:
            raise _not_contiguous("tensor", "read into a contiguous one, and copy from that")
        _storages.check_allocated(tensor)
        tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # Keep the storage alive, not just the tensor: `tensor.data = ...` could free the tensor's memory.
    storage, address, nbytes = tensor.untyped_storage(), tensor.data_ptr(), tensor.nbytes
    owner = _native.TensorMemory(storage, address, nbytes, on_gpu, tensor if fills else None)
    if not on_gpu:
        return (address, nbytes, False, owner), None
    _imports.track(storage)
    stream = torch.cuda.current_stream(tensor.device).cuda_stream
    return (address, nbytes, True, owner if fills else storage), stream


def _array(numpy: Any, array: Any, fills: bool) -> Span:
    if array.dtype.hasobject:
        raise TypeError("an array of Python objects holds only pointers; convert it to a plain dtype")
    _check_writable(not array.flags.writeable, fills)
    if not array.flags.c_contiguous:
        if fills:
            raise _not_contiguous("array", "read into a contiguous one, and copy from that")
        array = numpy.ascontiguousarray(array)
    return array.__array_interface__["data"][0], array.nbytes, False, _owner_of(array, fills)


def _view(view: memoryview, fills: bool) -> Span:
    if view.format.lstrip("@=<>!") == "O":
        raise TypeError("a buffer of Python objects holds only pointers; convert it to plain numbers")
    _check_writable(view.readonly, fills)
    if not view.c_contiguous:
        if fills:
            raise _not_contiguous("buffer", "read into a contiguous one, and copy from that")
        view = memoryview(view.tobytes())
    address = _native.address_of(view.cast("B")) if view.nbytes else 0
    return address, view.nbytes, False, _owner_of(view, fills)


def _owner_of(view: Any, fills: bool) -> object:
    """What keeps the bytes of an array or a memoryview in place, given the object that they belong to."""
    torch, numpy, root = sys.modules.get("torch"), sys.modules.get("numpy"), view
    while True:
        if isinstance(root, memoryview):
            root = root.obj
        elif not (numpy and isinstance(root, numpy.ndarray)):
            break
        elif root.base is None:
            # NumPy refuses to resize an array that has a weak reference, even with `refcheck=False`.
            return view, weakref.ref(root)
        else:
            root = root.base
    if type(root) is _native.Buffer:
        return view
    if torch and isinstance(root, torch.Tensor):
        # One byte is enough to tell whether the storage still has the same memory.
        first = root.data_ptr(), min(root.nbytes, 1)
        return _native.TensorMemory(root.untyped_storage(), *first, False, root if fills else None)
    try:
        # While a memoryview lives, its object cannot be resized or closed. An array need not hold one.
        return view, memoryview(root)
    except (TypeError, ValueError, BufferError):
        return view


def _check_row_major(shape: Sequence[int], strides: Sequence[int] | None, unit: int) -> None:
    expected = unit
    for length, stride in zip(reversed(shape), reversed(strides or ())):
        if length > 1 and stride != expected and 0 not in shape:
            raise _not_contiguous("array", "give a contiguous copy")
        expected *= length


def _cuda_array(owner: object, interface: dict[str, Any], fills: bool) -> tuple[Span, Stream]:
    address, read_only = interface["data"]
    _check_writable(read_only, fills)
    if interface.get("mask") is not None:
        raise TypeError("cannot transfer a masked array; give its data without the mask")
    kind, size = interface["typestr"][1], int(interface["typestr"][2:].partition("[")[0])
    size *= 4 if kind == "U" else 1
    _check_row_major(interface["shape"], interface.get("strides"), size)
    nbytes, stream = size * math.prod(interface["shape"]), interface.get("stream")
    if stream is None:
        stream = _default_streams(lambda: _native.gpu_of(address)) if nbytes else _LEGACY_STREAM
    return (address or 0, nbytes, True, owner), stream


def _dlpack(memory: Any, fills: bool) -> tuple[Span, Stream]:
    on_gpu = _DLPACK_ON_GPU.get(int(memory.__dlpack_device__()[0]))
    if on_gpu is None:
        raise TypeError("the array is in neither host nor CUDA memory; copy it to one of those")
    # The DLPack producer makes this stream wait for its pending work.
    stream = _LEGACY_STREAM if on_gpu else None
    try:
        capsule = memory.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
    except TypeError:
        capsule = memory.__dlpack__(stream=stream)
    address, _, bits, shape, strides, read_only = _native.describe_capsule(capsule)
    _check_writable(read_only, fills)
    _check_row_major(shape, strides, 1)
    if bits % 8:
        raise TypeError(f"elements of {bits} bits may or may not be packed; give a view of the bytes")
    return (address, bits // 8 * math.prod(shape), on_gpu, capsule), stream
