"""Completion callbacks, and reads through the page cache."""

import errno
import os
import queue
import threading

import pytest
import torch
from gpuferry import _native
from gpuferry._cache import is_resident
from support import MIB, eventually, evict, noise, python


def test_callbacks_run_once_each_in_order_whatever_the_ending(slow, folder, caplog):
    (folder / "f").write_bytes(noise(1, 64 * MIB))
    tensor, seen = torch.zeros(2 * MIB, dtype=torch.uint8), queue.Queue()
    reading = slow.read("data:f", tensor)
    reading.add_done_callback(lambda _: 1 / 0)
    for number in range(3):
        reading.add_done_callback(lambda it, n=number: seen.put((n, it.result().bytes, int(tensor[-1]))))
    last = (folder / "f").read_bytes()[2 * MIB - 1]
    assert [seen.get(timeout=60) for _ in range(3)] == [(n, 2 * MIB, last) for n in range(3)]
    assert "ZeroDivisionError" in caplog.text

    cancelled, failed = slow.read("data:f", bytearray(64 * MIB)), slow.read("data:missing", bytearray(1))
    for future in cancelled, failed:
        future.add_done_callback(seen.put)
    cancelled.cancel()
    assert {seen.get(timeout=60), seen.get(timeout=60)} == {cancelled, failed}
    assert [pytest.raises(OSError, it.result).value.errno for it in (cancelled, failed)] == [
        errno.ECANCELED,
        errno.ENOENT,
    ]

    eventually("the thread has ended", lambda: "gpuferry-callbacks" not in str(threading.enumerate()))
    reading.add_done_callback(lambda _: seen.put(threading.current_thread()))
    assert seen.get_nowait() is threading.current_thread() and seen.empty()
    with pytest.raises(TypeError, match="give a function"):
        reading.add_done_callback(None)


def test_many_dropped_futures_each_call_back(ferry, folder):
    (folder / "f").write_bytes(bytes(4096))
    seen = queue.Queue()
    for number in range(2000):
        ferry.read("data:f", bytearray(9)).add_done_callback(lambda _, n=number: seen.put(n))
    assert sorted(seen.get(timeout=60) for _ in range(2000)) == list(range(2000)) and seen.empty()


def test_an_exit_waits_for_callbacks_and_their_transfers_and_a_fork_repeats_none(slow, folder):
    code = """if True:
        import gpuferry, os, sys
        ferry = gpuferry.connect()
        def again(_):
            ferry.write("data:second", b"x").add_done_callback(lambda it: print(it.result().bytes))
        ferry.write("data:first", bytes(6 << 20)).add_done_callback(again)
        if not (child := os.fork()):
            sys.exit(0)
        os.waitpid(child, 0)"""
    assert python(code, GPUFERRY_SOCKET=slow.socket).stdout == "1\n"


@pytest.mark.parametrize("cached", [False, True])
def test_a_read_fills_the_page_cache_only_if_asked(ferry, folder, cached):
    (folder / "f").write_bytes(data := noise(1, 8 * MIB))
    for read in ferry.read, lambda file, into, **named: ferry.readv(file, [(0, into)], **named):
        evict(folder / "f")
        done = read("data:f", into := bytearray(8 * MIB), cached=cached).result()
        with open(folder / "f", "rb") as file:
            assert (into == data, is_resident(file.fileno())) == (True, cached)
        assert ("page cache" in done.reason) == cached


def test_a_file_is_seen_as_cached_where_reads_cannot_be_non_blocking(folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EOPNOTSUPP, "as on overlay")

    monkeypatch.setattr(os, "preadv", refuse)
    (folder / "f").write_bytes(noise(1, 8 * MIB))
    with open(folder / "f", "rb") as file:
        assert is_resident(file.fileno())
        evict(folder / "f")
        assert not is_resident(file.fileno())


@pytest.mark.parametrize("has_non_blocking_reads", [True, False])
def test_a_file_is_not_seen_as_cached_on_a_drive_that_answers_at_once(
    folder, monkeypatch, has_non_blocking_reads
):
    """A read that misses the page cache can end before its thread has had to wait. Here each one seems to."""

    def preadv(descriptor, buffers, offset, _):
        if not has_non_blocking_reads:
            raise OSError(errno.EOPNOTSUPP, "as on overlay")
        return len(os.pread(descriptor, len(buffers[0]), offset))

    monkeypatch.setattr(os, "preadv", preadv)
    monkeypatch.setattr(_native, "reads_without_sleeping", lambda file, at: len(os.pread(file, 1, at)) == 1)
    (folder / "f").write_bytes(noise(1, 8 * MIB))
    with open(folder / "f", "rb") as file:
        assert is_resident(file.fileno())
        evict(folder / "f")
        assert not is_resident(file.fileno())
