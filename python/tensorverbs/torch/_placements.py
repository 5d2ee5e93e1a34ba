"""Which boxes of the whole a rank's part of a DTensor is."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from .._errors import ArgumentError, LayoutError

# The indices that a rank has along one dimension, in the order in which it stores them.
Runs = list[range]


def _length(runs: Runs) -> int:
    return sum(map(len, runs))


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """As `torch.chunk` cuts, where the last chunks may be short or empty."""
    size = -(-_length(runs) // count)
    starts = itertools.accumulate(map(len, runs), initial=0)
    return [run[max(0, index * size - at) : max(0, (index + 1) * size - at)] for run, at in zip(runs, starts)]


def _joined(runs: Runs) -> Runs:
    joined: Runs = []
    for run in filter(None, runs):
        is_next = joined and joined[-1].stop == run.start
        joined.append(range(joined.pop().start, run.stop) if is_next else run)
    return joined


def _runs_of(name: str, tensor: DTensor, coordinate: list[int]) -> list[Runs]:
    runs = [[range(length)] for length in tensor.shape]
    for placement, count, index in zip(tensor.placements, tensor.device_mesh.shape, coordinate, strict=True):
        if type(placement) in (Shard, _StridedShard):
            # A strided shard is a chunk of each of the pieces that a later dimension of the mesh hands out.
            factor = placement.split_factor if type(placement) is _StridedShard else 1
            pieces = [_chunk(runs[placement.dim], factor, it) for it in range(factor)]
            runs[placement.dim] = _joined([run for piece in pieces for run in _chunk(piece, count, index)])
        elif not placement.is_replicate():
            raise ArgumentError(f"{name!r} is placed as {placement!r}; redistribute it to shards or replicas")
    return runs


def boxes_of(name: str, tensor: DTensor) -> Iterator[tuple[torch.Tensor, list[int]]]:
    """Views of the local tensor, each with its offset in the whole. A rank outside the mesh has none."""
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:
        return
    runs = _runs_of(name, tensor, list(coordinate))
    local: Any = tensor._local_tensor
    # The result of a redistribution may still be on its way.
    local = (local.trigger_wait() if hasattr(local, "trigger_wait") else local).detach()
    shape = [_length(it) for it in runs]
    if 0 in shape and local.numel() == 0:
        yield local.new_empty(shape), [0] * len(shape)
        return
    if list(local.shape) != shape:
        raise LayoutError(f"{name!r} has the local shape {list(local.shape)}, but its placements give {shape}")
    stored = [zip(itertools.accumulate(map(len, it), initial=0), it) for it in runs]
    for box in itertools.product(*stored):
        yield local[tuple(slice(at, at + len(run)) for at, run in box)], [run.start for _, run in box]
