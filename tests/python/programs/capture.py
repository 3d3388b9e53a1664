"""Captures a CUDA graph while transfers start, run and end beside it: capture.py DIRECTORY COPY"""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import gpuferry
import torch

directory, copy = sys.argv[1:]
ferry, stream, graph = gpuferry.connect(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
source = torch.randn(16 << 20).to("cuda")
early, late = torch.empty_like(source), torch.empty_like(source)
value, pinned = torch.ones(1024).to("cuda"), ferry.alloc(1 << 20, pin=True)
value.mul_(2)
torch.cuda.synchronize()


def transfer(target):
    with torch.cuda.stream(stream):
        ferry.write(f"{directory}/f", source, copy=copy).result()
        return ferry.read(f"{directory}/f", target, copy=copy).result().copied_by


with ThreadPoolExecutor(1) as pool, torch.cuda.graph(graph):
    value.mul_(2)
    # These are the client's first transfers, so all that it sets up for them happens during the capture.
    copiers = {pool.submit(transfer, target).result() for target in (early, late)}
    del pinned
    gc.collect()
    value.add_(1)
graph.replay()
graph.replay()
assert value.tolist() == [11] * 1024 and copiers == {copy}
assert torch.equal(early, source) and torch.equal(late, source)
print("same")
