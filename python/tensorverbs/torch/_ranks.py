"""The ranks of one sharded optimizer, in a group that nothing else uses."""

import pickle
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist

from .. import _errors
from .._native import Group, join
from ._joining import backend_of, join_through

Result = TypeVar("Result")

_CALLS = (
    "the constructor",
    "add_param_group",
    "step",
    "clip_grad_norm_",
    "GradScaler",
    "state_dict",
    "load_state_dict",
    "admit",
)
# Every agreement has room for so many facts and flags, so that ranks in different calls can tell.
_WIDTH = 2
# Small tensors travel together, in batches of about so many bytes.
_BATCH_BYTES = 1 << 24


def _join_beside(process_group: dist.ProcessGroup) -> Group:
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


def gather(group: Group, numbers: list[int]) -> list[list[int]]:
    """Every rank's `numbers`."""
    own = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    everyones = own.new_empty(group.size, len(numbers))
    group.all_gather(own, everyones)
    return list(everyones.tolist())


class Ranks:
    """If they are elastic, two ranks may know different groups. So only the work of `run` may go by a rank or size."""

    def __init__(self, process_group: dist.ProcessGroup | None, is_elastic: bool) -> None:
        is_torchs = process_group is not None or dist.is_initialized()
        self.is_elastic, self.can_grow = is_elastic, is_elastic and not is_torchs
        self._group = _join_beside(process_group or dist.group.WORLD) if is_torchs else join(elastic=is_elastic)

    @property
    def group(self) -> Group:
        if self.is_elastic:
            self._group = self._group.latest()
        return self._group

    def leave(self) -> None:
        self.group.leave()

    def run(self, work: Callable[[Group], Result]) -> Result:
        """All collectives go through here. If a rank is lost, `work` is done again, so it must keep its inputs."""
        return self._group.retrying(work) if self.is_elastic else work(self._group)

    def combine(self, tensor: torch.Tensor, op: Literal["avg", "max"]) -> torch.Tensor:
        """An all-reduce, which may use `tensor` for the result."""

        def work(group: Group) -> torch.Tensor:
            combined = tensor.clone() if self.is_elastic else tensor
            group.all_reduce(combined, op)
            return combined

        return self.run(work)

    def any(self, flags: list[bool]) -> list[bool]:
        """Whether each flag is set on any rank."""
        combined = self.combine(torch.tensor(flags, dtype=torch.uint8, device="cpu"), "max")
        return [bool(flag) for flag in combined.tolist()]

    def agree(self, call: str, facts: dict[str, object], flags: Sequence[bool] = ()) -> list[bool]:
        """Fails on all ranks unless all are in `call` with the same `facts`, by subject. Returns `any(flags)`."""
        sums = [zlib.crc32(repr(fact).encode()) for fact in facts.values()]
        own = [_CALLS.index(call), *sums, *[0] * (2 * _WIDTH - len(sums) - len(flags)), *flags]
        try:
            rows = self.run(lambda group: gather(group, own))
        except _errors.TimeoutError as error:
            error.add_note(f"Every rank must call the sharded optimizer's {call}.")
            raise
        for rank, row in enumerate(rows):
            if row[0] != rows[0][0]:
                raise _errors.MismatchError(
                    f"rank 0 called {_CALLS[rows[0][0]]}, but rank {rank} called {_CALLS[row[0]]}; "
                    "every rank must make the same calls of a sharded optimizer"
                )
        for place, subject in enumerate(facts, 1):
            for rank, row in enumerate(rows):
                if row[place] != rows[0][place]:
                    raise _errors.MismatchError(f"in {call}, rank 0 and rank {rank} differ in {subject}")
        return [any(row[place] for row in rows) for place in range(-len(flags), 0)]

    def tell(self, news: object) -> Any:
        """Gives every rank the `news` of the lowest one whose is not `None`, if there is one."""
        encoded = b"" if news is None else pickle.dumps(news)

        def work(group: Group) -> bytearray:
            lengths = [length for (length,) in gather(group, [len(encoded)])]
            teller = next((rank for rank, length in enumerate(lengths) if length), 0)
            told = bytearray(encoded if teller == group.rank else lengths[teller])
            if told:
                group.broadcast(told, teller)
            return told

        told = self.run(work)
        return pickle.loads(told) if told else None

    def broadcast(self, tensors: Iterable[torch.Tensor], keeps_own: bool = False) -> None:
        """Gives every rank the values of rank 0, unless it `keeps_own`."""
        batch: list[torch.Tensor] = []
        size = 0
        for tensor in tensors if self.is_elastic or self._group.size > 1 else ():
            if batch and (size + tensor.nbytes > _BATCH_BYTES or tensor.device != batch[0].device):
                self._broadcast(batch, keeps_own)
                batch, size = [], 0
            batch.append(tensor.data)
            size += tensor.nbytes
        if batch:
            self._broadcast(batch, keeps_own)

    def _broadcast(self, batch: list[torch.Tensor], keeps_own: bool) -> None:
        def work(group: Group) -> torch.Tensor | None:
            flat = torch.cat([_bytes_of(tensor) for tensor in batch])
            group.broadcast(flat)
            return None if keeps_own or group.rank == 0 else flat

        if (flat := self.run(work)) is not None:
            for tensor, part in zip(batch, flat.split([it.nbytes for it in batch]), strict=True):
                # A constant may be read-only, or an expanded view.
                if not torch.equal(part, _bytes_of(tensor)):
                    tensor.copy_(part.clone().view(tensor.dtype).view(tensor.shape))
