"""Fine-tunes a real model, and resumes from its last checkpoint if it has one. It knows nothing of gpuferry.

fine_tune.py trainer|lightning|deepspeed|fsdp MODEL OUTPUT [STEP]

It saves after step 2 and step 4, and prints each step's loss. It kills itself during the given step.
"""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForSequenceClassification

framework, source, output, last = sys.argv[1], sys.argv[2], Path(sys.argv[3]), sys.argv[4:]
STEPS, EVERY = 5, 2

torch.set_num_threads(1)
torch.manual_seed(7)
model = AutoModelForSequenceClassification.from_pretrained(source).train()
batches = [
    {"input_ids": torch.randint(1000, 9000, (2, 8)), "labels": torch.randint(2, (2,))} for _ in range(STEPS)
]


def show(step, loss):
    if os.environ.get("RANK", "0") == "0":
        print(f"loss {step} {loss.item().hex()}", flush=True)
    if last == [str(step)]:
        os.kill(os.getpid(), signal.SIGKILL)


def trainer():
    from transformers import Trainer, TrainingArguments

    class Showing(Trainer):
        def training_step(self, *arguments, **keywords):
            show(self.state.global_step + 1, loss := super().training_step(*arguments, **keywords))
            return loss

    samples = [{name: value[0] for name, value in batch.items()} for batch in batches]
    settings = {"per_device_train_batch_size": 1, "use_cpu": True, "disable_tqdm": True, "report_to": []}
    arguments = TrainingArguments(str(output), max_steps=STEPS, save_steps=EVERY, **settings)
    Showing(model, arguments, train_dataset=samples).train(any(output.glob("checkpoint-*")) or None)


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, _batch, _index):
            show(self.global_step + 1, loss := self.model(**batches[self.global_step]).loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 5e-5)

    saving = lightning.pytorch.callbacks.ModelCheckpoint(output, every_n_epochs=EVERY, save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=STEPS, callbacks=[saving], **quiet)
    trainer.fit(
        Module(), torch.utils.data.DataLoader([0]), ckpt_path=max(output.glob("*.ckpt"), default=None)
    )


def deepspeed():
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    import deepspeed

    # That op would compile, and one process has no use for it.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    config = {"train_batch_size": 2, "zero_optimization": {"stage": 1, "reduce_bucket_size": 1 << 22}}
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    if (output / "latest").exists():
        engine.load_checkpoint(output)
    for step in range(engine.global_steps + 1, STEPS + 1):
        show(step, loss := engine(**batches[step - 1]).loss)
        engine.backward(loss)
        engine.step()
        if step % EVERY == 0:
            engine.save_checkpoint(output)


def fsdp():
    import torch.distributed.checkpoint as dcp
    from torch.distributed._composable.fsdp import fully_shard
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.device_mesh import init_device_mesh

    dist.init_process_group("gloo")
    # The save's collectives would otherwise interleave with those of training.
    mesh, saving_group = init_device_mesh("cpu", (2,)), dist.new_group(backend="gloo")
    for module in *model.base_model.encoder.layer, model:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))

    done, saving = max((int(it.parent.name) for it in output.glob("*/.metadata")), default=0), None
    if done:
        dcp.load(loaded := state(), checkpoint_id=output / str(done))
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    for step in range(done + 1, STEPS + 1):
        (loss := model(**batches[(step + dist.get_rank()) % STEPS]).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        if saving is not None:
            saving.result()
            dist.barrier()
        show(step, loss)
        if step % EVERY == 0:
            saving = dcp.async_save(state(), checkpoint_id=output / str(step), process_group=saving_group)
    dist.destroy_process_group()


globals()[framework]()
