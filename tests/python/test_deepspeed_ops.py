"""The replaced ops, through DeepSpeed's own builders."""

import gc
import importlib.util
import json
import os
import random
import stat
from concurrent.futures import ThreadPoolExecutor

import gpuferry
import pytest
import torch
from support import GPUFERRY, MIB, eventually, needs_deepspeed, needs_double, noise, raw, run, traffic

BYTE = torch.empty(0, dtype=torch.uint8)
PINNED, CUDA = (pytest.param(kind, marks=pytest.mark.gpu) for kind in ("pinned", "cuda"))


@pytest.fixture
def builders(daemon, monkeypatch):
    """Here DeepSpeed is imported first, and the jobs' tests cover the other order."""
    import deepspeed.io

    monkeypatch.setenv("GPUFERRY_DEEPSPEED", "0")
    gpuferry.deepspeed.install()
    assert deepspeed.ops.__compatible_ops__["async_io"] and os.environ["GPUFERRY_DEEPSPEED"] == "1"
    return deepspeed.ops.op_builder


@pytest.fixture
def aio(request, daemon):
    """The ops themselves need no DeepSpeed, so their GPU tests also run on a host without it."""
    if importlib.util.find_spec("deepspeed") is None:
        return importlib.import_module("gpuferry.deepspeed._ops")
    return request.getfixturevalue("builders").AsyncIOBuilder().load()


def tensor_of(handle, kind, data):
    source = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    if kind == "locked":
        return handle.new_cpu_locked_tensor(len(data), BYTE).copy_(source)
    if kind == "strided":
        return torch.empty(len(data), 2, dtype=torch.uint8)[:, 0].copy_(source)
    return source.pin_memory() if kind == "pinned" else source.to(kind)


@pytest.mark.parametrize("kind", ["locked", "cpu", "strided", PINNED, CUDA])
@pytest.mark.parametrize(("single_submit", "overlap_events"), [(True, True), (False, False), (True, False)])
@pytest.mark.parametrize("size", [4096, 1001, 9 * MIB + 1])
def test_every_call_moves_the_bytes_and_returns_deepspeeds_value(
    aio, folder, kind, single_submit, overlap_events, size
):
    handle = aio.aio_handle(1024 if size < MIB else MIB, 2, single_submit, overlap_events, 2)
    path, data = str(folder / "f"), noise(size, size)
    calls = [
        (lambda t: handle.sync_pwrite(t, path, 0), lambda t: handle.sync_pread(t, path, 0), 1, 0),
        (lambda t: handle.async_pwrite(buffer=t, filename=path), lambda t: handle.async_pread(t, path), 0, 1),
        (lambda t: handle.pwrite(t, path, False, True), lambda t: handle.pread(t, path, True, True, 0), 0, 1),
        (
            lambda t: handle.pwrite(t, path, True, False),
            lambda t: handle.pread(t, path, False, **{"async": False}),
            1,
            0,
        ),
        (lambda t: handle.write(t, path, False), lambda t: handle.read(t, path, False), 0, 0),
        (
            lambda t: aio.aio_write(t, path, MIB, 8, False, True, False),
            lambda t: aio.aio_read(t, path, MIB, 8, False, True, True),
            0,
            0,
        ),
    ]
    for write, read, returned, waited in calls:
        assert (write(tensor_of(handle, kind, data)), handle.wait()) == (returned, waited)
        assert (folder / "f").read_bytes() == data and stat.S_IMODE(os.stat(path).st_mode) == 0o600
        back = tensor_of(handle, kind, bytes(size))
        assert (read(back), handle.wait()) == (returned, waited)
        assert raw(back) == data
        os.remove(path)


def test_a_handle_reports_its_settings_and_refuses_bad_ones(aio):
    names = (
        "block_size",
        "queue_depth",
        "single_submit",
        "overlap_events",
        "intra_op_parallelism",
        "alignment",
    )
    settings = lambda handle: [getattr(handle, f"get_{name}")() for name in names]  # noqa: E731
    assert settings(aio.aio_handle()) == [MIB, 128, False, False, 1, 512]
    assert settings(aio.aio_handle(1024, 4096, True, True, intra_op_parallelism=3)) == [
        1024,
        4096,
        True,
        True,
        3,
        1536,
    ]
    with pytest.raises(ValueError):
        aio.aio_handle(intra_op_parallelism=0)
    with pytest.raises(TypeError):
        aio.aio_handle(single_submit="false")


def test_waits_count_calls_and_failures_raise_after_draining(aio, folder):
    handle, path = aio.aio_handle(), str(folder / "f")
    (folder / "f").write_bytes(noise(1, 100 * 4096))
    rows = handle.new_cpu_locked_tensor(100 * 4096, BYTE).view(100, 4096)
    assert handle.wait() == 0
    assert [handle.async_pread(rows[index], path, 4096 * index) for index in range(99)] == [0] * 99
    assert handle.read(torch.empty(8), path, False) == 0
    assert handle.sync_pread(rows[99], path, 4096 * 99) == 100
    assert raw(rows) == noise(1, 100 * 4096)

    assert (
        handle.async_pread(rows, str(folder / "missing"))
        == handle.sync_pwrite(rows, str(folder / "no/f"))
        == -1
    )
    handle.async_pread(torch.empty(MIB), path)
    handle.async_pwrite(rows, str(folder / "g"))
    with pytest.raises(RuntimeError, match="past the end"):
        handle.wait()
    assert handle.wait() == 0 and (folder / "g").read_bytes() == raw(rows)
    aio.aio_handle().async_pwrite(rows, str(folder / "dropped"))
    assert (folder / "dropped").read_bytes() == raw(rows)


@pytest.mark.parametrize("kind", ["cpu", CUDA])
@pytest.mark.parametrize("size", [1000, 40 * MIB])
def test_an_ordinary_tensor_may_change_once_its_write_is_submitted(aio, folder, kind, size):
    handle = aio.aio_handle(4096, 1)
    tensor = tensor_of(handle, kind, noise(1, size))
    handle.async_pwrite(tensor, str(folder / "f"), 7)
    tensor.copy_(torch.zeros(size, dtype=torch.uint8))
    assert handle.wait() == 1 and (folder / "f").read_bytes() == bytes(7) + noise(1, size)


def test_operations_that_touch_the_same_bytes_keep_their_order(aio, folder):
    handle, choose = aio.aio_handle(), random.Random(1)
    memory, files = bytearray(noise(1, MIB)), [bytearray(noise(seed, MIB)) for seed in (2, 3)]
    tensor = tensor_of(handle, "locked", memory)
    for index, data in enumerate(files):
        (folder / str(index)).write_bytes(data)
    for _ in range(400):
        count = choose.choice([512, 4096, 300_000])
        index, at, offset = choose.randrange(2), choose.randrange(MIB - count), choose.randrange(MIB - count)
        if choose.random() < 0.5:
            handle.async_pread(tensor[at : at + count], str(folder / str(index)), offset)
            memory[at : at + count] = files[index][offset : offset + count]
        else:
            handle.async_pwrite(tensor[at : at + count], str(folder / str(index)), offset)
            files[index][offset : offset + count] = memory[at : at + count]
    assert handle.wait() == 400 and raw(tensor) == memory
    assert [(folder / name).read_bytes() for name in "01"] == files


def test_writes_go_to_an_open_descriptor_which_stays_open(aio, folder):
    handle = aio.aio_handle(1024, 2, True, True, 2)
    tensor = tensor_of(handle, "locked", noise(1, 4096))
    descriptor = os.open(folder / "f", os.O_DIRECT | os.O_CREAT | os.O_WRONLY)
    for start, end in (0, 1024), (1024, 3072), (3072, 4096):
        assert handle.async_pwrite(buffer=tensor[start:end], fd=descriptor, file_offset=start) == 0
        assert handle.wait() == 1 and (folder / "f").read_bytes() == noise(1, 4096)[:end]
    os.close(descriptor)


def test_threads_share_a_handle(aio, folder):
    handle = aio.aio_handle()

    def write(seed):
        return handle.sync_pwrite(tensor_of(handle, "locked", noise(seed, MIB)), str(folder / str(seed)))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(write, range(16))) == [1] * 16
    assert all((folder / str(seed)).read_bytes() == noise(seed, MIB) for seed in range(16))


def test_locked_tensors_are_known_to_every_handle_until_freed(aio, builders):
    first, second, pins = aio.aio_handle(), aio.aio_handle(), builders.PinMemoryBuilder().load().pin_handle()
    tensor = first.new_cpu_locked_tensor(num_elem=1000, example_tenosr=torch.empty(0, dtype=torch.half))
    assert (tensor.shape, tensor.dtype, tensor.data_ptr() % 4096) == ((1000,), torch.half, 0)
    assert second.is_pinned(tensor[10:20]) and pins.is_pinned(tensor) and not first.is_pinned(torch.empty(9))
    assert not first.free_cpu_locked_tensor(tensor[1:]) and not first.free_cpu_locked_tensor(torch.empty(9))
    assert second.free_cpu_locked_tensor(tensor) and not second.free_cpu_locked_tensor(tensor)
    other = pins.new_cpu_locked_tensor(5, BYTE)
    assert first.is_pinned(other) and pins.free_cpu_locked_tensor_by_ptr(other.data_ptr())
    assert not first.is_pinned(tensor) and not first.is_pinned(other)


def test_the_native_pinning_backend_gets_shared_memory(aio, monkeypatch):
    from deepspeed.accelerator import get_accelerator

    monkeypatch.setenv("DS_PIN_MEMORY_BACKEND", "native")
    pinned = get_accelerator().pin_memory(torch.ones(3, 1000))
    gc.collect()
    assert aio.aio_handle().is_pinned(pinned[1]) and get_accelerator().is_pinned(pinned[1]) and pinned.all()
    assert get_accelerator().unpin_memory(pinned)


@pytest.mark.gpu
@needs_double
@needs_deepspeed
def test_the_gds_handle_imports_a_pinned_tensor_once(daemon, ferry, builders, folder):
    handle = builders.GDSBuilder().load().gds_handle(MIB, 8, False, True, 1)
    tensor = handle.new_pinned_device_tensor(4 * MIB, torch.empty(0, dtype=torch.uint8, device="cuda"))
    tensor[: 2 * MIB].copy_(tensor_of(handle, "cpu", noise(1, 2 * MIB)))
    assert handle.async_pwrite(tensor[: 2 * MIB], str(folder / "f"), 0) == 0
    assert handle.sync_pread(tensor[2 * MIB :], str(folder / "f"), 0) == 2
    assert raw(tensor) == noise(1, 2 * MIB) * 2 and {total.route for total in ferry.stats().traffic} == {
        "gds"
    }
    assert handle.free_pinned_device_tensor(tensor)
    assert daemon.cuda_count("imported") == daemon.cuda_count("import-closed") == 1
    handle.pin_device_tensor(tensor)
    del tensor
    eventually("a dropped tensor is let go", lambda: daemon.cuda_count("import-closed") == 2)


@pytest.mark.parametrize("double_buffer", [True, False])
def test_fastpersist_round_trips(aio, ferry, folder, double_buffer):
    from deepspeed.io import FastFileWriter, FastFileWriterConfig

    handle = aio.aio_handle(intra_op_parallelism=2)
    state = {"big": torch.randn(3_000_001), "small": torch.randn(3).bfloat16(), "step": 5}
    config = FastFileWriterConfig(handle, handle.new_cpu_locked_tensor(2 * MIB, BYTE), double_buffer)
    writer = FastFileWriter(str(folder / "state.pt"), config)
    torch.save(state, writer)
    writer.close()
    torch.testing.assert_close(torch.load(folder / "state.pt"), state, rtol=0, atol=0)
    assert traffic(ferry, "write") > 11 * MIB


def test_deepspeed_reads_tunes_logs_and_takes_its_block(aio, folder, capsys):
    from deepspeed.nvme.perf_generate_param import generate_main
    from deepspeed.runtime.swap_tensor.aio_config import get_aio_config

    tune = GPUFERRY, "tune", "--json"
    block = json.loads(run(*tune, "--nvme_dir", folder, "--io_size=1M", "--log_dir", folder).stdout)["aio"]
    config = get_aio_config({"aio": block})
    assert config == block | {"use_gds": False}
    assert aio.aio_handle(**block).get_intra_op_parallelism() == block["intra_op_parallelism"]

    capsys.readouterr()
    generate_main(str(folder))
    theirs = json.loads("{" + capsys.readouterr().out.partition("{")[2])["aio"]
    ours = json.loads(run(*tune, "--from_logs", folder).stdout)["aio"]
    assert theirs.pop("num_threads") == ours.pop("intra_op_parallelism")
    assert theirs == {
        key: str(value).lower() if isinstance(value, bool) else value for key, value in ours.items()
    }
