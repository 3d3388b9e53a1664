"""Who copies to the GPU, how long imports last, and transfers beside the job's own GPU work."""

import errno
import sys
import time

import gpuferry
import pytest
import torch
from features import needs
from support import MIB, PROGRAMS, Daemon, held_stream, needs_double, noise, raw, run

pytestmark = pytest.mark.gpu
COPIERS = "daemon", "client"
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


def on_gpu(count):
    return torch.empty(count, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize("copy", COPIERS)
def test_either_side_copies_exact_bytes_and_says_so(ferry, folder, copy):
    data, tensor = noise(1, 21 * MIB + 5), on_gpu(21 * MIB + 5)
    (folder / "in").write_bytes(data)
    read = ferry.read("data:in", tensor, copy=copy).result()
    halves = [(0, tensor[:MIB]), (MIB, tensor[MIB:])]
    written = ferry.writev("data:out", halves, mode="atomic", copy=copy).result()
    assert raw(tensor) == data == (folder / "out").read_bytes()
    assert read.copied_by == written.copied_by == copy and f'copied_by="{copy}"' in repr(read)
    assert ferry.read("data:in", ferry.alloc(4096), copy=copy).result().copied_by is None
    with pytest.raises(ValueError, match="auto, daemon, client"):
        ferry.read("data:in", tensor, copy="both")


@needs_double
def test_strict_takes_the_clients_copy_and_the_daemons_runs_or_fails(folder):
    with Daemon(folder, CUDA_DOUBLE_IMPORTS="none") as daemon, gpuferry.connect(daemon.socket) as ferry:
        tensor = on_gpu(4 * MIB)
        done = ferry.write("data:f", tensor).result()
        assert done.copied_by == "client" and "refuses the import" in done.reason
        assert set(done.fallbacks) <= {"no_io_uring"}
        with gpuferry.connect(daemon.socket, strict=not done.fallbacks) as strict:
            assert strict.read("data:f", tensor).result().copied_by == "client"
        with pytest.raises(OSError, match="auto or client") as failure:
            ferry.read("data:f", tensor, copy="daemon").result()
        assert failure.value.errno == errno.EOPNOTSUPP


@pytest.mark.parametrize("copy", COPIERS)
def test_a_transfer_waits_for_the_current_stream_and_the_caller_does_not(ferry, folder, copy):
    first, second = noise(1, 8 * MIB), noise(2, 8 * MIB)
    queued = torch.frombuffer(bytearray(first), dtype=torch.uint8).pin_memory()
    source, target, own = on_gpu(8 * MIB), on_gpu(8 * MIB), ferry.alloc(8 * MIB, device=0)
    (folder / "in").write_bytes(second)

    def start():
        return [
            ferry.write("data:out", source, copy=copy),
            ferry.write("data:own", own, copy=copy),
            ferry.read("data:in", target, copy=copy),
        ]

    [future.result() for future in start()]
    view = torch.from_dlpack(own)
    with held_stream() as release:
        for tensor in source, target, view:
            tensor.copy_(queued, non_blocking=True)
        futures = start()
        time.sleep(0.4)
        assert not any(future.done() for future in futures)
        release()
        [future.result() for future in futures]
    assert (folder / "out").read_bytes() == (folder / "own").read_bytes() == first and raw(target) == second


def test_memory_that_names_no_stream_follows_them_all(ferry, folder):
    data, own = noise(1, 4 * MIB), ferry.alloc(4 * MIB, device=0)
    queued, view = torch.frombuffer(bytearray(data), dtype=torch.uint8).pin_memory(), torch.from_dlpack(own)
    ferry.write("data:f", own).result()
    with held_stream() as release:
        view.copy_(queued, non_blocking=True)
        with torch.cuda.stream(torch.cuda.default_stream()):
            future = ferry.write("data:f", own)
        time.sleep(0.4)
        assert not future.done()
        release()
        future.result()
    assert (folder / "f").read_bytes() == data


def test_resizing_waits_for_the_transfer_also_in_a_shared_allocation(slow, folder):
    data, neighbour = noise(1, MIB), on_gpu(MIB)
    tensor = torch.frombuffer(bytearray(data), dtype=torch.uint8).cuda()
    slow.write("data:f", neighbour).result()
    future = slow.writev("data:f", [(index * MIB, tensor) for index in range(4)])
    tensor.untyped_storage().resize_(0)
    assert (folder / "f").stat().st_size == 4 * MIB
    future.result()
    assert (folder / "f").read_bytes() == 4 * data


@needs("storages that forbid access")
def test_empty_cache_works_beside_a_storage_that_forbids_access(ferry):
    ferry.write("data:f", tensor := on_gpu(MIB)).result()
    torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, "its graph ran again")
    torch.cuda.empty_cache()
    with pytest.raises(RuntimeError, match="its graph ran again"):
        tensor.untyped_storage().data_ptr()


@needs_double
def test_an_import_lasts_as_long_as_the_storage(daemon, ferry, folder):
    (folder / "f").write_bytes(data := noise(1, 64 * 1024))
    whole = on_gpu(64 * MIB)
    rows = whole[: 64 * 1024].view(64, 1024)
    ferry.readv("data:f", [(1024 * index, row) for index, row in enumerate(rows)], copy="daemon").result()
    assert raw(rows) == data
    for index in range(20):
        ferry.read("data:f", rows[index], copy="daemon").result()
    assert (daemon.cuda_count("imported"), daemon.cuda_count("import-closed")) == (1, 0)
    with ferry.register(whole) as registration:
        assert registration.reachable and ferry.read("data:f", rows[0]).result().copied_by == "daemon"
    assert (daemon.cuda_count("imported"), daemon.cuda_count("import-closed")) == (1, 1)
    ferry.read("data:f", rows[0], copy="daemon").result()
    del whole, rows
    assert daemon.cuda_count("import-closed") == 2


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param(EXPANDABLE, marks=needs("expandable segments that can be shared")),
        pytest.param({"CUDA_DOUBLE_FREE_IMPORTED": "linger"}, marks=needs_double),
    ],
    ids=["plain", "expandable", "linger"],
)
def test_memory_that_is_freed_and_used_again_gets_the_right_bytes(daemon, folder, settings):
    assert "done" in run(sys.executable, PROGRAMS / "freed_storage.py", folder, **settings).stdout


def test_expandable_segments_get_the_right_bytes_whoever_can_reach_them(daemon, folder):
    """The daemon cannot reach PyTorch 2.4's, nor those for which a later release gets fabric handles."""
    (folder / "f").write_bytes(noise(1, 22 * MIB))
    code = """
import gpuferry, pathlib, sys, torch
ferry, tensor = gpuferry.connect(), torch.empty(22 << 20, dtype=torch.uint8, device="cuda")
with ferry.register(tensor) as registration:
    print(registration.reachable, ferry.read(sys.argv[1], tensor).result().copied_by)
assert tensor.cpu().numpy().tobytes() == pathlib.Path(sys.argv[1]).read_bytes()
"""
    outcome = run(sys.executable, "-c", code, folder / "f", **EXPANDABLE).stdout.strip()
    assert outcome in ("True daemon", "False client")


@needs_double
@pytest.mark.parametrize("copy", COPIERS)
def test_ten_thousand_small_pieces_take_at_most_a_hundred_driver_calls(folder, copy):
    log = {"CUDA_DOUBLE_CALL_LOG": str(folder / "calls")}
    with Daemon(folder, **log) as daemon:
        done = run(
            sys.executable, PROGRAMS / "small_pieces.py", folder, copy, GPUFERRY_SOCKET=daemon.socket, **log
        )
    print(done.stdout)
    counts = [min(map(int, line.split()[-2:])) for line in done.stdout.splitlines()]
    assert len(counts) == 2 and all(0 < count <= 100 for count in counts), done.stdout


def test_transfers_and_destructors_leave_a_graph_capture_whole(daemon, folder):
    assert "done" in run(sys.executable, PROGRAMS / "beside_capture.py", folder).stdout
