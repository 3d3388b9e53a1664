"""Trains under FSDP, saves, trains on, and then repeats those steps from each checkpoint.

sharded.py DIRECTORY cuda|cpu
"""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gpuferry.checkpoint import Reader, Writer
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

directory, device = sys.argv[1:]
SIDE = 1024
backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
mesh = init_device_mesh(device, (1,))
torch.manual_seed(7)
batches = torch.randn(5, 8, SIDE).to(device)


def build(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(*(torch.nn.Linear(SIDE, SIDE) for _ in range(3))).to(device)
    for module in *model, model:
        fully_shard(module, mesh=mesh)
    extra = {
        str(place): distribute_tensor(torch.randn(701, 1001).to(device), mesh, [place])
        for place in (Shard(0), Shard(1), Replicate())
    }
    return model, torch.optim.AdamW(model.parameters()), extra


def train(model, optimizer, batches):
    losses = []
    for batch in batches:
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        # FSDP has freed storages, and their addresses are now free to be used again.
        torch.cuda.empty_cache()
    return losses


def state_of(model, optimizer, extra):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)), extra=extra)


model, optimizer, extra = build(1)
train(model, optimizer, batches[:2])
state = state_of(model, optimizer, extra)
dcp.save(state, checkpoint_id=f"{directory}/stock")
for copy in "auto", "daemon", "client":
    dcp.save(state, storage_writer=Writer(f"{directory}/{copy}", copy=copy))
saving = dcp.async_save(state, storage_writer=Writer(f"{directory}/async"))
expected = train(model, optimizer, batches[2:])
saving.result()

for name in "stock", "auto", "daemon", "client", "async":
    path, copy = f"{directory}/{name}", name if name in ("daemon", "client") else "auto"
    for reader in Reader(path, copy=copy), dcp.FileSystemReader(path):
        model, optimizer, others = build(2)
        dcp.load(state := state_of(model, optimizer, others), storage_reader=reader)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        assert all(torch.equal(state["extra"][key].to_local(), extra[key].to_local()) for key in extra), name
        assert train(model, optimizer, batches[2:]) == expected, name
dist.destroy_process_group()
print("same")
