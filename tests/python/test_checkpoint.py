"""torch.distributed.checkpoint, against its stock writer and reader."""

import inspect
import io
import os
import pickle
import socket
import sys
import zipfile
from collections import Counter
from pathlib import Path

import gpuferry
import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoint_cases import Marked
from features import FEATURES, needs
from gpuferry.checkpoint import Reader, Writer, buffer_bytes, release_buffers, set_buffer_limit
from support import BIN, LACKED, MIB, PROGRAMS, Daemon, eventually, raw, run, traffic
from torch.distributed.checkpoint import format_utils

pytestmark = [
    pytest.mark.usefixtures("daemon"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]


def state(seed, device="cpu"):
    torch.manual_seed(seed)
    dense = {
        "large": torch.randn(1500, 1001),
        "odd": torch.randn(70_001).to(torch.float8_e4m3fn),
        "small": [torch.randn(index).bfloat16() for index in range(30)],
        "scalar": torch.tensor(seed),
        "view": torch.randn(100_000)[7:90_000],
    }
    return {
        "dense": torch.utils._pytree.tree_map(lambda tensor: tensor.to(device), dense),
        "turned": torch.randn(300, 200).t(),
        "stepped": torch.randn(60, 400)[::2, 3:],
        "conjugate": torch.randn(9, dtype=torch.complex64).conj(),
        "objects": {"step": seed, "name": f"run {seed}", "pair": (Counter(a=seed), None)},
    }


def plain(state):
    def convert(value):
        return (
            (value.dtype, value.shape, raw(value.resolve_conj())) if torch.is_tensor(value) else repr(value)
        )

    return torch.utils._pytree.tree_map(convert, state, is_leaf=lambda value: type(value) is tuple)


def loaded(path, reader=Reader, device="cpu"):
    target = state(0, device)
    dcp.load(target, storage_reader=reader(path))
    return plain(target)


def test_each_side_reads_what_the_other_wrote(ferry, folder, device):
    dcp.save(state(1, device), storage_writer=Writer("data:ours"))
    dcp.async_save(state(1, device), storage_writer=Writer(folder / "async")).result()
    dcp.save(state(1), storage_writer=dcp.FileSystemWriter(folder / "stock", thread_count=2))
    for name in "ours", "async", "stock":
        assert loaded(folder / name, dcp.FileSystemReader) == plain(state(1))
        before = traffic(ferry, "read")
        assert loaded(f"data:{name}", Reader, device) == plain(state(1))
        assert traffic(ferry, "read") - before > 6 * MIB


def test_every_item_is_a_valid_zip_and_another_dtype_is_converted(folder):
    metadata = dcp.save(state(1), storage_writer=Writer(folder))
    for place in metadata.storage_data.values():
        item = (folder / place.relative_path).read_bytes()[place.offset :][: place.length]
        assert zipfile.ZipFile(io.BytesIO(item)).testzip() is None
    target = {"turned": torch.zeros(200, 300, dtype=torch.float64)}
    dcp.load(target, storage_reader=Reader(folder))
    assert torch.equal(target["turned"], state(1)["turned"].double())


@pytest.mark.parametrize("ours, stock", [(Writer, dcp.FileSystemWriter), (Reader, dcp.FileSystemReader)])
def test_every_argument_of_stock_has_its_name_place_and_default(ours, stock):
    mine, theirs = (list(inspect.signature(it).parameters.values())[1:] for it in (ours, stock))
    about = [[(it.name, it.kind, it.default) for it in each] for each in (mine[: len(theirs)], theirs)]
    assert about[0] == about[1] and issubclass(ours, stock)
    for path in "a", "/", "/proc/a/b", "s3://a/b", Path("s3://a"), "":
        assert ours.validate_checkpoint_id(path) == stock.validate_checkpoint_id(path)
    assert ours("a/b").checkpoint_id == stock("a/b").checkpoint_id


def test_an_argument_that_stock_lacks_is_refused_unless_it_has_its_default(monkeypatch):
    stock = dcp.FileSystemReader.__init__
    monkeypatch.setattr(dcp.FileSystemReader, "__init__", lambda self, path: stock(self, path))
    assert Reader("a", None).checkpoint_id == Path("a")
    with pytest.raises(TypeError, match="no argument '_extension_registry'; leave it out, or upgrade"):
        Reader("a", object())


def test_a_colon_names_a_folder_only_if_the_daemon_has_it_and_a_url_is_refused(folder, monkeypatch):
    (folder / "here").mkdir()
    monkeypatch.chdir(folder / "here")
    for name, path in (
        ("at-12:30", "here/at-12:30"),
        ("./data:a", "here/data:a"),
        ("data:b", "b"),
        ("", "here"),
    ):
        dcp.save({"name": name}, storage_writer=Writer(name))
        for reader in Reader(name), dcp.FileSystemReader(folder / path):
            dcp.load(back := {"name": None}, storage_reader=reader)
            assert back == {"name": name}
    with pytest.raises(dcp.CheckpointException, match="use FsspecWriter"):
        dcp.save({"name": 1}, storage_writer=Writer("memory://a"))


def test_pytorchs_converter_reads_a_checkpoint(folder):
    dcp.save(state(1), storage_writer=Writer(folder, thread_count=3))
    format_utils.dcp_to_torch_save(folder, folder / "whole.pt")
    assert plain(torch.load(folder / "whole.pt", weights_only=False)) == plain(state(1))
    assert len(list(folder.glob("*.distcp"))) == 3


def test_a_subclass_that_changes_nothing_loads_without_being_declared_safe(folder):
    dcp.save({"t": torch.ones(3).as_subclass(Marked)}, storage_writer=Writer(folder))
    dcp.load(back := {"t": torch.zeros(3)}, storage_reader=dcp.FileSystemReader(folder))
    assert back["t"].tolist() == [1] * 3


def test_what_stock_decodes_still_comes_through_the_daemon_and_tied_tensors_come_once(ferry, folder):
    saved = {"a": torch.ones(MIB), "b": torch.full((MIB,), 2.0), "turned": torch.ones(512, 512).t()}
    dcp.save(saved, storage_writer=dcp.FileSystemWriter(folder))
    tied = torch.zeros(MIB)
    dcp.load({"a": tied, "b": tied, "turned": torch.zeros(512, 512)}, storage_reader=Reader(folder))
    assert tied.unique().tolist() == [2] and traffic(ferry, "read") // MIB == 5


def test_a_view_with_the_same_ends_as_its_base_does_not_count_as_tied(folder):
    dcp.save({"a": torch.ones(3), "b": torch.full((2,), 2.0)}, storage_writer=Writer(folder))
    base = torch.zeros(3)
    dcp.load({"a": base, "b": base[::2]}, storage_reader=Reader(folder))
    assert base.tolist() == [2, 1, 2]


@needs("checkpoints in the safetensors format")
def test_an_async_save_takes_one_tensor_twice_in_the_safetensors_format(folder):
    tied, safetensors = dict.fromkeys("ab", torch.ones(3)), dcp.filesystem.SerializationFormat.SAFETENSORS
    for writer in Writer, dcp.FileSystemWriter:
        path = folder / writer.__name__
        dcp.async_save(tied, storage_writer=writer(path, serialization_format=safetensors)).result()
        [data] = path.glob("*.distcp")
        assert data.read_bytes().endswith(raw(torch.ones(6)))


def test_a_large_tensor_is_stored_before_its_planner_reuses_it(folder):
    class Reusing(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            return scratch.fill_(int(item.index.fqn))

    scratch = torch.zeros(17 * MIB, dtype=torch.uint8)
    dcp.save({"1": scratch, "2": scratch}, storage_writer=Writer(folder), planner=Reusing())
    dcp.load(back := {"1": scratch}, storage_reader=Reader(folder))
    assert back["1"].max() == 1


def test_a_truncated_file_is_refused_by_name(folder):
    dcp.save(state(1), storage_writer=Writer(folder))
    [data] = folder.glob("*.distcp")
    os.truncate(data, 3 * MIB)
    # The releases of PyTorch load the items in different orders.
    words = f"{data.name}' has {3 * MIB} bytes, and '(conjugate|dense.large)'"
    with pytest.raises(dcp.CheckpointException, match=words):
        loaded(folder)


def test_an_async_save_keeps_the_state_of_its_moment_and_drains_as_bulk(ferry, folder, device):
    release_buffers()
    events, current, saves = ferry.watch(), state(1, device), []
    for step in range(3):
        writer = pickle.loads(pickle.dumps(Writer(folder / "unused")))
        saves.append(dcp.async_save(current, storage_writer=writer, checkpoint_id=folder / str(step)))
        current["dense"]["large"].copy_(torch.full((1500, 1001), float(step)))
        current["objects"]["pair"][0]["a"] += 1
    [save.result() for save in saves]
    assert loaded(folder / "0") == plain(state(1)) != loaded(folder / "1")
    assert sorted(os.listdir(folder)) == ["0", "1", "2"]
    first = next(events)
    assert (first.priority, first.bytes > 6 * MIB, first.bytes_bounced < MIB) == ("bulk", True, True)


def test_snapshot_buffers_are_reused_capped_and_released(folder):
    def save():
        dcp.async_save(state(1), storage_writer=Writer(folder)).result()
        gpuferry.checkpoint._snapshot.wait_for_earlier_saves()
        return buffer_bytes()

    release_buffers()
    eventually("earlier tests' buffers have gone", lambda: buffer_bytes() == 0)
    assert 6 * MIB < save() == save() == save() < 8 * MIB
    release_buffers()
    assert buffer_bytes() == 0
    previous = set_buffer_limit(MIB)
    try:
        assert save() == 0 and loaded(folder) == plain(state(1))
        set_buffer_limit(8 * MIB)
        saves = [dcp.async_save(state(seed), storage_writer=Writer(folder)) for seed in range(2, 6)]
        assert 0 < buffer_bytes() <= 8 * MIB
        [save.result() for save in saves]
    finally:
        set_buffer_limit(previous)
    assert loaded(folder) == plain(state(5)) and len(os.listdir(folder)) == 2


@needs("plan caching")
def test_a_planner_that_caches_its_plans_gets_whole_checkpoints(folder):
    for seed, name in enumerate("aab"):
        dcp.save(
            state(seed),
            storage_writer=Writer(folder / name),
            planner=dcp.DefaultSavePlanner(enable_plan_caching=True),
        )
        assert loaded(folder / name) == plain(state(seed)) and len(os.listdir(folder / name)) == 2


def test_queued_saves_through_one_writer_each_go_where_they_were_sent(folder, monkeypatch):
    writer, saves = Writer(), []
    for seed in range(4):
        (folder / str(seed)).mkdir()
        monkeypatch.chdir(folder / str(seed))
        writer.reset(f"step{seed}")
        saves.append(dcp.async_save(state(seed), storage_writer=writer))
    [save.result() for save in saves]
    assert all(loaded(folder / f"{seed}/step{seed}") == plain(state(seed)) for seed in range(4))


def test_a_snapshot_keeps_what_marks_a_tensor_as_a_shard(folder):
    shard = torch.arange(4.0)
    vars(shard).update(
        global_shape=(4,), global_offsets=((2,), (0,)), local_offsets=((0,), (2,)), local_sizes=((2,), (2,))
    )
    if len(dcp.save({"t": shard}, checkpoint_id=folder / "stock").state_dict_metadata["t"].chunks) == 1:
        pytest.skip(f"{LACKED}: attributes that mark a shard")
    dcp.async_save({"t": shard}, storage_writer=Writer(folder)).result()
    dcp.load(back := {"t": torch.zeros(4)}, storage_reader=Reader(folder))
    assert back["t"].tolist() == [2, 3, 0, 1]


@needs("saves without collectives")
def test_a_save_without_collectives_replaces_a_collective_one_only_if_it_is_alone(folder, monkeypatch):
    for seed in 1, 2:
        dcp.save(state(seed), storage_writer=Writer(folder / "own"), use_collectives=False)
    assert loaded(folder / "own") == plain(state(2)) and len(os.listdir(folder / "own")) == 2
    dcp.save(state(1), storage_writer=Writer(folder / "other"))
    with monkeypatch.context() as several_ranks, pytest.raises(FileExistsError, match="would hide"):
        several_ranks.setattr(torch.distributed, "is_initialized", lambda: True)
        several_ranks.setattr(torch.distributed, "get_world_size", lambda: 2)
        writer = Writer(folder / "other")
        writer.set_up_storage_writer(True, rank=0, use_collectives=False)
        writer.prepare_local_plan(dcp.SavePlan([]))
    dcp.save(state(2), storage_writer=Writer(folder / "other"), use_collectives=False)
    assert loaded(folder / "other") == plain(state(2)) and len(os.listdir(folder / "other")) == 2


class FailingPlanner(dcp.DefaultSavePlanner):
    def resolve_data(self, item):
        if item.index.fqn == "stepped":
            raise MemoryError("on purpose")
        return super().resolve_data(item)


def test_a_failed_save_leaves_the_earlier_one_and_holds_up_no_later_one(folder):
    dcp.save(state(1), storage_writer=dcp.FileSystemWriter(folder / "old"))
    for name in "old", "new":
        failed = dcp.async_save(state(2), storage_writer=Writer(folder / name), planner=FailingPlanner())
        with pytest.raises(dcp.CheckpointException, match="on purpose"):
            failed.result()
    with pytest.raises(dcp.CheckpointException, match="overwrite is off"):
        dcp.save(state(2), storage_writer=Writer(folder / "old", overwrite=False))
    assert loaded(folder / "old") == plain(state(1)) and not (folder / "new/.metadata").exists()
    dcp.save(state(3), storage_writer=Writer(folder / "old"))
    assert loaded(folder / "old") == plain(state(3))


def test_saves_that_are_killed_at_any_point_leave_one_whole_checkpoint(folder):
    code = """
import os, random, sys, time, torch, torch.distributed.checkpoint as dcp
from gpuferry.checkpoint import Reader, Writer
def save(value):
    dcp.save({"a": torch.full((3 << 20,), value), "b": value}, storage_writer=Writer(sys.argv[1]))
torch.set_num_threads(1)
save(0)
start = time.monotonic()
save(0)
seen, longest = set(), max(0.25, 4 * (time.monotonic() - start))
for turn in range(1, 41):
    if (child := os.fork()) == 0:
        for value in range(1000 * turn, 1000 * turn + 999):
            save(value)
    time.sleep(random.Random(turn).uniform(0, longest))
    os.kill(child, 9), os.waitpid(child, 0)
    state = {"a": torch.full((3 << 20,), -1), "b": -1}
    dcp.load(state, storage_reader=dcp.FileSystemReader(sys.argv[1]))
    assert (state["a"] == state["b"]).all()
    seen.add(state["b"])
save(0)
print(len(seen))
"""
    # PyTorch 2.4's planner starts CUDA if there is a GPU, and then fails in a forked child.
    assert int(run(sys.executable, "-c", code, folder, CUDA_VISIBLE_DEVICES="").stdout) > 3
    assert len(os.listdir(folder)) == 2, os.listdir(folder)


def test_a_save_outlives_its_daemon(folder, monkeypatch):
    with Daemon(folder, "bytes_per_second = '4M'") as slow:
        monkeypatch.setenv("GPUFERRY_SOCKET", slow.socket)
        save = dcp.async_save(state(1), storage_writer=Writer(folder))
        eventually("the file is being written", lambda: any(folder.glob(".gpuferry-*.tmp")))
        slow.kill()
        slow.start()
        save.result()
        assert loaded(folder, dcp.FileSystemReader) == plain(state(1))


def test_two_ranks_save_through_two_daemons_and_one_or_three_load(daemon, folder):
    with Daemon(folder) as second, gpuferry.connect(second.socket) as observer:
        for action, ranks in ("save", 2), ("load", 1), ("load", 3):
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            launch = (
                BIN / "torchrun",
                f"--nproc-per-node={ranks}",
                "--master-addr=127.0.0.1",
                f"--master-port={port}",
            )
            done = run(*launch, PROGRAMS / "ranks.py", action, folder, daemon.socket, second.socket)
            assert done.stdout.count("done") == ranks
        assert traffic(observer, "write") > 7 * 2 * MIB and traffic(observer, "read") > 0
    names = ["sync", "overlapping"] + ["process"] * FEATURES["async saves in a process"]
    assert {len(os.listdir(folder / name)) for name in names} == {3}
