"""Finding the library's group for one of torch's."""

import itertools
from typing import Any

import torch
import torch.distributed as dist

from .._errors import ArgumentError, Error
from .._native import Group, join
from ._calls import Calls
from ._work import failure


class _Store:
    def __init__(self, store: dist.Store) -> None:
        self._store = store

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes | None:
        return bytes(self._store.get(key)) if self._store.check([key]) else None


_joins = itertools.count()


def default_store() -> _Store:
    """Keys of their own for the next join of all the ranks."""
    return _Store(dist.PrefixStore(f"join {next(_joins)}", dist.distributed_c10d._get_default_store()))


def backend_of(group: dist.ProcessGroup) -> Calls | None:
    """Our backend in a process group, if it has one."""
    if isinstance(group, Calls):
        return group
    backends = (group._get_backend(torch.device(device)) for device in group._device_types)
    return next((backend for backend in backends if isinstance(backend, Calls)), None)


def lost_ranks(group: dist.ProcessGroup | None = None) -> list[int]:
    """Ends a process group, and returns the ranks that it has lost, by their numbers in it.

    Every rank that is left calls it after a failure, and gets the same list, for `dist.shrink_group`.
    """
    backend = backend_of(group or dist.distributed_c10d._get_default_group())
    if backend is None:
        raise ArgumentError("lost_ranks needs a process group whose backend is tensorverbs")
    before = backend.group
    try:
        after = before.shrink()
    except Error as error:
        raise failure(error) from error
    left = {after.peer(rank) for rank in range(after.size)}
    return [rank for rank in range(before.size) if before.peer(rank) not in left]


def join_through(store: dist.Store, rank: int, size: int, timeout: float | None = None) -> Group:
    return join(rank=rank, size=size, store=_Store(store), timeout=timeout)


def group_for(options: Any) -> Group:
    """Torch asks only the members of a group to make it."""
    timeout, ranks = options.timeout.total_seconds(), list(options.global_ranks_in_group)
    world = backend_of(dist.group.WORLD) if ranks and dist.is_initialized() else None
    if world is None:
        return join_through(options.store, options.group_rank, options.group_size, timeout)
    return world.group.with_timeout(timeout).subgroup(ranks)
