"""Saves a model as safetensors, and loads it whole, sliced and in place: load_safetensors.py DIRECTORY"""

import sys

import torch
from gpuferry.safetensors import load_file, load_model, save_file

path = f"{sys.argv[1]}/model.safetensors"
device = "cuda" if torch.cuda.is_available() else "cpu"
model, fresh = torch.nn.Linear(2048, 2048), torch.nn.Linear(2048, 2048)
save_file(model.state_dict(), path)

print({name: (tensor.shape, tensor.device) for name, tensor in load_file(path, device).items()})
print("rank 1 of 4:", load_file(path, split={"weight": 1}, rank=1, world_size=4)["weight"].shape)
load_model(fresh, path)
print("same" if torch.equal(fresh.weight, model.weight) else "different")
