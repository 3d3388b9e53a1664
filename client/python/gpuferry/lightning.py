"""A `CheckpointIO` for Lightning, whose checkpoints go through the daemon.

    trainer = lightning.Trainer(plugins=[gpuferry.lightning.CheckpointIO()])

It is for the package `lightning`, or for `pytorch_lightning` if only that one has been imported or installed.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from typing import TYPE_CHECKING, Any

from fsspec.core import url_to_fs  # Lightning requires this package.

from . import torch as ferry_torch
from ._client import local_path

__all__ = ["CheckpointIO"]

_is_standalone = "lightning" not in sys.modules and (
    "lightning_fabric" in sys.modules or importlib.util.find_spec("lightning") is None
)
if TYPE_CHECKING or not _is_standalone:
    from lightning.fabric.plugins import TorchCheckpointIO
else:
    from lightning_fabric.plugins import TorchCheckpointIO


def _local(path: Any) -> str | None:
    """The file that a path, a "FOLDER:path" or a file URL names. Any other URL gives None."""
    text = os.fspath(path)
    if "://" in text and not text.startswith("file://"):
        return None
    local: str = url_to_fs(local_path(text))[1]
    return local


def _on_host(storage: Any, location: str) -> Any:
    return storage


class CheckpointIO(TorchCheckpointIO):
    """Saves with `gpuferry.torch.save` and loads with `gpuferry.torch.load`. A URL is left to Lightning."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if (local := _local(path)) is None or storage_options is not None:
            return super().save_checkpoint(checkpoint, path, storage_options)
        os.makedirs(os.path.dirname(local), exist_ok=True)
        ferry_torch.save(checkpoint, local)

    def load_checkpoint(
        self, path: Any, map_location: Any = _on_host, weights_only: bool | None = None
    ) -> dict[str, Any]:
        # Older releases of Lightning do not take this argument.
        keywords = {} if weights_only is None else {"weights_only": weights_only}
        if (local := _local(path)) is None:
            return super().load_checkpoint(path, map_location, **keywords)
        checkpoint: dict[str, Any] = ferry_torch.load(local, map_location, **keywords)
        return checkpoint

    def remove_checkpoint(self, path: Any) -> None:
        super().remove_checkpoint(_local(path) or path)
