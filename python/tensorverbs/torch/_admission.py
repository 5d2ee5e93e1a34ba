"""Taking a process into a running job: what the members tell it, and what it does with that."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from .._errors import ArgumentError, Error, MismatchError, StateLostError
from ._replica import Replica, members_of
from ._shards import Rule

_OWN_KEYS = ("params", "param_names")


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> object: ...


class Briefing(NamedTuple):
    """All that a newcomer needs but the tensors."""

    steps: int
    # The optimizer and the model in words, which the newcomer's must match.
    description: list[str]
    hyperparameters: list[dict[str, Any]]
    requires_grad: list[bool]
    # For each server in the order of building, its parameters' places among all, and the rules to build it with.
    servers: list[tuple[list[int], list[Rule]]]
    # The states of what the program has passed to `admit`.
    states: list[dict[str, Any]]


class Setup(NamedTuple):
    """What a process has made by itself."""

    kind: str
    replica: Replica
    model: torch.nn.Module | None

    def parameters(self) -> list[torch.Tensor]:
        """The optimizer's, and then the model's others."""
        own = [it.parameter for it in members_of(self.replica.groups)]
        return list({id(it): it for it in [*own, *(() if self.model is None else self.model.parameters())]}.values())

    def buffers(self) -> list[torch.Tensor]:
        return [] if self.model is None else list(self.model.buffers())

    def describe(self) -> list[str]:
        members = [f"{it.describe()} in group {it.group}" for it in members_of(self.replica.groups)]
        others = [*self.parameters()[len(members) :], *self.buffers()]
        return [self.kind, *members, *(f"a frozen parameter or buffer of {it.dtype}{list(it.shape)}" for it in others)]

    def share_untrained(self, keeps_own: bool) -> None:
        frozen = [it for it in self.parameters() if id(it) not in self.replica.slots]
        self.replica.ranks.broadcast([*frozen, *self.buffers()], keeps_own)


def admit(setup: Setup, objects: Sequence[Stateful]) -> bool:
    """The members' side."""
    replica = setup.replica
    replica.rest("admit")
    if replica.ranks.group.grow() is None:
        return False
    for slot in replica.slots.values():
        slot.take_back()
    replica.set_rules()
    places = {id(it): place for place, it in enumerate(setup.parameters())}
    briefing = Briefing(
        replica.steps,
        setup.describe(),
        [{key: value for key, value in group.items() if key not in _OWN_KEYS} for group in replica.groups],
        [it.requires_grad for it in setup.parameters()],
        [([places[id(slot.parameter)] for slot in it.slots], it.first_rules) for it in replica.shards],
        [it.state_dict() for it in objects],
    )
    replica.ranks.tell(briefing)
    replica.rebalance()
    setup.share_untrained(keeps_own=True)
    return True


class Arrival:
    """The newcomer's side, from its constructor until its first call. After an error it must leave."""

    def __init__(self, briefing: Briefing) -> None:
        self._briefing, self._has_tensors = briefing, False

    def advance(self, setup: Setup) -> None:
        """Fetches the tensors, once the program has added as many parameter groups as the members have."""
        replica, briefing = setup.replica, self._briefing
        replica.steps = briefing.steps
        if len(replica.groups) < len(briefing.hyperparameters):
            return
        for own, theirs in itertools.zip_longest(setup.describe(), briefing.description, fillvalue="nothing"):
            if own != theirs:
                raise MismatchError(f"this process has {own}, where the job that it joins has {theirs}")
        self._set_hyperparameters(replica)
        for parameter, requires_grad in zip(setup.parameters(), briefing.requires_grad, strict=True):
            parameter.requires_grad_(requires_grad)
        members = members_of(replica.groups)
        for places, rules in briefing.servers:
            replica.add_server([members[place] for place in places], rules)
            if not replica.shards[-1].server.was_admitted():
                raise StateLostError("all the job's ranks were lost while this process joined them")
        replica.set_rules()
        setup.share_untrained(keeps_own=False)
        self._has_tensors = True

    def _set_hyperparameters(self, replica: Replica) -> None:
        for group, theirs in zip(replica.groups, self._briefing.hyperparameters, strict=True):
            group.update(theirs)

    @property
    def is_under_way(self) -> bool:
        return not self._has_tensors

    def end(self, replica: Replica, objects: Sequence[Stateful]) -> None:
        """Refuses what would make the ranks differ, and so stop them all."""
        briefing = self._briefing
        if self.is_under_way:
            raise MismatchError(
                f"this process has {len(replica.groups)} parameter groups, "
                f"where the job that it joins has {len(briefing.hyperparameters)}"
            )
        if len(objects) != len(briefing.states):
            raise ArgumentError(
                f"the job's ranks gave admit {len(briefing.states)} objects, "
                "so a process that joins must call admit with the same before its first step"
            )
        if changed := [slot.name for slot in replica.slots.values() if slot.take_back()]:
            raise Error(f"{changed[0]} was changed after it came from the job; skip that if optimizer.was_admitted")
        for it, state in zip(objects, briefing.states, strict=True):
            it.load_state_dict(state)
        # A new scheduler has put the rates back to those of its first step.
        self._set_hyperparameters(replica)
