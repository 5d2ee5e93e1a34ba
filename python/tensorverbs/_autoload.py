"""Registers the backend with PyTorch, which calls this in every `import torch`."""

import warnings
from typing import Any

NAME = "tensorverbs"


def register() -> None:
    """Makes `init_process_group("tensorverbs")` work. An exception here would break `import torch`."""
    try:
        import torch.distributed as dist

        if dist.is_available() and not hasattr(dist.Backend, NAME.upper()):
            dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    except Exception as error:
        warnings.warn(f"the backend {NAME} cannot be registered with PyTorch: {error!r}", stacklevel=1)


def _create(options: Any, _backend_options: object) -> object:
    from .torch._fronts import create

    return create(options)
