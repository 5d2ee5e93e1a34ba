"""Registers the backend with PyTorch, which calls this in every `import torch`."""

import sys
import warnings
from typing import Any

NAME = "tensorverbs"


def register() -> None:
    """Makes `init_process_group("tensorverbs")` work. An exception here would break `import torch`."""
    try:
        import torch.distributed as dist

        if dist.is_available() and not hasattr(dist.Backend, NAME.upper()):
            dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    except Exception as error:  # noqa: BLE001
        warnings.warn(f"the backend {NAME} cannot be registered with PyTorch: {error!r}", stacklevel=1)


def torchs_job() -> tuple[int, int, object] | None:
    """The rank, the size and the store of torch's default group, whose store holds `MASTER_PORT`."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not (dist.is_available() and dist.is_initialized()):
        return None
    from .torch._joining import default_store

    return dist.get_rank(), dist.get_world_size(), default_store()


def _create(options: Any, _backend_options: object) -> object:
    from .torch._fronts import create

    return create(options)
