"""Torch's tensors in pool memory, which peers reach with no copy."""

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

from .._native import Node

# A shorter tensor gains nothing from the pool.
_LEAST_BYTES = 1 << 16
_CAN_MOVE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
_MARK = "_tensorverbs_is_bucket"


def allocate(node: Node, count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A flat tensor that holds anything. It is freed with its last view, and cannot be resized."""
    if count == 0:
        return torch.empty(0, dtype=dtype, device=device)
    gpu = device.index if device.type == "cuda" else None
    return torch.from_dlpack(node._bytes(count * dtype.itemsize, gpu)).view(dtype)


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory in a storage of its own. Sharing a tensor with a process moves only its storage."""
    if tensor.numel() == 0:
        return tensor
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return from_dlpack(to_dlpack(tensor.as_strided([span], [1]))).as_strided(tensor.shape, tensor.stride())


def mark_bucket(tensors: list[torch.Tensor]) -> None:
    """For the tensors of a call by DDP's own reducer, whose buckets come again in every step."""
    if _CAN_MOVE and len(tensors) == 1:
        tensor = tensors[0]
        if type(tensor) is torch.Tensor and tensor.is_cpu and not tensor.is_sparse and tensor.nbytes >= _LEAST_BYTES:
            vars(tensor.untyped_storage()).setdefault(_MARK, True)


def move_if_bucket(node: Node, tensor: torch.Tensor) -> None:
    """Moves a bucket that has come before into the pool, with all its views."""
    if type(tensor) is not torch.Tensor:
        return
    storage = tensor.untyped_storage()
    if vars(storage).get(_MARK):
        vars(storage)[_MARK] = False
        # Memory that NumPy or another process has seen must stay where it is.
        if storage.resizable() and not storage.is_shared():
            pooled = allocate(node, storage.nbytes(), torch.uint8, tensor.device).untyped_storage()
            storage._swap_data_ptr_(pooled.copy_(storage))
