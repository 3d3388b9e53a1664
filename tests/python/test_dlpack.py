"""Both kinds of DLPack capsule, as consumers of each version ask for them."""

import ctypes
import weakref

import pytest
import torch
from features import needs
from gpuferry import _native
from support import eventually

VERSIONED = [pytest.param(it, marks=needs("versioned DLPack")) for it in ((1, 0), (1, 5), (2, 0))]

pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@pytest.mark.parametrize("version", [None, (0, 8), *VERSIONED])
def test_a_capsule_describes_its_buffer_and_keeps_it_until_it_is_dropped(version):
    buffer = _native.alloc(4096, "host")[5:105]
    alive, capsule = weakref.ref(buffer), buffer.__dlpack__(max_version=version)
    assert _native.describe_capsule(capsule) == (buffer.address, 1, 8, [100], [1], False)
    if version and version[0]:
        assert list((ctypes.c_uint32 * 2).from_address(pointer_in(capsule, b"dltensor_versioned"))) == [1, 0]
    else:
        assert pointer_in(capsule, b"dltensor")

    used = buffer.__dlpack__(max_version=version)
    tensor = torch.from_dlpack(used)
    assert (tensor.dtype, tensor.data_ptr()) == (torch.uint8, buffer.address)
    for wrong in used, None, 3:
        with pytest.raises(TypeError, match="unused capsule"):
            _native.describe_capsule(wrong)

    del buffer, tensor
    assert alive() is not None
    del capsule
    eventually("the unused capsule releases its buffer", lambda: alive() is None)
