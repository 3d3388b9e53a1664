"""Checkpoints under autograd, resizing and fork, and within a job's limits."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed.checkpoint as dcp
from gpuferry import _native
from gpuferry.checkpoint import Reader, Writer, buffer_bytes, release_buffers
from support import MIB, Daemon, eventually, python, raw, zips

pytestmark = [pytest.mark.usefixtures("daemon"), pytest.mark.filterwarnings("ignore::UserWarning")]


def full(value, count, device="cpu"):
    return torch.full((count,), value, dtype=torch.uint8).to(device)


@pytest.mark.parametrize("stored", [torch.float32, torch.float64])
@pytest.mark.parametrize("with_twin", [False, True])
def test_backward_notices_a_load(folder, stored, with_twin):
    dcp.save(dict.fromkeys("ab", torch.full((4,), 5, dtype=stored)), storage_writer=Writer(folder))
    weight, x = torch.full((4,), 3.0, requires_grad=True), torch.ones(4, requires_grad=True)
    loss = (weight * x).sum()
    dcp.load({"a": weight} | ({"b": weight.data} if with_twin else {}), storage_reader=Reader(folder))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("form", [lambda it: it, lambda it: it.t(), lambda it: it[:, ::2]])
def test_a_tensor_whose_storage_was_freed_is_refused(folder, form):
    tensor = form(torch.ones(300, 400))
    dcp.save({"t": tensor}, storage_writer=dcp.FileSystemWriter(folder))
    tensor.untyped_storage().resize_(0)
    for use in (
        lambda: dcp.load({"t": tensor}, storage_reader=Reader(folder)),
        lambda: dcp.save({"t": tensor}, storage_writer=Writer(folder)),
        lambda: dcp.async_save({"t": tensor}, storage_writer=Writer(folder)),
    ):
        with pytest.raises((ValueError, dcp.CheckpointException), match="freed or shrunk"):
            use()


class Freer:
    """Frees a tensor's storage as FSDP does, and allocates 9s, when it is saved or loaded."""

    tensor = nines = None

    @classmethod
    def free(cls):
        if cls.tensor is not None:
            tensor, cls.tensor = cls.tensor, None
            tensor.untyped_storage().resize_(0)
            cls.nines = full(9, len(tensor), tensor.device)

    def __reduce__(self):
        self.free()
        return Freer.free, ()


@pytest.mark.parametrize("moment", ["during its checksum", "before its write"])
def test_a_tensor_that_is_freed_during_a_save_is_saved_or_fails_the_save(folder, device, monkeypatch, moment):
    Freer.tensor, crc32 = full(7, 40 * MIB, device), _native.crc32
    if moment == "during its checksum":
        monkeypatch.setattr(_native, "crc32", lambda *span: Freer.free() or crc32(*span))
    state = {"t": Freer.tensor, "then": Freer()}
    if device != "cpu":
        with pytest.raises(dcp.CheckpointException, match="freed"):
            dcp.save(state, storage_writer=Writer(folder))
        assert not os.listdir(folder)
        return
    dcp.save(state, storage_writer=Writer(folder))
    dcp.load(back := {"t": full(0, 40 * MIB)}, storage_reader=dcp.FileSystemReader(folder))
    assert Freer.tensor is None and raw(back["t"]).count(7) == 40 * MIB
    assert [archive.testzip() for archive in zips(folder)] == [None, None]


def test_a_tensor_that_is_freed_during_a_load_harms_no_other(folder, device, monkeypatch):
    dcp.save({"first": Freer(), "t": full(7, 40 * MIB)}, storage_writer=dcp.FileSystemWriter(folder, False))
    with Daemon(folder, "bytes_per_second = '80M'") as slow:
        monkeypatch.setenv("GPUFERRY_SOCKET", slow.socket)
        Freer.tensor = full(0, 40 * MIB, device)
        try:
            dcp.load({"first": None, "t": Freer.tensor}, storage_reader=Reader(folder))
        except dcp.CheckpointException as error:
            assert "during its transfer" in str(error)
    assert Freer.tensor is None and raw(Freer.nines).count(9) == 40 * MIB


def test_a_staged_state_is_private_to_each_side_of_a_fork(folder, device):
    code = """
import os, sys, torch, torch.distributed.checkpoint as dcp
from gpuferry.checkpoint import Reader, Writer
torch.set_num_threads(1)
def state(value):
    return {"a": torch.full((1 << 20,), value), "b": torch.full((1 << 20,), value)}
def saved(state):
    dcp.save(state, storage_writer=Writer(sys.argv[1]))
    dcp.load(back := {"a": state["a"] * 0, "b": state["b"] * 0}, storage_reader=Reader(sys.argv[1]))
    return [tensor.unique().tolist() for tensor in back.values()]
staged = Writer().stage({name: tensor.to(sys.argv[2]) for name, tensor in state(1).items()})
to_child, to_parent = os.pipe(), os.pipe()
if (child := os.fork()) == 0:
    staged["a"].fill_(2)
    os.write(to_parent[1], b"x"), os.read(to_child[0], 1)
    print([tensor.unique().tolist() for tensor in staged.values()], flush=True)
    os._exit(0)
os.close(to_parent[1]), os.read(to_parent[0], 1)
print(saved(staged))
del staged
print(saved(Writer().stage(state(3))), flush=True)
os.write(to_child[1], b"x"), os.waitpid(child, 0)
"""
    assert python(code, folder, device).stdout.splitlines() == ["[[1], [1]]", "[[3], [3]]", "[[2], [1]]"]


def test_a_child_cannot_change_a_staged_state_that_a_thread_has_saved(folder):
    staged = Writer(folder).stage({"t": full(7, 1000)})
    with ThreadPoolExecutor(1) as pool:
        pool.submit(dcp.save, staged, storage_writer=Writer(folder)).result()
    if (child := os.fork()) == 0:
        os._exit(int(staged["t"].add_(1)[0]))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 8 and raw(staged["t"]) == b"\7" * 1000


def test_a_fork_during_an_async_save_costs_no_buffer(folder, monkeypatch):
    release_buffers()
    with Daemon(folder, "bytes_per_second = '8M'") as slow:
        monkeypatch.setenv("GPUFERRY_SOCKET", slow.socket)
        saving = dcp.async_save({"t": full(7, 4 * MIB)}, storage_writer=Writer(folder))
        eventually("the file is being written", lambda: any(folder.glob(".gpuferry-*.tmp")))
        if (child := os.fork()) == 0:
            os._exit(buffer_bytes() != 0)
        assert os.waitpid(child, 0)[1] == 0
        saving.result()
        sys.modules["gpuferry.checkpoint._snapshot"].wait_for_earlier_saves()
    assert buffer_bytes() >= 4 * MIB and [archive.testzip() for archive in zips(folder)] == [None]


def test_1433_files_need_no_more_than_1024_descriptors(folder, monkeypatch):
    code = """
import resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
import gpuferry, torch, torch.distributed.checkpoint as dcp
from gpuferry.checkpoint import Reader, Writer
state = {str(index): torch.full((5,), index) if index % 9 else index for index in range(1433)}
dcp.async_save(state, storage_writer=Writer(sys.argv[1], False, thread_count=2000)).result()
dcp.load(back := {name: value * 0 for name, value in state.items()}, storage_reader=Reader(sys.argv[1]))
assert str(back) == str(state) and gpuferry.default_client().is_private
"""
    monkeypatch.delenv("GPUFERRY_SOCKET")
    python(code, folder)
    assert len(os.listdir(folder)) == 1434


def test_strict_mode_breaks_nothing_and_nothing_is_logged(folder):
    code = """
import sys, torch, torch.distributed.checkpoint as dcp
from gpuferry.checkpoint import Reader, Writer
def state(value):
    turned = torch.full((700, 701), value).t()
    return {"odd": torch.full((1 << 20,), value)[1:], "turned": turned, "text": str(value) * (1 << 20)}
dcp.save(state(1), storage_writer=Writer(f"{sys.argv[1]}/sync"))
dcp.async_save(state(1), storage_writer=Writer(f"{sys.argv[1]}/async")).result()
dcp.save(state(1), checkpoint_id=f"{sys.argv[1]}/stock")
for name in "sync", "async", "stock":
    dcp.load(back := state(0), storage_reader=Reader(f"{sys.argv[1]}/{name}"))
    assert str(back) == str(state(1))
dcp.async_save(state(1), storage_writer=Writer(f"{sys.argv[1]}/at exit", thread_count=2))
"""
    assert "gpuferry:" not in python(code, folder, GPUFERRY_STRICT="1").stderr
    assert (folder / "at exit/.metadata").exists()
