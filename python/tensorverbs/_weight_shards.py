"""A state dict as boxes of dense arrays, which is what the extension takes."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ._errors import ArgumentError
from ._views import Place, as_box, as_dense, is_torchs


class WeightShard(NamedTuple):
    """In a state dict, an `array` that is the box at `offset` of a tensor whose shape is `whole`."""

    array: Any
    whole: Sequence[int]
    offset: Sequence[int]


class Module(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...


Weights = Mapping[str, Any] | Module
Names = Mapping[str, str | None] | Callable[[str], str | None]
# Each has the published name.
Entries = list[tuple[str, Any]]


def entries_of(weights: Weights, names: Names | None) -> Entries:
    if not isinstance(weights, Mapping):
        if not hasattr(weights, "state_dict"):
            raise TypeError(f"the weights are a state dict or a module, not {type(weights)}")
        # A module's extra state is any object, and only its `set_extra_state` could take it.
        weights = {name: it for name, it in weights.state_dict().items() if name.split(".")[-1] != "_extra_state"}
    if names is None:
        return list(weights.items())
    if isinstance(names, Mapping) and (unknown := names.keys() - weights.keys()):
        raise ArgumentError(f"`names` has {sorted(unknown)}, which the weights do not")
    published = (names.get(name, name) if isinstance(names, Mapping) else names(name) for name in weights)
    return [(name, value) for name, value in zip(published, weights.values(), strict=True) if name is not None]


def _is_dtensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def _shards(entries: Entries) -> Iterator[tuple[str, Any, Place | None]]:
    for name, value in entries:
        if _is_dtensor(value):
            from .torch._placements import boxes_of

            yield from ((name, local, (value.shape, offset)) for local, offset in boxes_of(name, value))
        elif isinstance(value, WeightShard):
            yield name, value.array, (value.whole, value.offset)
        else:
            yield name, value, None


def sources_of(entries: Entries) -> list[tuple[str, Any, Place | None]]:
    copies: dict[object, Any] = {}
    return [(name, as_dense(array, copies), whole) for name, array, whole in _shards(entries)]


def targets_of(entries: Entries) -> list[tuple[str, Any, Place | None, Place | None]]:
    boxes = ((name, whole, *as_box(name, array)) for name, array, whole in _shards(entries))
    return [(name, base, whole, place) for name, whole, base, place in boxes]


def mark_written(entries: Entries) -> None:
    """Has autograd refuse a backward pass that saved the old values."""
    arrays = [value.array if isinstance(value, WeightShard) else value for _, value in entries]
    arrays += [it._local_tensor for it in arrays if _is_dtensor(it)]
    if tensors := [it for it in arrays if is_torchs(it)]:
        sys.modules["torch"].autograd.graph.increment_version(tensors)
