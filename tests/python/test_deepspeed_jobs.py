"""Real DeepSpeed programs, each in a process of its own, switched over by the variable alone."""

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import BIN, MIB, PROGRAMS, eventually, python, run, traffic

OLDER = str(Path(sys.prefix, "older"))
# With no compiler on the path, a build would fail.
ON = {"GPUFERRY_DEEPSPEED": "1", "PATH": str(BIN)}


def losses(output):
    return json.loads(output.splitlines()[-1])


@functools.cache
def control(path):
    with tempfile.TemporaryDirectory() as directory:
        values = losses(run(sys.executable, PROGRAMS / "zero.py", directory, "cpu", PYTHONPATH=path).stdout)
    assert len(set(values)) == 10
    return values


@pytest.mark.parametrize(
    ("where", "path"), [("nvme", ""), ("pipelined", ""), pytest.param("nvme", OLDER, id="older")]
)
def test_zero_on_nvme_has_the_losses_of_zero_in_memory(ferry, folder, where, path):
    done = run(sys.executable, PROGRAMS / "zero.py", folder, where, PYTHONPATH=path, **ON)
    assert losses(done.stdout) == control(path)
    assert done.stderr.count(f"through the daemon at '{ferry.socket}'") == 1
    assert "staged by the client" not in done.stderr and "unknown" not in done.stderr
    for direction in "read", "write":
        assert traffic(ferry, direction) > 100 * MIB and traffic(ferry, direction, "bytes_bounced") == 0


def test_zero_outlives_its_daemon(daemon, ferry, folder):
    command = [sys.executable, PROGRAMS / "zero.py", folder, "pipelined"]
    with subprocess.Popen(command, env=os.environ | ON, stdout=subprocess.PIPE, text=True) as job:
        assert "stepped\n" in job.stdout
        for _ in range(3):
            moved = traffic(ferry, "write")
            eventually("the job writes", lambda: traffic(ferry, "write") > moved + 8 * MIB)  # noqa: B023
            daemon.kill()
            daemon.start()
        assert losses(job.stdout.read()) == control("")
    assert traffic(ferry, "write") > 0


def test_ds_io_and_its_spawned_workers_run_on_the_drop_in(ferry, folder):
    flags = "--io_size=8M", "--multi_process=2", "--loops=2", "--read", "--validate", "--io_parallel=2"
    done = run(BIN / "ds_io", f"--folder={folder}", *flags, **ON | {"PATH": os.environ["PATH"]})
    assert "E2E Read Speed" in done.stdout and done.stdout.count("Pass") == 6
    assert traffic(ferry, "read") == 2 * 3 * 8 * MIB and done.stderr.count("runs DeepSpeed's I/O") == 2


def test_an_unknown_version_is_named(folder):
    shutil.copytree(OLDER, folder / "copy", copy_function=os.symlink)
    stamp = folder / "copy/deepspeed/git_version_info_installed.py"
    text = stamp.read_text()
    stamp.unlink()
    stamp.write_text(text.replace("0.19.3", "0.99.0"))
    code = "import gpuferry; gpuferry.deepspeed.install(); import deepspeed"
    assert "DeepSpeed 0.99.0 is unknown" in python(code, PYTHONPATH=str(folder / "copy")).stderr
