"""Saves checkpoints while it trains, and loads the last: save_checkpoint.py DIRECTORY"""

import sys

import torch
from gpuferry.checkpoint import Reader, Writer
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import async_save

path = f"{sys.argv[1]}/latest"
model, fresh = torch.nn.Linear(2048, 2048), torch.nn.Linear(2048, 2048)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
saves = []
for step in range(3):
    model(torch.randn(8, 2048)).square().mean().backward()
    optimizer.step()
    saves.append(async_save({"model": model, "step": step}, storage_writer=Writer(path)))
for save in saves:
    save.result()  # type: ignore[union-attr]

state = {"model": fresh, "step": -1}
load(state, storage_reader=Reader(path))
print(f"step {state['step']}:", "same" if torch.equal(fresh.weight, model.weight) else "different")
