"""The ranks that publish, or read, together."""

import pickle
import sys
from dataclasses import dataclass
from typing import Any, Self

from ._errors import ArgumentError
from ._native import Group


@dataclass(frozen=True)
class Members:
    rank: int = 0
    size: int = 1
    group: Any = None

    @classmethod
    def of(cls, group: Any, alone: bool) -> Self:
        if alone and group is not None:
            raise ArgumentError("give either a process group or `alone`")
        if isinstance(group, Group):
            return cls(group.rank, group.size, group)
        # A program that has not imported torch has no group of torch's.
        dist = sys.modules.get("torch.distributed")
        if alone or dist is None or not (dist.is_available() and dist.is_initialized()):
            if group is not None:
                raise ArgumentError(f"{group!r} is neither a live process group nor a tensorverbs.Group")
            return cls()
        if dist.get_rank(group) < 0:
            raise ArgumentError(f"rank {dist.get_rank()} is not in the process group")
        return cls(dist.get_rank(group), dist.get_world_size(group), group)

    def first(self, value: object) -> Any:
        """Rank 0's value, on every rank. It is a collective."""
        if self.size == 1:
            return value
        if isinstance(self.group, Group):
            data = bytearray(pickle.dumps(value))
            length = bytearray(len(data).to_bytes(8))
            self.group.broadcast(length, 0)
            data = data if self.rank == 0 else bytearray(int.from_bytes(length))
            self.group.broadcast(data, 0)
            return pickle.loads(data)
        values = [value]
        sys.modules["torch.distributed"].broadcast_object_list(values, group=self.group, group_src=0)
        return values[0]
