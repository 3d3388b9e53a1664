"""Memory and handles that were made before a fork, or sent to a worker."""

import errno
import os
import pickle
import traceback

import gpuferry
import pytest
import torch
from gpuferry.deepspeed._ops import aio_handle
from support import MIB, noise, python, raw

PAGE, COUNT = 4096, 100


def in_child(check, meanwhile=lambda: None):
    """Forks, runs `meanwhile` here, and then `check` in the child."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.read(reading, 1)
            torch.set_num_threads(1)
            check()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    try:
        meanwhile()
    finally:
        os.write(writing, b"!")
        os.close(reading), os.close(writing)
    assert os.waitpid(child, 0)[1] == 0


@pytest.fixture
def samples(folder):
    (folder / "f").write_bytes(data := noise(1, COUNT * PAGE))
    return data


@pytest.mark.parametrize("kind", ["empty", "deepspeed"])
def test_a_tensor_is_copied_by_a_fork_and_stays_shared_with_the_daemon(daemon, folder, samples, kind):
    ferry, byte = gpuferry.connect(strict=True), torch.empty(0, dtype=torch.uint8)
    tensor = (
        ferry.empty(MIB, byte.dtype) if kind == "empty" else aio_handle().new_cpu_locked_tensor(MIB, byte)
    )
    tensor.fill_(1)

    def check():
        assert raw(tensor) == b"\1" * MIB
        ferry.read("data:f", tensor[PAGE : 2 * PAGE]).result()
        in_child(lambda: tensor.fill_(4))
        assert raw(tensor[: 3 * PAGE]) == b"\1" * PAGE + samples[:PAGE] + b"\1" * PAGE
        tensor.fill_(3)

    in_child(check, meanwhile=lambda: tensor.fill_(2))
    ferry.write("data:out", tensor).result()
    assert (folder / "out").read_bytes() == raw(tensor) == b"\2" * MIB


def test_a_child_gets_copies_of_a_hundred_large_tensors(ferry):
    tensors = [ferry.empty(MIB, torch.uint8) for _ in range(50)]
    tensors += [ferry.empty(MIB // 2, torch.uint8) for _ in range(50)]

    def check():
        assert not any(it.any() for it in tensors)

    in_child(check, meanwhile=lambda: [it.fill_(2) for it in tensors])


def test_the_first_fork_that_cannot_copy_everything_warns(daemon):
    code = """
import gpuferry, os
(buffer := gpuferry.connect().alloc(66 << 20))._on_fork("copy_if_small")
for _ in range(2):
    os.waitpid(os.fork() or os._exit(0), 0)
"""
    (line,) = python(code).stderr.splitlines()
    assert "66 MiB" in line and "allocate them in the child" in line


def test_a_child_never_changes_a_tensor_that_is_too_large_to_copy(daemon, samples):
    ferry = gpuferry.connect(strict=True)
    tensor = aio_handle().new_cpu_locked_tensor(65 * MIB, torch.empty(0, dtype=torch.uint8))
    tensor[-1] = 1

    def check():
        ferry.read("data:f", tensor[:PAGE]).result()
        tensor[-1] += 1
        assert raw(tensor[:PAGE]) == samples[:PAGE] and tensor[-1] == 2

    in_child(check)
    assert raw(tensor[:PAGE]) == bytes(PAGE) and tensor[-1] == 1


def test_alloc_memory_stays_shared_unless_it_is_made_private(ferry, samples):
    shared, private = ferry.alloc(MIB), ferry.alloc(MIB)
    ferry.read("data:f", private[:PAGE], PAGE).result()
    private._make_private()
    in_child(lambda: [ferry.read("data:f", it[:PAGE]).result() for it in (shared, private)])
    assert bytes(shared[:PAGE]) + bytes(private[:PAGE]) == samples[: 2 * PAGE]


class Samples(torch.utils.data.Dataset):
    def __init__(self, ferry, file, memory, has_slots=False):
        self.ferry, self.file, self.memory, self.has_slots = ferry, file, memory, has_slots

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        slot = self.memory[PAGE * index * self.has_slots :][:PAGE]
        self.ferry.read(self.file, slot, PAGE * index).result()
        return (slot if isinstance(slot, torch.Tensor) else torch.from_dlpack(slot)).clone()


def loader(dataset, context="fork", **options):
    return torch.utils.data.DataLoader(dataset, num_workers=2, multiprocessing_context=context, **options)


@pytest.mark.parametrize("by", ["path", "handle", "descriptor"])
def test_workers_get_the_right_samples_through_what_the_dataset_made(ferry, folder, samples, by):
    with open(folder / "f") as opened:
        file = "data:f" if by == "path" else ferry.open("data:f" if by == "handle" else opened)
    dataset = Samples(ferry, file, ferry.empty(PAGE, torch.uint8))
    assert b"".join(map(raw, loader(dataset))) == samples
    assert raw(dataset[1]) == samples[PAGE : 2 * PAGE]


@pytest.mark.parametrize("kind", ["alloc", "file_descriptor", "file_system"])
def test_workers_that_read_into_the_same_shared_bytes_are_told_the_remedy(ferry, samples, kind, monkeypatch):
    if kind != "alloc":
        monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", kind)
    # Pickling a tensor for a spawned worker moves it into PyTorch's shared memory too.
    memory = ferry.alloc(PAGE) if kind == "alloc" else ferry.empty(PAGE, torch.uint8).share_memory_()
    with pytest.raises(RuntimeError, match="allocate it in the worker"):
        for index, sample in enumerate(loader(Samples(ferry, "data:f", memory))):
            assert raw(sample) == samples[index * PAGE :][:PAGE]


def test_workers_may_take_turns_at_a_samples_own_slot(ferry, samples):
    dataset, order = Samples(ferry, "data:f", ferry.alloc(COUNT * PAGE), has_slots=True), [0, 1, 1, 0, 0, 0]
    expected = b"".join(samples[index * PAGE :][:PAGE] for index in order)
    assert b"".join(map(raw, loader(dataset, sampler=order))) == expected


def test_what_cannot_be_pickled_names_the_remedy(ferry, samples):
    for value in ferry.alloc(1), ferry.open("data:f"):
        with pytest.raises(TypeError, match="in the worker"):
            pickle.dumps(value)


@pytest.mark.parametrize("is_replaced", [True, False])
def test_a_childs_handle_never_reads_another_file(ferry, folder, samples, is_replaced):
    handle, memory = ferry.open("data:f"), bytearray(PAGE)
    (folder / "f").unlink()
    if is_replaced:
        (folder / "f").write_bytes(bytes(PAGE))

    def check():
        with pytest.raises(OSError, match="replaced or removed") as failure:
            ferry.read(handle, memory).result()
        assert failure.value.errno == errno.ESTALE

    in_child(check)
    ferry.read(handle, memory).result()
    assert memory == samples[:PAGE]


def test_a_child_can_neither_write_commit_nor_discard_its_parents_file(ferry, folder):
    handles = {name: ferry.open(f"data:{name}", "atomic") for name in ("commit", "close", "drop")}
    for handle in handles.values():
        ferry.write(handle, b"parent").result()
    del handle

    def check():
        for use in lambda: ferry.write(handles["commit"], b"child"), handles["commit"].commit:
            with pytest.raises(OSError, match="open it in this process"):
                use()
        handles["close"].close()
        handles.clear()

    in_child(check)
    for name, handle in handles.items():
        assert not (folder / name).exists()
        handle.commit()
        assert (folder / name).read_bytes() == b"parent"
