"""`--load-format gpuferry` for vLLM, which finds `register` through the package's entry point."""

__all__ = ["register"]


def register() -> None:
    """Registers the load format. vLLM calls this in each of its processes."""
    from vllm.model_executor.model_loader import register_model_loader

    from ._loader import GpuferryModelLoader

    register_model_loader("gpuferry")(GpuferryModelLoader)
