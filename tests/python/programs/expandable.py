"""Moves tensors whose storages come and go, as under FSDP: expandable.py DIRECTORY COPY"""

import sys

import gpuferry
import torch

directory, copy = sys.argv[1:]
ferry, registrations = gpuferry.connect(), []
for step, count in enumerate((25_000_001, 11_000_003, 25_000_001, 1001)):
    # A slice that starts and ends inside the allocator's chunks, and spans several.
    whole = torch.full((count + 2000,), -1, dtype=torch.int32, device="cuda")
    part, expected = whole[1000:-1000], torch.arange(step, step + count, dtype=torch.int32, device="cuda")
    assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    registrations.append(ferry.register(whole))
    written = ferry.write(f"{directory}/f", expected, mode="atomic", copy=copy).result()
    read = ferry.read(f"{directory}/f", part, copy=copy).result()
    assert written.copied_by == read.copied_by == copy
    assert torch.equal(part, expected) and (whole[:1000] == -1).all() and (whole[-1000:] == -1).all()
    for tensor in whole, expected:
        tensor.untyped_storage().resize_(0)
    torch.cuda.empty_cache()
print("same")
