"""Jobs that run kernels beside their transfers, each in a process of its own."""

import json
import sys

import pytest
import torch
from support import MIB, PROGRAMS, needs_deepspeed, python, run, traffic, zips

EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


@pytest.mark.gpu
def test_pytorch_is_a_release_that_the_integrations_know(record_testsuite_property):
    record_testsuite_property("torch", torch.__version__)
    assert torch.__version__ >= (2, 4) and torch.cuda.is_available()


@pytest.mark.real_gpu
@pytest.mark.parametrize("allocator", [{}, EXPANDABLE], ids=["usual", "expandable"])
def test_fsdp_and_dtensors_resume_from_each_kind_of_save(ferry, folder, allocator):
    assert "same" in run(sys.executable, PROGRAMS / "sharded.py", folder, "cuda", **allocator).stdout
    assert traffic(ferry, "write") > 4 * 36 * MIB and traffic(ferry, "read") > 5 * 36 * MIB
    assert {archive.testzip() for name in ("daemon", "client") for archive in zips(folder / name)} == {None}


@pytest.mark.real_gpu
@pytest.mark.parametrize("copy", ["daemon", "client"])
def test_expandable_segments_are_moved_as_they_come_and_go(daemon, folder, copy):
    assert "same" in run(sys.executable, PROGRAMS / "expandable.py", folder, copy, **EXPANDABLE).stdout


@pytest.mark.real_gpu
@pytest.mark.parametrize("copy", ["daemon", "client"])
def test_transfers_leave_a_graph_capture_intact(daemon, folder, copy):
    assert "same" in run(sys.executable, PROGRAMS / "capture.py", folder, copy).stdout


@pytest.mark.real_gpu
@needs_deepspeed
def test_zero_on_a_gpu_has_the_same_losses_on_nvme_as_in_memory(ferry, folder):
    def losses(where):
        code = (
            "import gpuferry.deepspeed, runpy, sys; gpuferry.deepspeed.install(); "
            "del sys.argv[0]; runpy.run_path(sys.argv[0])"
        )
        done = python(code, PROGRAMS / "zero.py", folder, where, DS_ACCELERATOR="cuda")
        return json.loads(next(line for line in done.stdout.splitlines() if line.startswith('["0x')))

    control = losses("cpu")
    assert len(set(control)) == 10
    for where in "nvme", "gds":
        before = traffic(ferry, "read")
        assert losses(where) == control and traffic(ferry, "read") > before + 100 * MIB
