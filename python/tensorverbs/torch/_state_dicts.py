"""A sharded optimizer's state, whole and in the form of `torch.optim`."""

from typing import Any

import torch

from .._errors import ArgumentError
from ._replica import Replica
from ._shards import MASTER

# Each parameter's state, by the `id` of the parameter.
States = dict[int, dict[str, Any]]


def gather(replica: Replica) -> States:
    replica.adopt("state_dict")
    replica.take_weights_in("state_dict")
    replica.set_rules()
    counts = replica.ranks.gather([slot.own_weights.numel() for slot in replica.slots.values()])
    states: States = {}
    for (key, slot), parts in zip(replica.slots.items(), zip(*counts, strict=True), strict=True):
        state = states[key] = {}
        for name, own in slot.state().items():
            whole = torch.empty(sum(parts), dtype=own.dtype, device="cpu")
            replica.ranks.group.all_gather(own.to("cpu", copy=True), whole, list(parts))
            state[name] = slot.shaped(whole)
        if "exp_avg" in state:
            state["step"] = torch.tensor(float(slot.server.updates(slot.key)), dtype=torch.float64, device="cpu")
    return states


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
    for key, slot in replica.slots.items():
        state = states.get(key, {})
        for name, own in slot.state().items():
            if name in state:
                own.copy_(slot.own_part_of(state[name].detach()))
            elif name == MASTER:
                own.copy_(slot.own_weights)
            else:
                own.zero_()
        slot.server.set_updates(slot.key, int(state.get("step", 0)))
    replica.synchronize()
