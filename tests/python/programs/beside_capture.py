"""A loader thread moves data and drops its buffers while the main thread captures a graph.

beside_capture.py DIRECTORY
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gpuferry
import pytest
import torch

SIZE = 8 << 20
ferry, file = gpuferry.connect(), Path(sys.argv[1], "f")
file.write_bytes(data := os.urandom(SIZE))
tensors = [torch.empty(SIZE, dtype=torch.uint8, device="cuda") for _ in range(4)]
side = torch.cuda.Stream()


def load():
    with torch.cuda.stream(side):
        own, pinned = ferry.alloc(SIZE, device=0), ferry.alloc(SIZE, pin=True)
        for tensor, copy in zip(tensors, ("daemon", "client")):
            ferry.read(file, tensor, copy=copy).result()
            ferry.readv(file, [(0, own[:4096]), (0, tensor)], copy=copy).result()
        del own, pinned


with ThreadPoolExecutor(1) as loader, torch.cuda.graph(torch.cuda.CUDAGraph()):
    tensors[2].copy_(tensors[3])
    loader.submit(load).result()
    with pytest.raises(OSError, match="being captured"):
        ferry.read(file, tensors[0]).result()
assert all(tensor.cpu().numpy().tobytes() == data for tensor in tensors[:2])
print("done")
