"""`--load-format gpuferry` against vLLM's real classes, on the host. tests/matrix/vllm runs this."""

import gpuferry
import pytest
import torch
from support import Daemon, evict, new_folder, raw, traffic
from transformers import LlamaConfig, LlamaForCausalLM
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype


def configured(folder, *flags):
    """Parses a command line as `vllm serve` does, which is also what loads the plug-ins."""
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    arguments = parser.parse_args(
        ["--model", str(folder), "--skip-tokenizer-init", "--enforce-eager", *flags]
    )
    return EngineArgs.from_cli_args(arguments).create_engine_config()


@pytest.fixture(scope="module")
def folder():
    with new_folder() as folder:
        shape = {"hidden_size": 512, "intermediate_size": 2048, "vocab_size": 8192, "num_attention_heads": 8}
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=4, **shape)).to(torch.bfloat16)
        model.save_pretrained(folder, max_shard_size="20MB")
        with set_current_vllm_config(configured(folder)):
            init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            initialize_model_parallel()
        yield folder


@pytest.fixture
def ferry(folder, monkeypatch):
    with Daemon(folder) as daemon, gpuferry.connect(daemon.socket) as ferry:
        monkeypatch.setenv("GPUFERRY_SOCKET", daemon.socket)
        yield ferry
        gpuferry.default_client().close()


def make_cold(folder):
    """Returns the size of the shards."""
    shards = list(folder.glob("*.safetensors"))
    assert len(shards) > 1
    for shard in shards:
        evict(shard)
    return sum(shard.stat().st_size for shard in shards)


def loaded(folder, *flags):
    """The bytes of each parameter of vLLM's own Llama, which joins several of the files' tensors into one."""
    config = configured(folder, *flags)
    loader = get_model_loader(config.load_config)
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        loader.download_model(config.model_config)
        loader.load_weights(model := loader.create_model(config, config.model_config), config.model_config)
    return {name: hash(raw(parameter)) for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("extra", ["{}", '{"enable_multithread_load": true}'])
def test_a_cold_model_gets_the_default_loaders_weights_through_the_daemon(ferry, folder, extra):
    make_cold(folder)
    expected, size = loaded(folder), make_cold(folder)
    assert traffic(ferry, "read") == 0 and any("qkv_proj" in name for name in expected)
    assert loaded(folder, "--load-format", "gpuferry", "--model-loader-extra-config", extra) == expected
    assert 0.95 < traffic(ferry, "read") / size <= 1


def test_a_warm_model_is_only_mapped(ferry, folder):
    assert loaded(folder) == loaded(folder, "--load-format", "gpuferry")
    assert traffic(ferry, "read") == 0
