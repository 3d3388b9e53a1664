"""Futures, errors, threads, forks and the end of a process."""

import asyncio
import concurrent.futures
import errno
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import gpuferry
import pytest
import torch
from support import MIB, Daemon, eventually, noise, python, raw


def test_failures_are_the_matching_oserror(ferry, folder):
    (folder / "short").write_bytes(bytes(8192))
    with pytest.raises(FileNotFoundError, match="missing"):
        ferry.read(folder / "missing", bytearray(1)).result()
    with pytest.raises(IsADirectoryError):
        ferry.read(folder, bytearray(1)).result()
    with pytest.raises(OSError, match="needs 16384 bytes and the file has 8192") as failure:
        ferry.read("data:short", ferry.alloc(16384)).result()
    assert (failure.value.errno, failure.value.bytes_done) == (errno.ENODATA, 8192)
    for bad in {"mode": "append"}, {"priority": "high"}, {"route": "fast"}, {"offset": -1}:
        with pytest.raises(ValueError, match="expected one of|negative"):
            ferry.write("data:f", b"x", **bad)
    with pytest.raises(FileNotFoundError, match="gpuferry serve"):
        gpuferry.connect("/nonexistent.sock")
    ferry.close()
    with pytest.raises(ValueError, match="closed"):
        ferry.write("data:f", b"x")


def test_files_go_by_path_descriptor_object_or_handle(ferry, folder):
    odd = os.fsencode(folder) + b"/\xff\n"
    ferry.write(odd, b"0").result()
    with open(odd, "r+b") as file:
        file.write(b"1")
        ferry.write(file, b"2", 1).result()
        ferry.write(file.fileno(), b"3", 2).result()
        file.seek(0)
        assert file.read() == b"123"
    with pytest.raises(ZeroDivisionError), ferry.open(odd, "atomic") as handle:
        ferry.write(handle, b"never")
        raise ZeroDivisionError
    with ferry.open("data:new", "atomic", expected_size=MIB) as handle:
        ferry.writev(handle, [(2, b"cd"), (0, b"ab"), (4, b"")])
    assert (os.path.getsize(odd), (folder / "new").read_bytes(), len(os.listdir(folder))) == (3, b"abcd", 2)


def test_a_future_times_out_and_cancels(slow):
    future = slow.write("data:f", slow.alloc(256 * MIB))
    for kind in TimeoutError, asyncio.TimeoutError, concurrent.futures.TimeoutError:
        with pytest.raises(kind):
            future.result(timeout=0.02)
    assert not future.done() and future.cancel()
    with pytest.raises(OSError) as failure:
        future.result()
    assert failure.value.errno == errno.ECANCELED and future.done() and not future.cancel()


def test_a_cancel_returns_true_however_fast_it_takes_effect(folder, request):
    # On one CPU, the threads that carry out a cancel preempt a caller of the lowest priority.
    cpus = os.sched_getaffinity(0)
    request.addfinalizer(lambda: os.sched_setaffinity(0, cpus))
    os.sched_setaffinity(0, [min(cpus)])
    code = """
import gpuferry, os, sys, time
ferry = gpuferry.connect(sys.argv[1])
source = ferry.alloc(1 << 28)
ferry.write('data:f', source[:4096]).result()
os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
for _ in range(50):
    future = ferry.write('data:f', source)
    time.sleep(0.002)
    print(future.cancel())
    try:
        future.result()
    except OSError as error:
        print(error.errno, flush=True)
os._exit(0)
"""
    with Daemon(folder, "bytes_per_second = '4M'") as daemon:
        assert python(code, daemon.socket).stdout.split() == 50 * ["True", str(errno.ECANCELED)]


def test_a_reusable_buffer_may_be_overwritten(slow, folder):
    source = bytearray(noise(1, 2 * MIB))
    future = slow.write("data:f", source, mode="sync")
    future.wait_reusable()
    source[:] = bytes(2 * MIB)
    future.result()
    assert (folder / "f").read_bytes() == noise(1, 2 * MIB)


def test_futures_are_awaitable_and_leave_the_loop_running(daemon, ferry, folder):
    async def main():
        # If anything blocks the loop, the timer lets the transfers end, and the test fails.
        timer = threading.Timer(60, daemon.process.send_signal, [signal.SIGCONT])
        daemon.process.send_signal(signal.SIGSTOP)
        timer.start()
        try:
            futures = [ferry.write("data:f", bytes([index]) * 8192, 8192 * index) for index in range(200)]
            everything = asyncio.gather(*futures, futures[-1].reusable())
            for _ in range(10):
                await asyncio.sleep(0.001)
            assert not everything.done() and timer.is_alive()
        finally:
            timer.cancel()
            daemon.process.send_signal(signal.SIGCONT)
        assert (await everything)[0].bytes == 8192
        with pytest.raises(FileNotFoundError):
            await ferry.read("data:missing", bytearray(1))

    for _ in range(2):
        asyncio.run(main())
    assert (folder / "f").read_bytes() == b"".join(bytes([index]) * 8192 for index in range(200))


def test_another_thread_runs_during_a_wait(slow):
    counted, stop = [0], threading.Event()

    def count():
        while not stop.wait(0.001):
            counted[0] += 1

    futures = [slow.write("data:f", bytes(4096), 4096 * index) for index in range(1000)]
    counter = threading.Thread(target=count)
    counter.start()
    futures[-1].result()
    during = counted[0]
    stop.set()
    counter.join()
    assert during > 20 and sum(future.result().bytes for future in futures) == 4096 * 1000


def test_ctrl_c_ends_a_wait(slow):
    code = (
        "import gpuferry, signal, sys\n"
        # A shell's background jobs start with it ignored.
        "signal.signal(signal.SIGINT, signal.default_int_handler)\nferry = gpuferry.connect(sys.argv[1])\n"
        "future = ferry.write('data:f', ferry.alloc(1 << 30))\n"
        "try:\n print(flush=True); future.result()\nexcept KeyboardInterrupt:\n sys.exit(7 * future.cancel())"
    )
    with subprocess.Popen([sys.executable, "-c", code, slow.socket], stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        time.sleep(0.2)
        child.send_signal(signal.SIGINT)
        assert child.wait(60) == 7


def test_threads_share_a_client_and_a_future(ferry):
    def round_trip(seed):
        data, back = noise(seed, 100_000 + seed), bytearray(100_000 + seed)
        ferry.write(f"data:{seed}", data).result()
        ferry.read(f"data:{seed}", back).result()
        return back == data and shared.result().bytes == 64 * MIB

    shared = ferry.write("data:big", ferry.alloc(64 * MIB))
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(round_trip, range(64)))


def test_watch_reports_completions(ferry):
    events = ferry.watch()
    ferry.write("data:f", ferry.alloc(4096), priority="bulk").result()
    event = next(events)
    assert (event.folder, event.path, event.direction, event.priority) == ("data", "f", "write", "bulk")
    assert (event.bytes, event.pid, event.error) == (4096, os.getpid(), None)
    ferry.close()
    assert list(events) == []


class Samples(torch.utils.data.Dataset):
    def __init__(self, ferry, path):
        self.ferry, self.path, self.scratch = ferry, path, ferry.alloc(64 * 4096)

    def __len__(self):
        return 64

    def __getitem__(self, index):
        slot = self.scratch[4096 * index :][:4096]
        self.ferry.read(self.path, slot, 4096 * index).result()
        return torch.from_dlpack(slot).clone()


@pytest.mark.parametrize("private", [False, True])
def test_forked_workers_reconnect_and_the_parent_goes_on(daemon, folder, monkeypatch, private):
    if private:
        monkeypatch.delenv("GPUFERRY_SOCKET")
    (folder / "f").write_bytes(noise(1, 64 * 4096))
    with gpuferry.connect() as ferry:
        samples, pid = Samples(ferry, folder / "f"), ferry.daemon_pid
        for _ in range(3):
            busy = [ferry.write(folder / "out", noise(2, 8 * MIB)), ferry.read(folder / "f", samples.scratch)]
            loader = torch.utils.data.DataLoader(samples, 8, num_workers=2, multiprocessing_context="fork")
            assert b"".join(map(raw, loader)) == noise(1, 64 * 4096)
            assert [future.result().bytes for future in busy] == [8 * MIB, 64 * 4096]
        assert (ferry.daemon_pid, ferry.is_private) == (pid, private)
        assert pickle.loads(pickle.dumps(ferry)).is_private == private


def test_a_child_that_exits_harms_nothing_and_one_that_lingers_holds_nothing(folder):
    code = """
import gpuferry, os, sys
ferry = gpuferry.connect()
buffer, handle = ferry.alloc(1 << 20), ferry.open(sys.argv[1], "atomic")
future = ferry.write(handle, buffer)
if os.fork() == 0:
    try:
        future.result()
    except RuntimeError:
        del buffer, handle, future, ferry
        sys.exit(0)
    os._exit(1)
assert os.wait()[1] == 0
ferry.write(handle, buffer, 1 << 20)
handle.commit()
print(ferry.daemon_pid, flush=True)
if os.fork() == 0:
    sys.stdin.read()
os._exit(0)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, folder / "f"], **pipes) as parent:
        status = f"/proc/{int(parent.stdout.readline())}/cwd"
        eventually("the private daemon ends", lambda: not os.path.exists(status))
    assert (folder / "f").stat().st_size == 2 * MIB


def test_exit_waits_for_dropped_writes_and_reports_their_failure(slow, folder):
    code = (
        "import gpuferry, sys\ngpuferry.connect(sys.argv[1]).write('data:f', b'x' * (2 << 20))\n"
        "gpuferry.connect(sys.argv[1]).write('data:no/such', b'x')"
    )
    errors = python(code, slow.socket).stderr
    assert (folder / "f").read_bytes() == b"x" * 2 * MIB
    assert "nobody waited for" in errors and "data:no/such" in errors
    assert errors.count("staged by the client") == 1


def test_a_forked_workers_exit_waits_for_dropped_writes(slow, folder):
    worker = multiprocessing.get_context("fork").Process(target=slow.write, args=("data:f", b"x" * 2 * MIB))
    worker.start()
    worker.join()
    assert (folder / "f").read_bytes() == b"x" * 2 * MIB
