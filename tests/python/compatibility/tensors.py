"""Saves known tensors with whichever gpuferry it imports, and prints that version: tensors.py FOLDER"""

import sys

import gpuferry.safetensors
import torch
import torch.distributed.checkpoint as dcp
from gpuferry.checkpoint import Writer


def tensors(seed, device="cpu"):
    torch.manual_seed(seed)
    on_host = {
        "large": torch.randn(1500, 1001),
        "odd": torch.randn(70_001).bfloat16(),
        "bytes": torch.randint(256, (3, 5), dtype=torch.uint8),
        "scalar": torch.tensor(seed),
    }
    return {name: tensor.to(device) for name, tensor in on_host.items()}


if __name__ == "__main__":
    folder = sys.argv[1]
    dcp.save({"tensors": tensors(1), "step": 7}, storage_writer=Writer(f"{folder}/sync"))
    dcp.async_save({"tensors": tensors(1), "step": 7}, storage_writer=Writer(f"{folder}/async")).result()
    dcp.save({"tensors": tensors(1, "cuda"), "step": 7}, storage_writer=Writer(f"{folder}/from-gpu"))
    gpuferry.safetensors.save_file(tensors(1), f"{folder}/model.safetensors", {"step": "7"})
    print(gpuferry.__version__)
