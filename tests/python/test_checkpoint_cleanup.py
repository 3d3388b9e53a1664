"""Which files a save removes from its directory, and which it keeps."""

import errno
import fcntl
import os
import pickle
import shutil
import threading
import uuid

import pytest
import torch
import torch.distributed.checkpoint as dcp
from features import FEATURES, needs
from gpuferry._rewriting import retry_after_restart
from gpuferry.checkpoint import Reader, Writer, _claims, _writer

pytestmark = [pytest.mark.usefixtures("daemon"), pytest.mark.filterwarnings("ignore::UserWarning")]


def save(path, value, writer=Writer, **options):
    dcp.save({"t": torch.full((1000,), value)}, storage_writer=writer(path), **options)


def value_in(path):
    dcp.load(state := {"t": torch.full((1000,), -1)}, storage_reader=Reader(path))
    [value] = state["t"].unique().tolist()
    return value


def names(path):
    return set(os.listdir(path))


def written(path, value, rank=0, writer=None, **options):
    """Runs a save up to its commit, and returns the function that commits it."""
    writer, planner = writer or Writer(path), dcp.DefaultSavePlanner()
    planner.set_up_planner({"t": torch.full((1000,), value)})
    options |= {"rank": rank} if FEATURES["saves without collectives"] else {}
    writer.set_up_storage_writer(True, **options)
    plans, metadata = planner.create_global_plan([writer.prepare_local_plan(planner.create_local_plan())])
    results = writer.write_data(writer.prepare_global_plan(plans)[0], planner).wait()
    return lambda: writer.finish(metadata, [results])


@pytest.fixture
def unseen_locks(monkeypatch):
    """Every lock can be taken, as when its holder is on another host."""
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)


def test_another_hosts_save_keeps_its_files_though_no_lock_shows(folder, monkeypatch, unseen_locks, caplog):
    (folder / "boot").write_text("another host")
    with monkeypatch.context() as there:
        there.setattr(_claims, "_BOOT_ID", folder / "boot")
        commit = written(folder / "c", 1)
    theirs = names(folder / "c")
    for name in theirs:
        os.utime(folder / "c" / name, (0, 0))
    for value in 2, 3:
        save(folder / "c", value)
    assert theirs < names(folder / "c") and len(names(folder / "c")) == 4
    assert caplog.text.count("delete them when no save is running") == 1
    commit()
    assert value_in(folder / "c") == 1
    save(folder / "c", 4)
    assert len(names(folder / "c")) == 2


def test_where_locks_fail_only_the_replaced_files_go(folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", refuse)
    commit = written(folder, 1)
    save(folder, 2)
    commit()
    assert value_in(folder) == 1 and len(names(folder)) == 2


def test_a_save_on_this_host_keeps_its_files_until_it_has_ended(folder):
    commit = written(folder, 1)
    save(folder, 2)
    commit()
    assert value_in(folder) == 1 and len(names(folder)) == 2
    written(folder, 3)
    assert len(list(folder.glob("*.distcp"))) == 2
    save(folder, 4)
    assert len(names(folder)) == 2


def test_a_killed_save_keeps_its_files_while_the_daemon_may_still_commit_it(folder):
    commit = written(folder, 1)
    [marker], [data] = folder.glob(".gpuferry-save-*"), folder.glob("*.distcp")
    del commit
    marker.write_bytes(b"\0")
    with open(temporary := folder / f".gpuferry-{'0' * 16}-{'1' * 16}.tmp", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        save(folder, 2)
        assert data.exists()
    temporary.unlink()
    save(folder, 3)
    assert len(names(folder)) == 2


def test_a_commit_that_is_repeated_after_another_save_still_has_its_files(folder, monkeypatch):
    commit = written(folder, 1)

    def twice(write_file):
        monkeypatch.setattr(_writer, "retry_after_restart", retry_after_restart)
        write_file()
        save(folder, 2)
        write_file()

    monkeypatch.setattr(_writer, "retry_after_restart", twice)
    commit()
    assert value_in(folder) == 1


@pytest.mark.parametrize("first", [Writer, dcp.FileSystemWriter])
def test_a_file_that_the_stock_writer_is_writing_is_kept(folder, first):
    save(folder, 1, first)
    for path in folder.iterdir():
        os.utime(path, (1, 1))
    commit = written(folder, 2, writer=dcp.FileSystemWriter(folder))
    save(folder, 3)
    commit()
    assert value_in(folder) == 2
    save(folder, 4)
    assert len(names(folder)) == 2


def test_an_earlier_releases_checkpoint_is_replaced_and_its_running_save_is_not(folder):
    save(folder, 1)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    [place] = metadata.storage_data.values()
    place.relative_path = (
        (folder / place.relative_path).rename(folder / f"__0_{uuid.uuid4().hex}.distcp").name
    )
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    running = {f"__1_{uuid.uuid4().hex}.distcp", f".gpuferry-save-__{uuid.uuid4().hex}"}
    for name in running:
        (folder / name).write_text("theirs")
    save(folder, 2)
    assert running < names(folder) and len(names(folder)) == 4


@needs("saves without collectives")
def test_the_checkpoints_of_single_ranks_keep_their_files(folder):
    for rank in 0, 1, 10, 1:
        written(folder, rank, rank, use_collectives=False)()
    of_ranks = names(folder)
    assert len(of_ranks) == 6
    save(folder, 7)
    save(folder, 8)
    assert of_ranks < names(folder) and len(names(folder)) == 8


@pytest.mark.parametrize("first", [Writer, dcp.FileSystemWriter])
@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_save_over_links_to_another_checkpoints_files_leaves_that_one_whole(folder, first, link):
    save(folder / "a", 1, first)
    shutil.copytree(folder / "a", folder / "b", copy_function=link)
    save(folder / "b", 2)
    assert (value_in(folder / "a"), value_in(folder / "b")) == (1, 2)
    assert len(names(folder / "a")) == len(names(folder / "b")) == 2


def test_metadata_is_never_run_and_names_nothing_outside_its_directory(folder):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    (folder / "c").mkdir()
    kept = [folder / "__0_0.distcp", folder / "c/__0_0.distcp"]
    for path in kept:
        path.write_text("another's")
    (folder / "c/.metadata").write_bytes(pickle.dumps([Code(), "../__0_0.distcp"]))
    save(folder / "c", 1)
    assert all(path.exists() for path in kept) and not (folder / "ran").exists()


@pytest.mark.parametrize("save_with", [dcp.save, dcp.async_save])
def test_a_save_that_fails_removes_its_own_files(folder, save_with):
    state = {str(index): torch.ones(3) for index in range(20)} | {"cannot": lambda: "be pickled"}
    threads = threading.active_count()
    with pytest.raises(dcp.CheckpointException, match="pickle"):
        save_with(state, storage_writer=Writer(folder, False, thread_count=3)).result()
    assert not names(folder) and threading.active_count() <= threads + 1
