"""A file in the page cache is mapped, and its tensors still behave as if they had been read."""

import os
import signal
import threading
from itertools import product
from pathlib import Path

import pytest
import safetensors.torch
import torch
from gpuferry.deepspeed._ops import aio_handle
from gpuferry.safetensors import iter_tensors, load_file, safe_open, save_file
from support import MIB, evict, python, raw, run

LOADERS = {
    "load_file": load_file,
    "iter_tensors": lambda path: dict(iter_tensors(path)),
    "get_tensor": lambda path: {name: safe_open(path).get_tensor(name) for name in "ab"},
}


def is_mapped(tensor, path):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(it, 16) for it in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return line.endswith(str(path))


def same(found, expected):
    return {name: raw(it) for name, it in found.items()} == {name: raw(it) for name, it in expected.items()}


@pytest.fixture
def warm(daemon, folder):
    tensors = {"a": torch.randn(MIB + 3), "b": torch.randn(1025, 1024)}
    safetensors.torch.save_file(tensors, path := folder.resolve() / "m.safetensors")
    return path, tensors


def by_deepspeed(ferry, path):
    handle = aio_handle()
    assert handle.sync_pwrite(torch.zeros(2 * MIB), str(path)) == 1


def by_handle(ferry, path):
    with ferry.open(path, "in_place") as handle:
        ferry.write(handle, ferry.alloc(8 * MIB)).result()


def from_ordinary_memory(ferry, path):
    """A staged write of one piece has given its memory back before the daemon opens the file."""
    for offset in 0, 4 * MIB:
        (write := ferry.write(path, bytes(4 * MIB), offset)).wait_reusable()
        write.result()


CHANGES = {
    "rewritten": lambda _, path: path.write_bytes(bytes(8 * MIB)),
    "truncated": lambda _, path: os.truncate(path, 0),
    "by another process": lambda _, path: run("cp", "/dev/null", path),
    "by the daemon": lambda ferry, path: ferry.write(path, ferry.alloc(8 * MIB)).result(),
    "from ordinary memory": from_ordinary_memory,
    "by a handle": by_handle,
    "by DeepSpeed": by_deepspeed,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("loader", LOADERS)
def test_mapped_tensors_keep_their_values_when_the_file_is_changed_in_place(ferry, warm, loader, change):
    path, expected = warm
    loaded = LOADERS[loader](path)
    assert all(is_mapped(it, path) for it in loaded.values())
    loaded["b"][7] = expected["b"][7] = 7
    CHANGES[change](ferry, path)
    assert not any(path.read_bytes()[: 8 * MIB])
    assert same(loaded, expected) and not any(is_mapped(it, path) for it in loaded.values())


def test_a_write_to_a_mapped_tensor_reaches_neither_the_file_nor_another_load(warm):
    path, expected = warm
    first, second = load_file(path), load_file(path)
    first["a"].zero_()
    assert same(second, expected) and same(safetensors.torch.load_file(path), expected)
    save_file(first, path)
    assert same(second, expected) and same(load_file(path), first)


def test_no_write_to_a_tensor_is_lost_while_its_pages_are_replaced(warm):
    for _ in range(20):
        safetensors.torch.save_file({"a": torch.zeros(4 * MIB, dtype=torch.int32)}, warm[0])
        counts, rounds = load_file(warm[0])["a"], 0
        assert is_mapped(counts, warm[0])
        writer = threading.Timer(0.01, os.truncate, (warm[0], 0))
        writer.start()
        while writer.is_alive():
            counts.numpy()[::256] += 1
            rounds += 1
        assert set(counts[::256].tolist()) == {rounds}


def test_a_real_crash_still_ends_the_process_after_pages_were_replaced(warm):
    code = "import ctypes, os, sys, gpuferry.safetensors as ours; kept = ours.load_file(sys.argv[1])"
    python(f"{code}; os.truncate(sys.argv[1], 0); ctypes.string_at(8, 1)", warm[0], status=-signal.SIGSEGV)


def test_a_child_keeps_its_tensors_when_its_parent_writes_at_once(warm):
    python(
        """
import importlib, os, sys, time
os.register_at_fork(after_in_child=lambda: time.sleep(0.3))
import gpuferry.safetensors
importlib.reload(gpuferry._client)
tensor = gpuferry.safetensors.load_file(sys.argv[1])["a"]
expected, (written, tell) = tensor.numpy().tobytes(), os.pipe()
if not os.fork():
    os._exit(os.read(written, 1) != b"!" or tensor.numpy().tobytes() != expected)
open(sys.argv[1], "wb").write(bytes(9 << 20))
os.write(tell, b"!")
assert os.wait()[1] == 0
""",
        warm[0],
    )


def test_ranks_map_their_rows_and_read_their_columns(warm):
    path, expected = warm
    for dimension, rank in product((0, 1), (0, 1)):
        part = load_file(path, keys=["b"], split={"b": dimension}, rank=rank, world_size=2)["b"]
        assert raw(part) == raw(expected["b"].chunk(2, dimension)[rank])
        assert is_mapped(part, path) == (dimension == 0)


def test_a_file_is_read_where_it_must_not_or_cannot_be_mapped(warm):
    path, expected = warm
    loads = [load_file(path, backend="pread"), load_file(path, cached=False)]
    with path.open("r+b"):
        loads.append(load_file(path))
    evict(path)
    loads.append(load_file(path))
    assert all(same(it, expected) and not is_mapped(it["a"], path) for it in loads)


def test_a_forked_child_keeps_its_tensors_after_its_parent_has_gone(warm):
    python(
        """
import os, sys, time, gpuferry.safetensors
tensor = gpuferry.safetensors.load_file(sys.argv[1])["a"]
assert sys.argv[1] in open("/proc/self/maps").read()
expected, parent = tensor.numpy().tobytes(), os.getpid()
if os.fork():
    os._exit(0)
while os.getppid() == parent:
    time.sleep(0.01)
started = time.monotonic()
os.truncate(sys.argv[1], 0)
assert tensor.numpy().tobytes() == expected and time.monotonic() - started < 30
open(sys.argv[1], "w").write("kept")
""",
        warm[0],
    )
    assert warm[0].read_text() == "kept"


def test_mappings_hold_few_descriptors_and_none_once_they_are_freed(warm):
    python(
        """
import os, resource, sys, gpuferry.safetensors
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
def held():
    links = (os.path.realpath(f"/proc/self/fd/{it}") for it in os.listdir("/proc/self/fd"))
    return sum(link == sys.argv[1] for link in links)
loads = [gpuferry.safetensors.load_file(sys.argv[1], keys=["a"]) for _ in range(12)]
assert held() == 4 and all(it["a"].equal(loads[0]["a"]) for it in loads)
del loads
assert held() == 0
""",
        warm[0],
    )
