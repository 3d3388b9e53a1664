"""The tests run the installed wheel against daemons of their own, under `with-gpus 2` or on a GPU host."""

import gc
import os
from pathlib import Path

import gpuferry
import pytest
import support
from support import Daemon, on_double

for name in (
    "GPUFERRY_SOCKET",
    "GPUFERRY_STRICT",
    "GPUFERRY_COPY",
    "GPUFERRY_DEEPSPEED",
    "GPUFERRY",
    "GPUFERRY_REPORT",
):
    os.environ.pop(name, None)
os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", STATE_DIRECTORY="/dev/null/no-profiles")
# A forked child must not finalize the garbage of earlier tests, such as a DataLoader that raised. pytest
# imports modules to report a finalizer's error, and before Python 3.12 that breaks an import in progress.
os.register_at_fork(after_in_child=gc.freeze)
# The archive for a GPU host has neither the sources nor their history.
collect_ignore = [] if (support.ROOT / "Cargo.toml").exists() else ["compatibility"]


@pytest.fixture
def folder():
    with support.new_folder() as path:
        yield path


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


@pytest.fixture(scope="module")
def model():
    """Its file, and its tensors as the safetensors library loads them. A GPU host may have no network."""
    import safetensors.torch
    import torch

    with support.new_folder() as folder:
        if given := os.environ.get("GPUFERRY_TEST_MODEL"):
            path = Path(given, "model.safetensors") if Path(given).is_dir() else Path(given)
        elif (support.ROOT / "Cargo.toml").exists():
            from huggingface_hub import hf_hub_download

            path = hf_hub_download("google-t5/t5-small", "model.safetensors")
        else:
            shapes = [(8000, 576), *[(576,), (192, 576), (576, 576), (1536, 576)] * 20]
            layers = {f"layer{index}": torch.randn(shape).bfloat16() for index, shape in enumerate(shapes)}
            safetensors.torch.save_file(layers, path := folder / "model.safetensors")
        yield path, safetensors.torch.load_file(path)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: uses a GPU, and needs no network, checkout or other package")
    config.addinivalue_line("markers", "real_gpu: a gpu test that needs kernels, and skips on the double")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("real_gpu"):
            item.add_marker(pytest.mark.gpu)
            item.add_marker(pytest.mark.skipif(on_double(), reason=support.NEEDS_KERNELS), append=False)


def expected_skips():
    expected = {support.NEEDS_ROOT, support.NEEDS_FUSE} if os.geteuid() else set()
    if on_double():
        expected.add(support.NEEDS_KERNELS)
    else:
        expected |= {support.NEEDS_DOUBLE, support.NEEDS_GDS}
    if os.environ.get("GPUFERRY_TEST_OLDER_RELEASES") or not on_double():
        expected.add(support.LACKED)
    if not os.environ.get("CI"):
        expected |= {support.NEEDS_ROOT, support.NEEDS_FUSE, support.NEEDS_TWO_GPUS, support.NEEDS_DEEPSPEED}
    return expected


def pytest_sessionfinish(session):
    """A skip that this host does not excuse fails the run."""
    if hasattr(session.config, "workerinput"):  # pytest-xdist's main process gets every worker's reports.
        return
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    for report in reporter.stats.get("skipped", ()):
        if report.longrepr[2].removeprefix("Skipped: ").partition(": ")[0] not in expected_skips():
            reporter.write_line(f"\n{report.nodeid} was skipped unexpectedly", red=True)
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
