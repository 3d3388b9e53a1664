"""`--load-format gpuferry` for vLLM, which finds `register` through the package's entry point."""

import logging

__all__ = ["register"]


def register() -> None:
    """Registers the load format. vLLM calls this in each of its processes, whichever format it uses."""
    try:
        from vllm.model_executor.model_loader import register_model_loader

        from ._loader import GpuferryModelLoader
    except ImportError as error:
        # An exception here would stop a server that never asked for gpuferry.
        logging.getLogger("gpuferry").warning(
            "gpuferry: this vLLM gets no load format, since %r; use `gpuferry run` instead", str(error)
        )
    else:
        register_model_loader("gpuferry")(GpuferryModelLoader)
