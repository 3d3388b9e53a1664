"""Saves or loads sharded state under torchrun: ranks.py save|load DIRECTORY SOCKET..."""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gpuferry.checkpoint import Reader, Writer
from torch.distributed._shard import sharded_tensor, sharding_spec
from torch.distributed._tensor import Replicate, Shard, distribute_tensor
from torch.distributed.checkpoint import state_dict_saver
from torch.distributed.device_mesh import init_device_mesh

# The keywords of each async save. An older PyTorch saves only on a thread.
ASYNC_SAVES = {"overlapping": {}}
if hasattr(state_dict_saver, "AsyncCheckpointerType"):
    ASYNC_SAVES["process"] = {"async_checkpointer_type": state_dict_saver.AsyncCheckpointerType.PROCESS}
SAVES = ["sync", "stock", *ASYNC_SAVES]


def state(mesh, seed):
    torch.manual_seed(seed)
    chunks = sharding_spec.ChunkShardingSpec(0, [f"rank:{rank}/cpu" for rank in range(mesh.size())])
    legacy = sharded_tensor.empty(chunks, 30, 5)
    [shard], whole = legacy.local_shards(), torch.randn(30, 5)
    shard.tensor.copy_(whole.narrow(0, shard.metadata.shard_offsets[0], len(shard.tensor)))
    return {
        "rows": distribute_tensor(torch.randn(1001, 700), mesh, [Shard(0)]),
        "columns": distribute_tensor(torch.randn(3, 300, 1001).bfloat16(), mesh, [Shard(2)]),
        "few": distribute_tensor(torch.randn(1), mesh, [Shard(0)]),
        "everywhere": distribute_tensor(torch.randn(500, 500), mesh, [Replicate()]),
        "legacy": legacy,
        "seed": seed,
    }


def local(value):
    if isinstance(value, sharded_tensor.ShardedTensor):
        return value.local_tensor()
    return value.to_local() if isinstance(value, torch.Tensor) else torch.tensor(value)


def main(action, directory, *sockets):
    os.environ["GPUFERRY_SOCKET"] = sockets[int(os.environ["RANK"]) % len(sockets)]
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    if action == "save":
        dcp.save(state(mesh, 3), storage_writer=Writer(f"{directory}/sync"))
        dcp.save(state(mesh, 3), checkpoint_id=f"{directory}/stock")
        states = [state(mesh, seed) for seed in (1, 2, 3)]
        for name, keywords in ASYNC_SAVES.items():
            options = {"checkpoint_id": f"{directory}/{name}", **keywords}
            dcp.async_save(states[0], storage_writer=Writer(), **options).result()
            for save in [dcp.async_save(it, storage_writer=Writer(), **options) for it in states]:
                save.result()
    else:
        expected = state(mesh, 3)
        for name in SAVES:
            for reader in Reader, dcp.FileSystemReader:
                loaded = state(mesh, 0)
                dcp.load(loaded, storage_reader=reader(f"{directory}/{name}"))
                assert all(torch.equal(local(loaded[key]), local(expected[key])) for key in expected), name
    dist.barrier()
    print("done")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
