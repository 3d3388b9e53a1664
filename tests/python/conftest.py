"""The tests run the installed wheel against daemons of their own, under `with-gpus 2`."""

import os
import shutil
import tempfile
from pathlib import Path

import gpuferry
import pytest
from support import ROOT, Daemon

for name in ("GPUFERRY_SOCKET", "GPUFERRY_STRICT", "GPUFERRY_DEEPSPEED"):
    os.environ.pop(name, None)
os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", STATE_DIRECTORY="/dev/null/no-profiles")


@pytest.fixture
def folder():
    """A directory on a real drive."""
    parent = Path(os.environ.get("GPUFERRY_TEST_DIR", ROOT / "target/tmp"))
    parent.mkdir(parents=True, exist_ok=True)
    path = Path(tempfile.mkdtemp(dir=parent))
    yield path
    shutil.rmtree(path)


@pytest.fixture
def daemon(folder, monkeypatch):
    """It serves the folder as `data`, and is what the default client and child processes use."""
    with Daemon(folder) as daemon:
        monkeypatch.setenv("GPUFERRY_SOCKET", daemon.socket)
        yield daemon
        gpuferry.default_client().close()


@pytest.fixture
def ferry(daemon):
    with gpuferry.connect() as ferry:
        yield ferry


@pytest.fixture
def slow(folder):
    """A client for whom `data:` moves 4 MiB in a second."""
    with Daemon(folder, "bytes_per_second = '4M'") as daemon, gpuferry.connect(daemon.socket) as ferry:
        yield ferry


@pytest.fixture(params=["cpu", "cuda:0"])
def device(request):
    return request.param


def pytest_sessionfinish(session):
    """No test here has a reason to skip."""
    if session.config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
