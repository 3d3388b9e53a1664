"""Saves with accelerate, peft and diffusers, and loads each back cold. It knows nothing of gpuferry."""

import os
import sys
from pathlib import Path

import accelerate
import diffusers
import peft
import torch

folder = Path(sys.argv[1])


def network(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(2048, 1024))


def evict():
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def check_same(first, second):
    assert all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))


accelerator, model = accelerate.Accelerator(cpu=True), network(1)
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
model(torch.ones(2048)).sum().backward()
optimizer.step()
accelerator.save_state(folder / "accelerate")
expected = network(2)
expected.load_state_dict(model.state_dict())
optimizer.step()
evict()
accelerator.load_state(folder / "accelerate")
check_same(model, expected)

adapted = peft.get_peft_model(
    network(1), peft.LoraConfig(r=512, target_modules=["0"], init_lora_weights=False)
)
adapted.save_pretrained(folder / "peft")
evict()
check_same(peft.PeftModel.from_pretrained(network(1), folder / "peft"), adapted)

autoencoder = diffusers.AutoencoderKL(block_out_channels=(256,))
autoencoder.save_pretrained(folder / "diffusers")
evict()
check_same(diffusers.AutoencoderKL.from_pretrained(folder / "diffusers"), autoencoder)
