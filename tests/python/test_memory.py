"""Every kind of memory, on the host and on a GPU."""

import array
import ctypes
import errno
import gc
import mmap
import signal
import weakref

import gpuferry
import numpy
import pytest
import torch
from support import MIB, Daemon, eventually, noise, on_double, raw

DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int16,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.float64,
    torch.complex64,
]


class OnlyDLPack:
    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


class OnlyCudaInterface:
    def __init__(self, inner, **changes):
        self.inner, self.__cuda_array_interface__ = inner, inner.__cuda_array_interface__ | changes


def filled(seed, count, device="cpu"):
    return torch.frombuffer(bytearray(noise(seed, count)), dtype=torch.uint8).to(device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_tensors_of_any_dtype_round_trip(ferry, folder, dtype, device):
    source = (
        (filled(1, 8 * 3 * 100_003) % (2 if dtype is torch.bool else 255)).view(dtype).view(3, -1).to(device)
    )
    assert ferry.write(folder / "f", source, offset=5).result().bytes == source.nbytes
    assert (folder / "f").read_bytes() == bytes(5) + raw(source)
    back = torch.nn.Parameter(torch.empty_like(source), requires_grad=dtype is torch.float64)
    done = ferry.read("data:f", back, 5).result()
    assert raw(back) == raw(source)
    assert ("client_staging" in done.fallbacks, done.copied_by is None) == (device == "cpu", device == "cpu")
    if on_double():
        assert done.route == ("host" if device == "cpu" else "gds")


@pytest.mark.parametrize(
    "make",
    [
        bytearray,
        lambda n: mmap.mmap(-1, n),
        lambda n: array.array("d", bytes(n)),
        lambda n: (ctypes.c_int * (n // 4))(),
        lambda n: memoryview(bytearray(n + 3))[3:],
        lambda n: numpy.zeros((n // 16, 2), "datetime64[s]"),
        lambda n: OnlyDLPack(numpy.zeros((2, n // 8), "f4")),
        lambda n: OnlyDLPack(torch.empty(n // 2, dtype=torch.bfloat16, device="cuda")),
        lambda n: OnlyCudaInterface(torch.empty((4, n // 16), device="cuda")),
        lambda n: gpuferry.default_client().alloc(n + 1, device=1)[1:],
    ],
)
def test_other_kinds_of_memory_round_trip(ferry, folder, make):
    data, memory = noise(1, 5 * MIB + 16), make(5 * MIB + 16)
    (folder / "in").write_bytes(data)
    ferry.read("data:in", memory).result()
    ferry.write("data:out", memory, mode="atomic").result()
    assert (folder / "out").read_bytes() == data


def test_views_of_shared_memory_need_no_copy(ferry, folder):
    data, buffer = noise(1, 4 * MIB), ferry.alloc(6 * MIB)
    (folder / "f").write_bytes(data)
    # The arrays that an older NumPy makes from DLPack are read-only.
    imported = numpy.from_dlpack(buffer)
    views = [
        buffer[:MIB],
        torch.from_dlpack(buffer)[MIB : 2 * MIB].view(torch.bfloat16),
        (imported if imported.flags.writeable else numpy.frombuffer(buffer, "u1"))[2 * MIB : 3 * MIB],
        memoryview(buffer)[3 * MIB : 4 * MIB],
    ]
    done = ferry.readv(folder / "f", [(index * MIB, view) for index, view in enumerate(views)]).result()
    assert (done.bytes, done.bytes_bounced, done.reason) == (4 * MIB, 0, "")
    assert bytes(buffer) == data + bytes(2 * MIB)
    assert 0 < done.timing.storage <= done.timing.total
    assert ferry.read(folder / "f", ferry.empty((2, 512), torch.float32)).result().bytes_bounced == 0


def test_scattered_memory_is_written_in_order_and_never_read_into(ferry, folder):
    grid = numpy.arange(12, dtype="i4").reshape(3, 4)
    waves = torch.tensor([1 + 2j, 3 - 4j])
    cases = [
        (grid.T, grid.T.tobytes()),
        (torch.from_numpy(grid).t(), grid.T.tobytes()),
        (torch.from_numpy(grid)[0].expand(2, 4), grid[0].tobytes() * 2),
        (memoryview(bytearray(b"abcdef"))[::2], b"ace"),
        (waves.conj(), waves.numpy().conj().tobytes()),
    ]
    for memory, expected in cases:
        ferry.write("data:f", memory, mode="atomic").result()
        assert (folder / "f").read_bytes() == expected
        with pytest.raises(ValueError, match="not contiguous"):
            ferry.read("data:f", memory)
    for memory in OnlyDLPack(grid.T), OnlyCudaInterface(torch.empty(3, 4, device="cuda").t()):
        with pytest.raises(ValueError, match="not contiguous"):
            ferry.write("data:f", memory)


def test_what_has_no_plain_bytes_is_refused(ferry):
    freed = torch.ones(8)
    freed.untyped_storage().resize_(0)
    for memory, kind, words in [
        ("text", TypeError, "cannot transfer a str"),
        (numpy.array([object()]), TypeError, "pointers"),
        (torch.empty(3, device="meta"), TypeError, "meta"),
        (torch.eye(2).to_sparse(), TypeError, "to_dense"),
        (freed, ValueError, "freed"),
        (OnlyCudaInterface(torch.empty(1, device="cuda"), data=(4096, False)), OSError, "not GPU memory"),
    ]:
        with pytest.raises(kind, match=words):
            ferry.write("data:f", memory)
    for memory in b"abc", numpy.frombuffer(b"abc", "u1"), OnlyDLPack(numpy.frombuffer(b"abc", "u1")):
        # Before 2.1, NumPy itself refuses to export a read-only array.
        is_exported = numpy.lib.NumpyVersion(numpy.__version__) >= "2.1.0" or type(memory) is not OnlyDLPack
        with pytest.raises(ValueError if is_exported else BufferError, match="read-?only"):
            ferry.read("data:f", memory)


def test_memory_lives_until_the_end_and_no_longer(daemon, ferry, folder):
    source = numpy.frombuffer(noise(1, 2 * MIB), "u1").copy()
    # The write cannot end while the daemon is stopped, however long the collection takes.
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        alive, future = weakref.ref(source), ferry.write("data:f", source)
        del source, future
        gc.collect()
        assert alive() is not None
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    eventually("the array is let go", lambda: alive() is None)
    assert (folder / "f").read_bytes() == noise(1, 2 * MIB)

    growing = bytearray(10)
    future = ferry.read("data:f", growing)
    future.result()
    growing.extend(b"more")


def pooled(count):
    """GPU memory that CUDA IPC refuses, as under PyTorch's cudaMallocAsync backend."""
    anchor, address = torch.empty(1, device="cuda"), ctypes.c_uint64()
    torch.cuda.synchronize()
    assert (
        ctypes.CDLL("libcuda.so.1").cuMemAllocAsync(ctypes.byref(address), ctypes.c_size_t(count), None) == 0
    )
    interface = OnlyCudaInterface(
        anchor, data=(address.value, False), shape=(count,), typestr="|u1", strides=None
    )
    return torch.as_tensor(interface, device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("exportable", [True, False])
def test_a_slice_of_a_gpu_allocation_is_read_exactly(ferry, folder, exportable):
    whole = torch.empty(32 * MIB, dtype=torch.uint8, device="cuda") if exportable else pooled(32 * MIB)
    before, data, start = noise(1, 32 * MIB), noise(2, 4 * MIB), 9 * MIB + 24
    whole.copy_(filled(1, 32 * MIB))
    (folder / "f").write_bytes(data)
    done = ferry.read("data:f", whole[start : start + 4 * MIB]).result()
    assert raw(whole) == before[:start] + data + before[start + 4 * MIB :]
    assert "client_staging" not in done.fallbacks
    assert exportable or done.copied_by == "client"


@pytest.mark.gpu
def test_a_pinned_buffer_is_pinned_for_torch(ferry):
    assert not ferry.empty(MIB, torch.uint8).is_pinned()
    pinned = ferry.empty(MIB, torch.uint8, pin=True).copy_(filled(1, MIB))
    assert pinned.is_pinned()
    on_gpu = pinned.to("cuda", non_blocking=True)
    del pinned
    assert raw(on_gpu) == noise(1, MIB)


def test_a_gpu_buffer_is_a_tensor_by_either_protocol(ferry):
    buffer = ferry.alloc(1000, device="cuda:1")
    buffer[10:13] = b"abc"
    for tensor in torch.from_dlpack(buffer), torch.as_tensor(buffer, device="cuda:1"):
        assert (str(tensor.device), tensor.data_ptr(), raw(tensor[10:13])) == (
            "cuda:1",
            buffer.address,
            b"abc",
        )
    with pytest.raises(BufferError):
        memoryview(buffer)


def test_a_named_route_runs_or_fails(folder):
    with Daemon(folder, CUDA_DOUBLE_GDS="compat") as daemon, gpuferry.connect(daemon.socket) as ferry:
        source = filled(1, MIB, "cuda")
        assert ferry.write("data:f", source).result().fallbacks == ["no_gds"]
        with pytest.raises(OSError) as failure:
            ferry.write("data:f", source, route="gds").result()
        assert failure.value.errno == errno.EOPNOTSUPP
