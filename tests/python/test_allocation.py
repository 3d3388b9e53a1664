"""What `alloc` and `empty` accept, and how many of their results can be alive."""

import errno
import os
import sys

import gpuferry
import numpy
import pytest
import torch
from support import MIB, PROGRAMS, python, run


def test_thousands_of_buffers_and_transfers_need_few_descriptors(daemon, folder):
    assert "done" in run(sys.executable, PROGRAMS / "many_buffers.py", folder).stdout


def test_a_large_buffer_is_freed_while_many_others_are_alive(ferry):
    def mapped():
        with open("/proc/self/maps") as lines:
            ranges = [line.split()[0].split("-") for line in lines if "memfd:gpuferry" in line]
        return sum(int(end, 16) - int(start, 16) for start, end in ranges)

    others, before = [ferry.alloc(10) for _ in range(130)], mapped()
    large = ferry.alloc(100 * MIB)
    assert mapped() > before + 50 * MIB
    del large
    assert mapped() <= before
    del others


@pytest.mark.parametrize(
    "dtype", [numpy.float32, numpy.dtype("f4"), "float32", "torch.float32", "<f4"], ids=repr
)
def test_a_dtype_may_be_numpys_or_a_name(ferry, dtype):
    for shape, expected in (
        (numpy.int64(10), (10,)),
        ([2, 0], (2, 0)),
        (numpy.array([2, 3]), (2, 3)),
        ((), ()),
    ):
        tensor = ferry.empty(shape, dtype)
        assert (tensor.shape, tensor.dtype) == (expected, torch.float32)


def test_a_bad_shape_dtype_or_size_gets_a_clear_error(ferry):
    for shape, dtype, kind, words in [
        (10, "flaot32", TypeError, "no dtype 'flaot32'"),
        (10, "nn", TypeError, "no dtype"),
        (10, None, TypeError, "no dtype"),
        (10, numpy.dtype("U3"), TypeError, "no dtype"),
        (4, torch.qint8, TypeError, "needs a scale"),
        (4, "quint4x2", TypeError, "needs a scale"),
        (2.5, torch.uint8, TypeError, "must be an int, not 2.5"),
        ((2, None), torch.uint8, TypeError, "must be an int, not None"),
        ((-2, -3), torch.uint8, ValueError, "shape"),
        ((0, -1), torch.uint8, ValueError, "shape"),
        ((0, 1 << 70), torch.uint8, ValueError, "shape"),
        ((1 << 40, 1 << 40), torch.uint8, ValueError, "shape"),
        (1 << 62, torch.float64, ValueError, "check the size"),
        ((1 << 25, 1 << 25), torch.uint8, OSError, "check the size"),
    ]:
        with pytest.raises(kind, match=words):
            ferry.empty(shape, dtype)
    for size, kind in (1e9, TypeError), (-1, ValueError), (1 << 64, ValueError), (sys.maxsize, OSError):
        with pytest.raises(kind, match="size"):
            ferry.alloc(size)


def test_more_memory_than_is_left_is_refused(ferry):
    # Without the check, the limit on the size of files would refuse it with another errno.
    code = """
import gpuferry, resource, sys
ferry = gpuferry.connect()
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
try:
    ferry.alloc(int(sys.argv[1]))
except OSError as error:
    print(error.errno)
"""
    with open("/proc/meminfo") as lines:
        kib = {name: int(value) for name, value, *_ in map(str.split, lines)}
    assert python(code, (kib["MemTotal:"] + kib["SwapTotal:"]) * 1024 - MIB).stdout == f"{errno.ENOMEM}\n"


def test_strict_mode_refuses_only_the_memory_that_the_caller_chose(daemon, folder, monkeypatch):
    from gpuferry.deepspeed._ops import aio_handle

    monkeypatch.setenv("GPUFERRY_STRICT", "1")
    gpuferry.default_client().close()
    handle, source = aio_handle(), torch.frombuffer(bytearray(os.urandom(2 * MIB)), dtype=torch.uint8)
    for size in 100, 2 * MIB:
        locked = handle.new_cpu_locked_tensor(size + 1, source)[1:]
        for tensor in locked, torch.empty(size, dtype=torch.uint8):
            for write in handle.sync_pwrite, lambda *given: handle.async_pwrite(*given) + handle.wait():
                assert write(tensor.copy_(source[:size]), folder / "f", 3) == 1
                assert handle.sync_pread(tensor.zero_(), folder / "f", 3) == 1
                assert torch.equal(tensor, source[:size])
    for memory in locked, source:
        with pytest.raises(OSError, match="strict mode"):
            gpuferry.default_client().read("data:f", memory).result()
