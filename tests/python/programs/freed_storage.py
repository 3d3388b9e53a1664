"""Frees imported tensors in each way that PyTorch has, and reads into whatever comes next.

freed_storage.py DIRECTORY
"""

import os
import sys
from pathlib import Path

import gpuferry
import torch

SIZE = 22 << 20
ferry, file = gpuferry.connect(), Path(sys.argv[1], "f")


def new():
    return torch.empty(SIZE, dtype=torch.uint8, device="cuda")


def check_read(tensor):
    file.write_bytes(data := os.urandom(SIZE))
    assert ferry.read(file, tensor, copy="daemon").result().copied_by == "daemon"
    assert tensor.cpu().numpy().tobytes() == data


def free_as_fsdp_does(tensor):
    tensor.untyped_storage().resize_(0)
    torch.cuda.empty_cache()


def free_from_cpp(tensor):
    torch._C.StorageBase.resize_(tensor.untyped_storage(), 0)
    torch.cuda.empty_cache()


def free_as_under_memory_pressure(tensor):
    tensor._typed_storage()._resize_(0)
    unguarded_empty_cache()


def free_with_no_notice(tensor):
    torch._C.StorageBase.resize_(tensor.untyped_storage(), 0)
    unguarded_empty_cache()


unguarded_empty_cache = torch._C._cuda_emptyCache
ways = [free_as_fsdp_does, free_from_cpp, free_as_under_memory_pressure]
# Nothing can end the import ahead of this one, so it is tried where freeing imported memory is defined.
if os.environ.keys() & {"PYTORCH_CUDA_ALLOC_CONF", "CUDA_DOUBLE_FREE_IMPORTED"}:
    ways.append(free_with_no_notice)

for free in ways:
    for is_registered in True, False:
        old = new()
        registration = ferry.register(old) if is_registered else None
        check_read(old)
        free(old)
        if is_registered:
            check_read(new())
        # The storage may get its old address back, with other memory behind it.
        torch._C.StorageBase.resize_(old.untyped_storage(), SIZE)
        check_read(old)
        if registration:
            assert ferry.read(file, old[:4096]).result().copied_by == "daemon"
            registration.release()
        del old
        unguarded_empty_cache()
print("done")
