"""The integrations on a host that will pin no memory."""

import pytest
from support import needs_double, python, zips

pytestmark = [pytest.mark.gpu, needs_double]

JOB = """
import sys, torch, torch.distributed.checkpoint as dcp
from gpuferry.checkpoint import Writer
from gpuferry.deepspeed._pinned import is_locked, new_locked

source = torch.randn(3 << 20)
for name, save in ("first", dcp.async_save), ("second", dcp.async_save), ("sync", dcp.save):
    saving = save({"t": source.to("cuda")}, storage_writer=Writer(f"{sys.argv[1]}/{name}"))
    saving.result() if save is dcp.async_save else None
    dcp.load(back := {"t": torch.zeros(3 << 20)}, checkpoint_id=f"{sys.argv[1]}/{name}")
    assert torch.equal(back["t"], source)
swap = new_locked(len(source), source.dtype, for_cuda=True).copy_(source.to("cuda"))
assert is_locked(swap) and not swap.is_pinned() and torch.equal(swap, source)
"""


def test_a_failed_pin_fails_no_save_or_swap_buffer_and_is_logged_once(daemon, folder):
    done = python(JOB, folder, CUDA_DOUBLE_FAULTS="cuMemHostRegister_v2:1:2")
    assert done.stderr.count("of host memory could not be pinned") == 1
    assert [archive.testzip() for archive in zips(folder / "sync")] == [None]
