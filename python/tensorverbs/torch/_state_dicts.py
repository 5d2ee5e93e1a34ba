"""A sharded optimizer's state, whole and in the form of `torch.optim`."""

from typing import Any, NamedTuple

import torch

from .._errors import ArgumentError
from .._native import Group
from . import _ranks
from ._replica import Replica, state_lost
from ._shards import MASTER, Part, Slot

# Each parameter's state, by the `id` of the parameter.
States = dict[int, dict[str, Any]]


class _Piece(NamedTuple):
    """Where one shard of a parameter is: at `rank`, as that one of its parts."""

    rank: int
    part: int
    start: int
    length: int


def gather(replica: Replica) -> States:
    replica.adopt("state_dict")
    replica.take_weights_in("state_dict")
    replica.set_rules()
    for shards in replica.shards:
        shards.server.check_state()
    if (states := replica.ranks.run(lambda group: _collect(group, replica))) is None:
        raise state_lost()
    return states


def _collect(group: Group, replica: Replica) -> States | None:
    """Takes each shard from the first of its owners that is left. Gives `None` if one has none."""
    slots = [(slot, slot.parts(), shards.count()) for shards in replica.shards for slot in shards.slots]
    places = [(it.shard, it.elements.start, it.weights.numel()) for _, parts, _ in slots for it in parts]
    rows = _ranks.gather(group, [number for place in places for number in place])
    states: States = {}
    column = 0
    for slot, parts, count in slots:
        pieces: dict[int, _Piece] = {}
        for part in range(len(parts)):
            for rank, row in enumerate(rows):
                pieces.setdefault(row[column], _Piece(rank, part, row[column + 1], row[column + 2]))
            column += 3
        if len(pieces) < count:
            return None
        states[id(slot.parameter)] = _assemble(group, slot, parts, sorted(pieces.values()))
    return states


def _assemble(group: Group, slot: Slot, parts: list[Part], pieces: list[_Piece]) -> dict[str, Any]:
    lengths = [0] * group.size
    for piece in pieces:
        lengths[piece.rank] += piece.length
    order = sorted(range(len(pieces)), key=lambda it: pieces[it].start)
    state = {}
    for name in parts[0].state:
        own = torch.cat([parts[it.part].state[name].cpu() for it in pieces if it.rank == group.rank])
        whole = own.new_empty(sum(lengths))
        group.all_gather(own, whole, lengths)
        if order != sorted(order):
            arrived = whole.split([it.length for it in pieces])
            whole = torch.cat([arrived[it] for it in order])
        state[name] = slot.shaped(whole)
    if "exp_avg" in state:
        state["step"] = torch.tensor(float(slot.server.updates(slot.key)), dtype=torch.float64, device="cpu")
    return state


def check(name: str, parameter: torch.Tensor, state: dict[str, Any], names: tuple[str, ...]) -> None:
    """`names` are those that the optimizer keeps for a parameter that it has updated."""
    given = state.keys() - {MASTER}
    if given and given != set(names):
        raise ArgumentError(f"the state of {name} has {sorted(given)}, but this optimizer keeps {sorted(names)}")
    for key in state.keys() - {"step"}:
        if state[key].shape != parameter.shape:
            raise ArgumentError(f"{key} of {name} has the shape {list(state[key].shape)}, not {list(parameter.shape)}")


def scatter(replica: Replica, states: States) -> None:
    replica.adopt("load_state_dict", also=frozenset(key for key, state in states.items() if state))
    replica.set_rules()
    # A shard that has lost both owners needs new ones to be written to.
    if replica.ranks.is_elastic and replica.ranks.run(lambda it: any(s.count() != it.size for s in replica.shards)):
        replica.drop_sums()
        replica.rest("load_state_dict")
        replica.rebalance()
    for key, slot in replica.slots.items():
        state = states.get(key, {})
        flat = {name: slot.flattened(value.detach()) for name, value in state.items() if name != "step"}
        for part in slot.parts():
            for name, own in part.state.items():
                if name in flat:
                    own.copy_(flat[name][part.elements])
                elif name == MASTER:
                    own.copy_(part.weights)
                else:
                    own.zero_()
        slot.server.set_updates(slot.key, int(state.get("step", 0)))
    replica.synchronize()
    for shards in replica.shards:
        shards.server.mark_state_loaded()
