"""Trains a small model under ZeRO-3 and prints its losses. It knows nothing of gpuferry.

zero.py DIRECTORY cpu|nvme|pipelined|gds

It trains on the device that DS_ACCELERATOR names.
"""

import json
import os
import sys

os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")

import deepspeed  # noqa: E402
import torch  # noqa: E402

directory, where = sys.argv[1:]
# Smaller tensors are never swapped.
SIDE = 768
pipelined, on_gpu = where == "pipelined", os.environ.get("DS_ACCELERATOR") == "cuda"
storage = {"device": "cpu" if where == "cpu" else "nvme", "nvme_path": directory}
zero = {
    "stage": 3,
    "offload_param": storage | {"buffer_size": 2 * SIDE**2, "buffer_count": 6, "max_in_cpu": 0},
    "offload_optimizer": storage
    | {"buffer_count": 12, "pipeline_read": pipelined, "pipeline_write": pipelined},
    "sub_group_size": SIDE**2,
    "reduce_bucket_size": 2 * SIDE**2,
} | {
    f"stage3_{key}": 0
    for key in ("prefetch_bucket_size", "param_persistence_threshold", "max_reuse_distance")
}

# That op would compile, and one process has no use for it.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
torch.set_num_threads(1)
torch.manual_seed(7)
torch.distributed.init_process_group(
    "nccl" if on_gpu else "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
)
layers = [
    torch.nn.Linear(SIDE, SIDE),
    torch.nn.GELU(),
    torch.nn.Linear(SIDE, SIDE),
    torch.nn.Linear(SIDE, SIDE),
]
model, batches = torch.nn.Sequential(*layers), torch.randn(10, 4, SIDE)
config = {"train_batch_size": 4, "zero_force_ds_cpu_optimizer": False, "zero_optimization": zero}
config["aio"] = {"intra_op_parallelism": 2 if pipelined else 1, "use_gds": where == "gds"}
# On a CPU, 0.19.3 cannot keep swapped parameters in float32.
config["bf16"] = {"enabled": deepspeed.__version__ == "0.19.3"}
batches = batches.bfloat16() if config["bf16"]["enabled"] else batches
engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]

losses = []
for batch in batches.to(engine.device):
    loss = (engine(batch) - batch).float().square().mean()
    engine.backward(loss)
    engine.step()
    losses.append(loss.item().hex())
    print("stepped", flush=True)
print(json.dumps(losses))
