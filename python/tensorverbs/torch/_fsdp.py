"""FSDP2's CPU buffers in the pool. Its public switch for that is on each module, which a backend never sees."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._native import Node
from ._buckets import allocate

_COLLECTIVES = "torch.distributed.fsdp._fully_shard._fsdp_collectives"
_is_replaced = False


def offer_pool(find_node: Callable[[], Node | None]) -> None:
    """Replaces the allocator that FSDP2 uses by default, once the program has imported that."""
    global _is_replaced
    if _is_replaced or not (default := getattr(sys.modules.get(_COLLECTIVES), "DefaultAllocMixin", None)):
        return
    original, _is_replaced = default.allocate, True

    def from_pool(self: object, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Any:
        is_plain = not torch.compiler.is_compiling() and torch._guards.active_fake_mode() is None
        if is_plain and torch.device(device).type == "cpu" and (node := find_node()):
            return allocate(node, math.prod(size), dtype, torch.device(device)).view(*size)
        return original(self, size, dtype=dtype, device=device)

    default.allocate = from_pool
