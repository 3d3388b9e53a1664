"""vLLM's default loader, reading its safetensors files through the daemon."""

from __future__ import annotations

import copy
from typing import Any

from vllm.model_executor.model_loader import weight_utils
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from .._rebinding import with_globals
from .._switch._safetensors import safe_open

_ITERATORS = "safetensors_weights_iterator", "multi_thread_safetensors_weights_iterator"


class GpuferryModelLoader(DefaultModelLoader):  # type: ignore[misc]
    """vLLM's own code finds the files, skips other ranks' experts and names the weights."""

    def __init__(self, load_config: Any) -> None:
        own = copy.copy(load_config)
        # The default loader refuses a format that it does not know. On a network filesystem, it would also
        # read every file into the page cache by itself unless it is given a strategy.
        own.load_format = "auto"
        own.safetensors_load_strategy = load_config.safetensors_load_strategy or "lazy"
        super().__init__(own)

    def _get_weights_iterator(self, source: Any) -> Any:
        ours = safe_open(getattr(weight_utils.safe_open, "__wrapped__", weight_utils.safe_open))
        helpers = {"safe_open": ours, "load_file": with_globals(weight_utils.load_file, safe_open=ours)}
        iterators = {name: with_globals(getattr(weight_utils, name), **helpers) for name in _ITERATORS}
        return with_globals(DefaultModelLoader._get_weights_iterator, **iterators)(self, source)
