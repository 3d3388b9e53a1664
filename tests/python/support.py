import contextlib
import ctypes
import errno
import importlib.util
import io
import os
import pickle
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = Path(__file__).with_name("programs")
BIN = Path(sys.executable).parent
GPUFERRY = Path(os.environ.get("GPUFERRY_BIN") or BIN / "gpuferry").absolute()
MIB = 1 << 20

# The reasons for which a test may skip. conftest.py fails the run on any other.
NEEDS_KERNELS = "it needs kernels, which the CUDA double cannot run"
NEEDS_ROOT = "it needs root and setpriv, to run as a second user"
NEEDS_FUSE = "it needs root and bindfs, to mount a slow filesystem"
NEEDS_DOUBLE = "it needs the CUDA double"
NEEDS_GDS = "it needs GPUDirect Storage"
NEEDS_TWO_GPUS = "it needs two GPUs"
NEEDS_DEEPSPEED = "it needs DeepSpeed"
# The start of the reason for a feature that came with a later PyTorch or safetensors.
LACKED = "it needs what only a newer release has"

# The keywords for each way to and from a GPU, by the route that the daemon then counts.
WAYS = {"gds": {"route": "gds"}, "staged": {"route": "staged"}, "host": {"copy": "client"}}


def on_double():
    return "CUDA_DOUBLE_GPUS" in os.environ


needs_double = pytest.mark.skipif(not on_double(), reason=NEEDS_DOUBLE)
needs_deepspeed = pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason=NEEDS_DEEPSPEED)


def has_gds(ferry, folder):
    """Whether the gds route serves the folder. The double always has it, so a broken route cannot skip."""
    if on_double():
        return True
    try:
        ferry.write(folder / "gds-trial", ferry.alloc(2 * MIB, device=0), route="gds").result()
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        return False
    finally:
        (folder / "gds-trial").unlink(missing_ok=True)
    return True


@contextlib.contextmanager
def held_stream(seconds=20):
    """Makes a new torch stream current, and holds its work until the yielded function is called.

    A call that waits for the stream meanwhile fails the test after `seconds`, and does not hang it.
    Allocate before the block, since a real driver may wait for every stream when it allocates.
    """
    import torch

    stream, word, expired = torch.cuda.Stream(), torch.zeros(1, dtype=torch.int32).pin_memory(), []
    wait = ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2
    wait.argtypes = ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint32, ctypes.c_uint
    torch.cuda.synchronize()
    assert wait(stream.cuda_stream, word.data_ptr(), 1, 0) == 0

    def release():
        ctypes.c_uint32.from_address(word.data_ptr()).value = 1

    timer = threading.Timer(seconds, lambda: (expired.append(True), release()))
    timer.start()
    try:
        with torch.cuda.stream(stream):
            yield release
    finally:
        timer.cancel()
        release()
        stream.synchronize()
    assert not expired, "something waited for the held stream"


@contextlib.contextmanager
def new_folder():
    """A directory on a real drive."""
    parent = Path(os.environ.get("GPUFERRY_TEST_DIR", ROOT / "target/tmp"))
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as path:
        yield Path(path)


def evict(path):
    """Takes a file out of the page cache."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def stored_items(checkpoint):
    """The name and the bytes of each item."""
    for index, place in pickle.loads((checkpoint / ".metadata").read_bytes()).storage_data.items():
        with open(checkpoint / place.relative_path, "rb") as file:
            yield index.fqn, os.pread(file.fileno(), place.length, place.offset)


def zips(checkpoint):
    return (zipfile.ZipFile(io.BytesIO(item)) for _, item in stored_items(checkpoint))


def noise(seed, count):
    return random.Random(seed).randbytes(count)


def raw(tensor):
    """A tensor's bytes. This needs no kernel, which the CUDA double could not run."""
    import torch

    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def eventually(what, has_happened):
    deadline = time.monotonic() + 120
    while not has_happened():
        assert time.monotonic() < deadline, f"never happened: {what}"
        time.sleep(0.005)


def run(*command, status=0, cwd=None, **environment):
    done = subprocess.run(
        list(map(str, command)),
        env=os.environ | environment,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == status, f"{done.returncode}\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}"
    return done


def python(code, *arguments, **options):
    return run(sys.executable, "-c", code, *arguments, **options)


class Daemon:
    def __init__(self, folder, folder_settings="", **environment):
        self.run = tempfile.TemporaryDirectory(dir="/tmp")
        self.socket = f"{self.run.name}/s.sock"
        self.config, self.cuda_log = Path(self.run.name, "toml"), Path(self.run.name, "cuda")
        self.config.write_text(f"socket = 's.sock'\n[folders.data]\npath = '{folder}'\n{folder_settings}")
        self.environment = os.environ | {"CUDA_DOUBLE_LOG": str(self.cuda_log)} | environment
        self.start()

    def command(self):
        return [GPUFERRY, "serve", "--config", self.config]

    def start(self):
        self.process = subprocess.Popen(self.command(), env=self.environment)
        eventually("the daemon listens", self.is_listening)

    def is_listening(self):
        assert self.process.poll() is None
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(self.socket) == 0

    def kill(self):
        self.process.kill()
        self.process.wait()

    def cuda_count(self, event):
        return self.cuda_log.read_text().count(f" {event} ") if self.cuda_log.exists() else 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        assert self.process.wait(60) == 0
        self.run.cleanup()


def traffic(ferry, direction, field="bytes"):
    return sum(getattr(total, field) for total in ferry.stats().traffic if total.direction == direction)


@contextlib.contextmanager
def routes(ferry):
    """Yields a counter that, after the block, has the bytes that each route moved in it."""

    def totals():
        return sum((Counter({total.route: total.bytes}) for total in ferry.stats().traffic), Counter())

    before, moved = totals(), Counter()
    yield moved
    moved.update(totals() - before)
