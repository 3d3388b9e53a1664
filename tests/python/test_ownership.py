"""Memory that is freed, resized or differentiated while a transfer uses it."""

import asyncio
import contextlib
import errno
import mmap
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from gpuferry import _native, _storages
from gpuferry._memory import describe
from gpuferry.deepspeed._ops import aio_handle
from support import LACKED, MIB, eventually, noise, raw

SIZE = 2 * MIB
SEVENS, NINES = b"\7" * SIZE, b"\11" * SIZE

# Each of these makes a storage give up its bytes.
FREEING = {
    "storage": lambda t: t.untyped_storage().resize_(0),
    "cpp": lambda t: torch._C.StorageBase.resize_(t.untyped_storage(), 0),
    "inductor": lambda t: torch.ops.inductor.resize_storage_bytes_(t, 0),
    "grow": lambda t: t.resize_(2 * SIZE),
    "out": lambda t: torch.empty(2 * SIZE, dtype=t.dtype, out=t.resize_(0)),
    "share": lambda t: t.share_memory_(),
    "set": lambda t: t.set_(),
    "data": lambda t: setattr(t, "data", t.new_empty(0)),
}


@contextlib.contextmanager
def stopped(daemon):
    """No transfer can end during the block."""
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


def full(value, device="cpu"):
    return torch.full((SIZE,), value, dtype=torch.uint8).to(device)


def neighbours(device="cpu"):
    """New tensors, which the allocator would put in bytes that were just freed."""
    return [full(9, device) for _ in range(4)]


def fails_as_moved(future):
    with pytest.raises(OSError, match="wait for the transfer") as failure:
        future.result()
    return failure.value.errno == errno.ESTALE


@pytest.mark.parametrize("way", FREEING)
def test_a_host_tensor_that_is_freed_harms_no_transfer_and_no_other_tensor(daemon, ferry, folder, way):
    (folder / "in").write_bytes(SEVENS)
    source, destination = full(7), full(0)
    with stopped(daemon):
        write, read = ferry.write("data:out", source), ferry.read("data:in", destination)
        FREEING[way](source), FREEING[way](destination)
        others = neighbours()
    assert write.result().bytes == SIZE and fails_as_moved(read)
    assert (folder / "out").read_bytes() == SEVENS and {raw(it) for it in others} == {NINES}


@pytest.mark.gpu
@pytest.mark.parametrize("copy", ["daemon", "client"])
@pytest.mark.parametrize("way", ["cpp", "inductor", "grow", "out"])
def test_a_gpu_storage_refuses_a_resize_from_cpp_until_its_last_transfer_ends(
    daemon, ferry, folder, way, copy
):
    tensor = full(7, "cuda")
    with stopped(daemon):
        futures = [ferry.write(f"data:{index}", tensor, copy=copy) for index in range(3)]
        with pytest.raises(RuntimeError, match="not resizable|built without cuda") as refusal:
            FREEING[way](tensor[:])
    if way == "inductor" and "built without cuda" in str(refusal.value):
        pytest.skip(f"{LACKED}: an operator of Inductor that resizes a CUDA storage")
    assert refusal.match("not resizable")
    futures[0].result(), futures[1].wait_reusable(), asyncio.run(futures[2].reusable())
    FREEING["cpp"](tensor)
    assert [it.result().bytes for it in futures] == 3 * [SIZE]
    assert {(folder / str(index)).read_bytes() for index in range(3)} == {SEVENS}


@pytest.mark.gpu
def test_a_gpu_storage_that_python_resizes_waits_for_its_transfers(daemon, ferry, folder):
    tensor = full(7, "cuda")
    daemon.process.send_signal(signal.SIGSTOP)
    threading.Timer(0.2, daemon.process.send_signal, [signal.SIGCONT]).start()
    write = ferry.write("data:f", tensor)
    FREEING["storage"](tensor)
    neighbours("cuda")
    assert write.result().bytes == SIZE and (folder / "f").read_bytes() == SEVENS


def test_a_read_succeeds_if_another_tensor_still_sees_its_bytes(daemon, ferry, folder, device):
    (folder / "f").write_bytes(SEVENS)
    kept, lost = full(0, device), full(0, device)
    with stopped(daemon):
        view = kept[:]
        reads = ferry.read("data:f", view), ferry.read("data:f", lost)
        FREEING["data"](view), FREEING["data"](lost)
    assert reads[0].result().bytes == SIZE and raw(kept) == SEVENS and fails_as_moved(reads[1])


ALIASES = {
    "data": lambda t: t.data,
    "detach": lambda t: t.detach(),
    "view": lambda t: t.view(-1),
    "view of data": lambda t: t.data.view(-1),
}


@pytest.mark.parametrize("way", ALIASES)
def test_a_read_into_an_alias_fails_only_if_its_tensor_has_left(daemon, ferry, folder, device, way):
    (folder / "f").write_bytes(SEVENS)
    alias, (left, other, stays) = ALIASES[way], (full(0, device) for _ in range(3))
    shared, kept, passing = ferry.empty(SIZE, torch.uint8), alias(other), stays.detach()
    with stopped(daemon):
        lost = [ferry.read("data:f", alias(it)) for it in (left, shared)]
        right = [ferry.read("data:f", it) for it in (kept, alias(stays), alias(full(0, device)))]
        for tensor in left, shared, other:
            FREEING["data"](tensor)
        del passing
    assert all(map(fails_as_moved, lost)) and [it.result().bytes for it in right] == 3 * [SIZE]
    assert raw(kept) == raw(stays) == SEVENS


def test_a_read_succeeds_if_its_tensor_is_only_dropped(daemon, ferry, folder):
    (folder / "f").write_bytes(SEVENS)
    array = numpy.zeros(SIZE, "u1")
    whole, parts, borrower = full(0), full(0), torch.from_numpy(array)
    with stopped(daemon):
        reads = [ferry.read("data:f", it) for it in (whole, *parts.chunk(4), borrower.detach())]
        del whole, parts, borrower
    assert sum(it.result().bytes for it in reads) == 3 * SIZE and array.tobytes() == SEVENS


def test_memory_can_be_resized_once_its_transfer_is_done(ferry, folder):
    def grow():
        memory = bytearray(8192)
        for transfer in 50 * [ferry.write, ferry.read]:
            future = transfer("data:f", memory)
            while not future.done():
                pass
            memory[:] = bytes(len(memory) + (transfer == ferry.read))
        return len(memory)

    # Only the main thread releases memory without being asked.
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(grow).result() == 8192 + 50


def test_a_storage_in_torchs_shared_memory_stays_shared_and_whole(daemon, ferry, folder):
    tensor = full(7).share_memory_()
    with stopped(daemon):
        write = ferry.write("data:f", tensor)
        assert tensor.is_shared()
        with pytest.raises(RuntimeError, match="not resizable"):
            FREEING["storage"](tensor)
    assert write.result().bytes == SIZE and (folder / "f").read_bytes() == SEVENS


def test_a_span_keeps_its_bytes_from_before_its_transfer(ferry, folder, device):
    tensor = full(7, device)
    span, stream = describe(tensor, fills=False)
    FREEING["storage"](tensor)
    others = neighbours(device)

    def submit():
        return ferry._submit("data:f", [(0, span)], ("write", "in_place", "normal", "auto"), stream)

    if device == "cpu":
        assert submit().result().bytes == SIZE and (folder / "f").read_bytes() == SEVENS
        assert _native.crc32(span[0], SIZE) == _native.crc32(describe(SEVENS, False)[0][0], SIZE)
    else:
        with pytest.raises(OSError, match="resized, freed"):
            submit()
    assert {raw(it) for it in others} == {NINES}


def test_bytes_that_a_storage_gave_up_are_freed_once_after_their_last_transfer(daemon, ferry):
    array = numpy.full(SIZE, 7, "u1")
    alive, whole = weakref.ref(array), torch.from_numpy(array).untyped_storage()
    # Slices of a storage have the same deleter context.
    halves = [torch.empty(0, dtype=torch.uint8).set_(it) for it in (whole[:MIB], whole[MIB:])]
    del array, whole
    with stopped(daemon):
        futures = [ferry.write("data:f", it) for it in (*halves, halves[0])]
        halves[0].share_memory_()
    assert [it.result().bytes for it in futures] == 3 * [MIB]
    assert alive() is not None and raw(halves[1]) == SEVENS[:MIB]
    halves.pop()
    assert alive() is None


def test_threads_may_transfer_one_storage_at_once(ferry, folder, device):
    tensor = full(7, device)
    address = tensor.data_ptr()

    def write(index):
        return ferry.write("data:f", tensor.view(256, -1)[index], index * SIZE // 256).result().bytes

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(write, range(256))) == SIZE
    assert (folder / "f").read_bytes() == SEVENS and tensor.data_ptr() == address
    FREEING["cpp"](tensor)
    assert tensor.untyped_storage().nbytes() == 0


@pytest.mark.parametrize(
    "view", [lambda it: it, lambda it: it[1:], memoryview], ids=["whole", "slice", "view"]
)
def test_an_array_keeps_its_bytes(daemon, ferry, folder, view):
    (folder / "f").write_bytes(SEVENS)
    array, tensor, mapped = numpy.zeros(SIZE, "u1"), full(0), mmap.mmap(-1, SIZE)
    arrays = array, tensor.numpy(), numpy.ndarray(SIZE, "u1", mapped)
    with stopped(daemon):
        reads = [ferry.read("data:f", view(it)) for it in arrays]
        with pytest.raises(ValueError, match="cannot resize"):
            array.resize(4 * SIZE, refcheck=False)
        with pytest.raises(BufferError):
            mapped.close()
        tensor.share_memory_()
        others = neighbours()
    assert reads[0].result().bytes == reads[2].result().bytes and fails_as_moved(reads[1])
    assert array[-1] == mapped[-1] == 7 and {raw(it) for it in others} == {NINES}
    array.resize(1, refcheck=False)


def test_a_freed_tensor_that_is_not_contiguous_is_refused(ferry, folder):
    tensor = torch.ones(512, 512).t()
    tensor.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        ferry.write("data:f", tensor)
    with pytest.raises(ValueError, match="freed"):
        aio_handle().async_pwrite(tensor, folder / "f")


@pytest.mark.parametrize("size", [4096, SIZE])
@pytest.mark.parametrize("step", [1, 2])
def test_deepspeeds_wait_reports_a_tensor_that_was_freed(daemon, folder, size, step):
    (folder / "f").write_bytes(SEVENS)
    handle, tensor = aio_handle(), full(0)[:size:step]
    with stopped(daemon):
        handle.async_pread(tensor, folder / "f")
        tensor.untyped_storage().resize_(0)
        others = neighbours()
    with pytest.raises(RuntimeError, match="freed"):
        handle.wait()
    assert {raw(it) for it in others} == {NINES}


READS = {
    "read": lambda ferry, path, weight: ferry.read(path, weight).result(),
    "readv": lambda ferry, path, weight: ferry.readv(path, [(0, weight[:1])]).result(),
    "deepspeed": lambda ferry, path, weight: aio_handle().sync_pread(weight, path),
}


@pytest.mark.parametrize("way", READS)
def test_a_read_between_forward_and_backward_makes_backward_raise(ferry, folder, way):
    (folder / "f").write_bytes(raw(torch.tensor([5.0])))
    weight = torch.nn.Parameter(torch.tensor([3.0]))
    loss = weight * torch.ones(1, requires_grad=True)
    READS[way](ferry, folder / "f", weight)
    assert weight.item() == 5
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("waits", [True, False])
def test_autograd_sees_both_ends_of_a_read(daemon, ferry, folder, waits):
    (folder / "f").write_bytes(raw(torch.tensor([5.0])))
    weight = torch.nn.Parameter(torch.tensor([3.0]))
    with stopped(daemon):
        before = weight * weight
        read = ferry.read("data:f", weight)
        during, version = weight * weight, weight._version
        with pytest.raises(RuntimeError, match="inplace"):
            before.backward()
    read.result() if waits else eventually("the read ends", lambda: weight._version > version)
    with pytest.raises(RuntimeError, match="inplace"):
        during.backward()
    after = weight * weight
    read.result()
    after.backward()
    assert weight.grad.item() == 10


def test_only_a_read_changes_a_version_and_an_inference_tensor_has_none(ferry, folder):
    tensor = full(7, "cuda")
    with ferry.register(tensor):
        ferry.write("data:f", tensor).result()
        assert tensor._version == 0
        ferry.read("data:f", tensor).result()
        assert tensor._version > 0
    (folder / "f").write_bytes(noise(1, SIZE))
    with torch.inference_mode():
        frozen = full(0)
    ferry.read("data:f", frozen).result()
    assert raw(frozen) == noise(1, SIZE)


def test_a_pytorch_with_other_internals_gets_a_warning_and_its_versions(monkeypatch, caplog):
    weight, real = torch.ones(1), torch._C._increment_version

    def takes_one_tensor(tensor):
        if not isinstance(tensor, torch.Tensor):
            raise RuntimeError("increment_version expect a Tensor as input")
        real([tensor])

    monkeypatch.setattr(_storages, "_OFFSETS", (8, 24, 32))
    monkeypatch.setattr(torch._C, "_increment_version", takes_one_tensor)
    _storages.prepare()([weight])
    assert weight._version == 1 and "upgrade gpuferry" in caplog.text
