import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = Path(__file__).with_name("programs")
BIN = Path(sys.executable).parent
MIB = 1 << 20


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

    def start(self):
        self.process = subprocess.Popen(
            [BIN / "gpuferry", "serve", "--config", self.config], env=self.environment
        )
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
