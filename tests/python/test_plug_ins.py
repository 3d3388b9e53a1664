"""Libraries that the switch reaches only through others, and the plug-in for Lightning."""

import sys
from importlib.metadata import distribution

import pytest
import torch
from support import MIB, PROGRAMS, evict, python, traffic
from switched import reported


def test_accelerate_peft_and_diffusers_save_and_load_through_the_daemon(ferry, folder):
    report = reported(sys.executable, PROGRAMS / "libraries.py", folder, CUDA_VISIBLE_DEVICES="")
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    assert report.calls["safetensors.save", ""] == 3 and report.calls["torch.save", ""] == 1
    assert min(traffic(ferry, "read"), traffic(ferry, "write")) > 0.95 * size


@pytest.mark.filterwarnings("ignore")
def test_lightning_saves_resumes_and_removes_through_the_plug_in(ferry, folder):
    import lightning
    from gpuferry.lightning import CheckpointIO

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1024, 2048)

        def training_step(self, batch, _):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def fit(epochs, plugins, **keywords):
        torch.manual_seed(1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        where = {"accelerator": "cpu", "default_root_dir": folder / str(len(plugins))}
        trainer = lightning.Trainer(max_epochs=epochs, plugins=plugins, **where, **quiet)
        trainer.fit(model := Module(), torch.utils.data.DataLoader(torch.ones(1, 1024)), **keywords)
        return model.layer.weight

    fit(2, [plug_in := CheckpointIO()])
    [saved] = folder.rglob("*.ckpt")
    assert traffic(ferry, "write") > 48 * MIB and torch.load(saved)["global_step"] == 2
    evict(saved)
    assert torch.equal(fit(3, [plug_in], ckpt_path=saved), fit(3, [])) and traffic(ferry, "read") > 24 * MIB

    for path in "data:new/f", f"file://{folder}/new/f", "memory://f":
        plug_in.save_checkpoint({"a": 1}, path)
        assert plug_in.load_checkpoint(path) == {"a": 1} and (folder / "new/f").exists() != ("memory" in path)
        plug_in.remove_checkpoint(path)
        with pytest.raises(FileNotFoundError):
            plug_in.load_checkpoint(path)


def test_under_the_switch_lightning_writes_the_same_file_and_keeps_its_urls(ferry, folder):
    code = """if True:
        import sys, torch
        from pytorch_lightning.plugins import TorchCheckpointIO
        import gpuferry.lightning
        assert issubclass(gpuferry.lightning.CheckpointIO, TorchCheckpointIO)
        for name, count in ("large", 2 << 20), ("small", 1):
            for place in sys.argv[1], "memory://x":
                TorchCheckpointIO().save_checkpoint({"t": torch.ones(count)}, f"{place}/{name}")
                assert len(TorchCheckpointIO().load_checkpoint(f"{place}/{name}")["t"]) == count

        import gc, weakref
        gc.disable()
        storage = weakref.ref((state := {"t": torch.ones(2 << 20)})["t"].untyped_storage())
        TorchCheckpointIO().save_checkpoint(state, f"{sys.argv[1]}/large")
        stock_save, torch.save = torch.save, lambda state, file: stock_save(state | {"extra": 1}, file)
        TorchCheckpointIO().save_checkpoint(state, f"{sys.argv[1]}/patched")
        del state
        assert storage() is None and "extra" in torch.load(f"{sys.argv[1]}/patched")"""
    for switch in "0", "1":
        python(code, folder / switch, GPUFERRY=switch)
    for name in "large", "small":
        assert hash((folder / "0" / name).read_bytes()) == hash((folder / "1" / name).read_bytes())
    assert traffic(ferry, "write") == 2 * (folder / "1/large").stat().st_size


def test_vllm_finds_its_plug_in_which_survives_a_release_without_loaders(caplog):
    """tests/matrix/vllm tests the loader itself, which needs vLLM."""
    [entry] = [it for it in distribution("gpuferry").entry_points if it.group == "vllm.general_plugins"]
    entry.load()()
    assert entry.name == "gpuferry" and "use `gpuferry run` instead" in caplog.text
