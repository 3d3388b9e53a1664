"""Real models from the hub, and ranks that load together."""

import sys

import gpuferry.safetensors
import pytest
import safetensors.torch
import torch
from huggingface_hub import snapshot_download
from support import PROGRAMS, ROOT, raw, run


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_real_model_loads_bit_identical_and_gives_the_same_logits(daemon, name):
    from transformers import AutoModelForCausalLM

    snapshot = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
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

    model, words = AutoModelForCausalLM.from_pretrained(snapshot).eval(), torch.tensor([[464, 2068, 7586]])
    with torch.no_grad():
        logits = model(words).logits
        for parameter in model.parameters():
            parameter.data = torch.zeros_like(parameter)
        # GPT-2's file holds the inner model, and masks that are no longer parameters.
        missing, _ = gpuferry.safetensors.load_model(
            getattr(model, "transformer", model), snapshot, strict=False
        )
        assert missing == [] and torch.equal(model(words).logits, logits)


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
