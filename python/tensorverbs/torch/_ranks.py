"""The ranks of one sharded optimizer, in a group that nothing else uses."""

import zlib
from collections.abc import Iterable

import torch
import torch.distributed as dist

from .. import _errors
from .._native import Group, join
from ._joining import backend_of, join_through

_CALLS = (
    "the constructor",
    "add_param_group",
    "step",
    "clip_grad_norm_",
    "GradScaler",
    "state_dict",
    "load_state_dict",
)
# Small tensors travel together, in batches of about so many bytes.
_BATCH_BYTES = 1 << 24


def _join(process_group: dist.ProcessGroup | None) -> Group:
    if process_group is None:
        if not dist.is_initialized():
            return join()
        process_group = dist.group.WORLD
    rank, size = dist.get_rank(process_group), dist.get_world_size(process_group)
    if rank < 0:
        raise _errors.ArgumentError("this process is no member of the optimizer's process_group")
    if backend := backend_of(process_group):
        return backend.group.subgroup(list(range(size)))
    store = dist.PrefixStore("tensorverbs/sharded", dist.distributed_c10d._get_process_group_store(process_group))
    return join_through(dist.PrefixStore(str(store.add(f"joins/{rank}", 1)), store), rank, size)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8)


def checksum(tensor: torch.Tensor) -> int:
    """A sum of the bits, which tells weights that were loaded or drawn apart."""
    return int(sum(part.sum() for part in _bytes_of(tensor).view(torch.int16).split(1 << 20)))


class Ranks:
    def __init__(self, process_group: dist.ProcessGroup | None) -> None:
        self.group = _join(process_group)

    def gather(self, numbers: list[int]) -> list[list[int]]:
        """Every rank's `numbers`."""
        own = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        everyones = own.new_empty(self.group.size, len(numbers))
        self.group.all_gather(own, everyones)
        return list(everyones.tolist())

    def any(self, flags: list[bool]) -> list[bool]:
        """Whether each flag is set on any rank."""
        combined = torch.tensor(flags, dtype=torch.uint8, device="cpu")
        self.group.all_reduce(combined, "max")
        return [bool(flag) for flag in combined.tolist()]

    def agree(self, call: str, subject: str = "", facts: object = None, flag: bool = False) -> bool:
        """Fails on all ranks unless all are in `call` with the same `facts`. Returns whether any has set `flag`."""
        try:
            rows = self.gather([_CALLS.index(call), zlib.crc32(repr(facts).encode()), flag])
        except _errors.TimeoutError as error:
            error.add_note(f"Every rank must call the sharded optimizer's {call}.")
            raise
        for rank, row in enumerate(rows):
            if row[0] != rows[0][0]:
                raise _errors.MismatchError(
                    f"rank 0 called {_CALLS[rows[0][0]]}, but rank {rank} called {_CALLS[row[0]]}; "
                    "every rank must make the same calls of a sharded optimizer"
                )
            if row[1] != rows[0][1]:
                raise _errors.MismatchError(f"in {call}, rank 0 and rank {rank} differ in {subject}")
        return any(row[2] for row in rows)

    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        """Gives every rank the values of rank 0."""
        batch: list[torch.Tensor] = []
        size = 0
        for tensor in tensors if self.group.size > 1 else ():
            if batch and (size + tensor.nbytes > _BATCH_BYTES or tensor.device != batch[0].device):
                self._broadcast(batch)
                batch, size = [], 0
            batch.append(tensor.data)
            size += tensor.nbytes
        if batch:
            self._broadcast(batch)

    def _broadcast(self, batch: list[torch.Tensor]) -> None:
        flat = torch.cat([_bytes_of(tensor) for tensor in batch])
        self.group.broadcast(flat)
        for tensor, part in zip(batch, flat.split([it.nbytes for it in batch]), strict=True):
            # A constant may be read-only, or an expanded view.
            if self.group.rank != 0 and not torch.equal(part, _bytes_of(tensor)):
                tensor.copy_(part.clone().view(tensor.dtype).view(tensor.shape))
