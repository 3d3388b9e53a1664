"""Real models from the hub, and ranks that load together."""

import sys
import zlib
from pathlib import Path

import gpuferry.safetensors
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from gpuferry.checkpoint import Reader, Writer
from huggingface_hub import hf_hub_download
from support import PROGRAMS, ROOT, raw, run


@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small"])
def test_a_real_model_loads_bit_identical_and_gives_the_same_logits(daemon, name):
    """GPT-2's data is misaligned in its file, and T5's is aligned."""
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

    hf_hub_download(name, "config.json")
    snapshot = Path(hf_hub_download(name, "model.safetensors")).parent
    expected = safetensors.torch.load_file(f"{snapshot}/model.safetensors")
    for device in "cpu", "cuda":
        loaded = gpuferry.safetensors.load_file(snapshot, device, cached=False)
        assert loaded.keys() == expected.keys()
        for key, tensor in expected.items():
            assert (loaded[key].dtype, loaded[key].shape, raw(loaded[key])) == (
                tensor.dtype,
                tensor.shape,
                raw(tensor),
            )

    kind = AutoModelForSeq2SeqLM if "t5" in name else AutoModelForCausalLM
    model, words = kind.from_pretrained(snapshot).eval(), torch.tensor([[464, 2068, 7586]])
    with torch.no_grad():
        logits = model(words, labels=words).logits
        for parameter in model.parameters():
            parameter.data = torch.zeros_like(parameter)
        # GPT-2's file holds the inner model, and masks that are no longer parameters.
        missing, _ = gpuferry.safetensors.load_model(
            getattr(model, "transformer", model), snapshot, strict=False
        )
        assert missing == [] and torch.equal(model(words, labels=words).logits, logits)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_real_model_is_loaded_and_saved_in_both_formats(daemon, folder, device, model):
    def summary(tensors):
        return {name: (it.dtype, it.shape, zlib.crc32(raw(it))) for name, it in tensors.items()}

    def zeros(device):
        return {name: torch.zeros(it.shape, dtype=it.dtype).to(device) for name, it in model.items()}

    model, expected = gpuferry.safetensors.load_file(model[0], device), summary(model[1])
    gpuferry.safetensors.save_file(model, folder / "model.safetensors")
    assert summary(safetensors.torch.load_file(folder / "model.safetensors")) == expected

    dcp.save(model, storage_writer=Writer(folder / "ours"))
    dcp.load(on_host := zeros("cpu"), storage_reader=dcp.FileSystemReader(folder / "ours"))
    dcp.save(on_host, storage_writer=dcp.FileSystemWriter(folder / "stock"))
    dcp.load(back := zeros(device), storage_reader=Reader(folder / "stock"))
    assert summary(back) == expected


def test_eight_ranks_read_a_model_from_the_drive_once(daemon, folder):
    gpuferry.safetensors.save_file({str(index): torch.randn(2048, 1024) for index in range(48)}, folder / "f")
    lines = run(
        sys.executable, PROGRAMS / "rank_load.py", folder / "f", daemon.process.pid
    ).stdout.splitlines()
    print(lines)
    assert len(lines) == 5 and all(0.9 < float(line.split()[1]) <= 1.2 for line in lines), lines


@pytest.mark.parametrize("example", ["load_safetensors.py", "save_checkpoint.py"])
def test_the_examples_run(daemon, folder, example):
    assert "same" in run(sys.executable, ROOT / "examples" / example, folder).stdout
