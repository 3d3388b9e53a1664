"""What the installed PyTorch and safetensors have. tests/matrix/python runs the tests on older releases."""

import inspect
import io

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from support import LACKED


def takes(function, argument):
    return argument in inspect.signature(function).parameters


def reloaded(value, before=b""):
    """What PyTorch's own save and load make of a value, or None if it cannot be loaded."""
    (file := io.BytesIO()).write(before)
    torch.save(value, file)
    file.seek(len(before))
    try:
        return torch.load(file, weights_only=True)
    except RuntimeError:
        return None


def shares_empty_storages():
    first, second = reloaded([empty := torch.empty(0), empty[:]])
    return first.untyped_storage()._cdata == second.untyped_storage()._cdata


# Each is named as it appears in the reason for a skip.
FEATURES = {
    "saves without collectives": takes(dcp.save, "use_collectives"),
    "stream extensions": takes(dcp.FileSystemWriter.__init__, "_extensions"),
    "checkpoints in the safetensors format": takes(dcp.FileSystemWriter.__init__, "serialization_format"),
    "plan caching": takes(dcp.DefaultSavePlanner.__init__, "enable_plan_caching"),
    "async saves in a process": takes(dcp.async_save, "async_checkpointer_type"),
    "versioned DLPack": takes(torch.Tensor.__dlpack__, "max_version"),
    "the behaviour of safetensors 0.8": takes(safetensors.torch.load_file, "backend"),
    "expandable segments that can be shared": torch.__version__ >= "2.5",
    "storages that forbid access": hasattr(torch._C, "_set_storage_data_ptr_access_error_msg"),
    "a switch for checksums": hasattr(torch.serialization, "set_crc32_options"),
    "empty storages that stay shared": shares_empty_storages(),
    "zips that follow other bytes": reloaded(1, b"header") == 1,
    "skip_data": hasattr(torch.serialization, "skip_data"),
    "a configuration for saves": hasattr(torch.serialization, "_get_storage_alignment"),
}


def needs(feature):
    return pytest.mark.skipif(not FEATURES[feature], reason=f"{LACKED}: {feature}")


def known_keywords(function, **keywords):
    return {name: value for name, value in keywords.items() if takes(function, name)}
