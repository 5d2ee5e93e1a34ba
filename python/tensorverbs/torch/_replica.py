"""One rank's copy of a model, and the steps that keep it the same as the others."""

import collections
import contextlib
import itertools
import math
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .._errors import ArgumentError, Error, MismatchError, StateLostError
from ._dynamo import never_compiled
from ._ranks import Ranks, checksum
from ._shards import Member, Rule, Shards, Slot

Groups = list[dict[str, Any]]

# Torch's default for its own `clip_grad_norm_`.
_CLIP_EPSILON = 1e-6

_NEW_MEMBERS = "the parameters' names, shapes, strides, dtypes, groups or requires_grad"

_open: "weakref.WeakSet[Replica]" = weakref.WeakSet()


def members_of(groups: Groups) -> list[Member]:
    """Each parameter once, named by its place if it has no name."""
    members: dict[int, Member] = {}
    for index, group in enumerate(groups):
        names = group.get("param_names", ())
        for place, parameter in enumerate(group["params"]):
            name = repr(names[place]) if place < len(names) else f"param_groups[{index}]['params'][{place}]"
            if members.setdefault(id(parameter), Member(name, parameter, index)).name != name:
                raise ArgumentError(f"{name} is the same parameter as {members[id(parameter)].name}; give it once")
    return list(members.values())


def _refuse_aliases(members: list[Member]) -> None:
    """Moving them would untie them."""
    dense = [it for it in members if it.parameter.numel() and type(it.parameter.data) is torch.Tensor]
    starts = collections.Counter((it.parameter.device, it.parameter.data_ptr()) for it in dense)
    if names := [it.name for it in dense if starts[it.parameter.device, it.parameter.data_ptr()] > 1]:
        raise ArgumentError(f"{' and '.join(names)} share memory; tie weights by using one Parameter in both places")


def _describe(members: list[Member]) -> object:
    return [(it.describe(), it.group) for it in members]


def state_lost() -> StateLostError:
    """For a loss that no server has noticed yet."""
    return StateLostError(
        "several ranks went at once, and with them both copies of a shard of the optimizer's state; "
        "the weights can still be read, and training goes on once a checkpoint is loaded"
    )


def is_any_growing() -> bool:
    return any(it.ranks.can_grow and it.is_open for it in _open)


@never_compiled
class Replica:
    """It never refers to its optimizer, whose end closes it."""

    def __init__(self, ranks: Ranks, groups: Groups, rule_of: Callable[[dict[str, Any]], Rule], bucket_bytes: int):
        self.ranks, self.groups, self._rule_of, self._bucket_bytes = ranks, groups, rule_of, bucket_bytes
        self.is_syncing = True
        self.gradient_bytes = self.steps = 0
        self._members: list[Member] = []
        self._member_ids: list[list[int]] = []
        self.slots: dict[int, Slot] = {}
        self.shards: list[Shards] = []
        self._is_summed = False
        # What the sums are yet to be multiplied by.
        self._unscale = self._clip = 1.0
        self._is_finite: bool | None = None
        self._closed_for: str | None = None
        self._process = os.getpid()
        _open.add(self)

    def close(self, reason: str = "it has been closed") -> None:
        if self.is_open:
            self._closed_for = reason
            for shards in self.shards:
                shards.close()
            self.shards.clear()
            self.slots.clear()
            self._members.clear()
            self.ranks.leave()

    @property
    def is_open(self) -> bool:
        return self._closed_for is None and self._process == os.getpid()

    def expect_open(self) -> None:
        if self._closed_for is not None:
            raise Error(f"this optimizer can no longer be used: {self._closed_for}")

    def adopt(self, call: str, also: frozenset[int] = frozenset()) -> None:
        """Gives a server the parameters that have come to need one."""
        new = self._find_new(also)
        self.ranks.agree(call, {_NEW_MEMBERS: _describe(new)})
        self._take(new)

    def _find_new(self, also: frozenset[int] = frozenset()) -> list[Member]:
        self.expect_open()
        members = self._current_members()
        self._rules()
        new = [it for it in members if id(it.parameter) not in self.slots and it.parameter.numel()]
        new = [it for it in new if it.parameter.requires_grad or it.parameter.grad is not None or id(it[1]) in also]
        for member in new:
            member.check()
        if new:
            _refuse_aliases(members)
        return new

    def _take(self, new: list[Member]) -> None:
        alike = collections.defaultdict(list)
        for member in new:
            alike[member.parameter.dtype, member.parameter.device].append(member)
        for some in alike.values():
            self.add_server(some, self._rules())

    def add_server(self, members: list[Member], rules: list[Rule]) -> None:
        for member, other in itertools.product(members, list(_open)):
            if id(member.parameter) in other.slots:
                other.close(f"a later sharded optimizer has taken {member.name}")
        self.drop_sums()
        # What is made in inference mode could not be trained.
        with torch.inference_mode(False), torch.no_grad():
            self.shards.append(Shards(self.ranks, members, rules, self._bucket_bytes, self))
        for slot in self.shards[-1].slots:
            self.slots[id(slot.parameter)] = slot
            self.gradient_bytes += slot.weights.nbytes
            slot.gradient.notice()

    def _current_members(self) -> list[Member]:
        ids = [[*map(id, group["params"])] for group in self.groups]
        if ids != self._member_ids:
            members = members_of(self.groups)
            groups = {id(it.parameter): it.group for it in members}
            for key, slot in self.slots.items():
                if groups.get(key) != slot.group:
                    raise Error(f"{slot.name} has left its parameter group; make a new optimizer for that")
            self._members, self._member_ids = members, ids
        return self._members

    def _rules(self) -> list[Rule]:
        return [self._rule_of(group) for group in self.groups]

    def set_rules(self) -> None:
        rules = self._rules()
        for shards in self.shards:
            shards.set_rules(rules)

    def synchronize(self) -> None:
        for shards in self.shards:
            shards.synchronize()

    def notice(self) -> None:
        self.expect_open()
        for slot in self.slots.values():
            slot.gradient.notice()

    def _prepare(self, call: str, facts: dict[str, object], flag: bool = False) -> tuple[bool, bool, list[Member]]:
        """One agreement for a call that needs the sums, with one more fact and flag of the caller's.

        Returns whether any rank has set that, whether any's gradients have changed since they left, and the new members.
        """
        gradients = [] if self._is_summed else [slot.gradient for slot in self.slots.values()]
        for gradient in gradients:
            gradient.check()
        new = [] if self._is_summed else self._find_new()
        has_changes = any(it.is_void or it.late is not None for it in gradients)
        flag, has_changes = self.ranks.agree(call, facts | {_NEW_MEMBERS: _describe(new)}, [flag, has_changes])
        return flag, has_changes, new

    def _on_every_server(self, call: Callable[[Shards], None]) -> None:
        """If state is lost, all of them still end the step, so that a checkpoint can be loaded."""
        lost = None
        for shards in self.shards:
            try:
                call(shards)
            except StateLostError as error:
                lost = error
        if lost is not None:
            self._give_step_up()
            raise lost

    def _sum(self, has_changes: bool) -> None:
        """Gives each rank the combined gradients of its shards."""
        if has_changes and self.ranks.is_elastic:
            # Mended sums would be partly a mean over ranks that may be lost before the rest is added.
            self._recall()
        changes = self._find_changes() if has_changes and not self.ranks.is_elastic else []
        self._on_every_server(Shards.sum)
        self._is_summed = True
        for slot, is_void, is_present in changes:
            for _, _, sums in slot.sums() if is_void else ():
                sums.zero_()
            if not is_present:
                slot.server.leave_out(slot.key)
                continue
            late = slot.gradient.late
            late = torch.zeros_like(slot.weights) if late is None else late
            late = self.ranks.combine(late.as_strided([late.numel()], [1]), "avg")
            for _, elements, sums in slot.sums():
                sums.add_(late[elements])

    def _find_changes(self) -> list[tuple[Slot, bool, bool]]:
        """The slots whose sums need mending, each with whether what left is void, and whether any rank has more."""
        gradients = [slot.gradient for slot in self.slots.values()]
        own = [(it.is_void, it.has_left and not it.is_void, it.late is not None, it.is_present) for it in gradients]
        flags, changes = iter(self.ranks.any(list(itertools.chain(*own)))), []
        for slot in self.slots.values():
            is_void, is_valid, is_late, is_present = itertools.islice(flags, 4)
            if is_void and is_valid:
                raise MismatchError(
                    f"only some ranks zeroed the gradient of {slot.name} after it had been sent; "
                    "run a backward pass that may be thrown away under optimizer.no_sync()"
                )
            if is_void and slot.gradient.is_present and not slot.gradient.has_left:
                slot.gradient.late = slot.gradient.values.clone()
            if is_void or is_late:
                changes.append((slot, is_void, is_present))
        return changes

    def _norm(self, call: str, order: float) -> float:
        """That of the combined gradients, as they are stored."""
        self.notice()
        _, has_changes, new = self._prepare(call, {"norm_type": (order, self._is_summed)})
        if not self._is_summed:
            self._take(new)
            self._sum(has_changes)
        # Either owner of a shard may give its norm. As integers, the bits keep their order, with NaN on top.
        own = [-1.0 if it is None else abs(it) for shards in self.shards for it in shards.norms(order)]
        bits = torch.tensor([0.0, *own], dtype=torch.float64, device="cpu").view(torch.int64)
        bits = self.ranks.combine(bits, "max")
        if min(bits.tolist()) < 0:
            self._give_step_up()
            raise state_lost()
        return float(torch.linalg.vector_norm(bits.view(torch.float64), order))

    def clip(self, limit: float, order: float, error_if_nonfinite: bool) -> float:
        norm = self._norm("clip_grad_norm_", order) * self._unscale * self._clip
        if error_if_nonfinite and not math.isfinite(norm):
            raise Error(f"the norm of the gradients is {norm}, so they cannot be clipped")
        # As in torch, a NaN is kept: `min` gives its first argument then.
        self._clip *= 1.0 if limit == math.inf else min(limit / (norm + _CLIP_EPSILON), 1.0)
        return norm

    def unscale(self, found_inf: torch.Tensor, factor: torch.Tensor) -> None:
        """`GradScaler` calls it once for each dtype and device, and ranks may have gradients for different ones."""
        if self._is_finite is None:
            is_finite = math.isfinite(self._norm("GradScaler", math.inf))
            self._is_finite, self._unscale = is_finite, float(factor)
        if not self._is_finite:
            found_inf.fill_(1.0)

    def drop_sums(self) -> None:
        if self._is_summed:
            self._give_step_up()

    def _give_step_up(self) -> None:
        self._end_step()
        for shards in self.shards:
            shards.discard_sums()

    def rest(self, call: str) -> None:
        """Calls back the gradients that have left, since an elastic server's shards move only between steps."""
        self.notice()
        has_left = any(slot.gradient.has_left for slot in self.slots.values())
        has_left, is_summed = self.ranks.agree(call, {"their steps": self.steps}, [has_left, self._is_summed])
        if is_summed:
            raise Error(f"{call} cannot come between clip_grad_norm_ or unscale_ and the step")
        if has_left:
            self._recall()

    def _recall(self) -> None:
        for shards in self.shards:
            with contextlib.suppress(StateLostError):
                shards.sum()
            shards.discard_sums()
        for slot in self.slots.values():
            slot.gradient.recall()

    def rebalance(self) -> None:
        self.synchronize()
        for shards in self.shards:
            shards.server.rebalance()

    def _end_step(self) -> None:
        self._is_summed, self._unscale, self._clip, self._is_finite = False, 1.0, 1.0, None
        for slot in self.slots.values():
            slot.gradient.end_step()

    def take_weights_in(self, call: str) -> None:
        """Makes the servers start from whatever the program has done to the weights."""
        changed = [slot.take_back() for slot in self.slots.values()]
        self._renew_weights(call, changed, *self.ranks.agree(call, {}, [any(changed)]))

    def _renew_weights(self, call: str, changed: list[bool], has_any_rank_changed: bool) -> None:
        if has_any_rank_changed:
            slots = itertools.compress(self.slots.values(), self.ranks.any(changed))
            subject = "weights that the program has changed; load or change them on every rank alike"
            self.ranks.agree(call, {subject: [checksum(slot.weights) for slot in slots]})
        for slot in self.slots.values():
            slot.renew_master_weights()

    def step(self, scale: float, is_skipped: bool) -> None:
        self.notice()
        changed = [slot.take_back() for slot in self.slots.values()]
        facts: dict[str, object] = {"their GradScalers, or in having clipped": (self._is_summed, scale, is_skipped)}
        has_new_weights, has_changes, new = self._prepare("step", facts, any(changed))
        self._renew_weights("step", changed, has_new_weights)
        self._take(new)
        if not self._is_summed and (has_changes or is_skipped or scale != 1.0):
            self._sum(has_changes)
        if is_skipped:
            self.drop_sums()
        else:
            self._update(scale * self._unscale * self._clip)
        self.steps += 1

    def _update(self, scale: float) -> None:
        self.set_rules()
        self._on_every_server((lambda it: it.update(scale)) if self._is_summed else Shards.step)
        self._end_step()
        # A graph from before the step must refuse the new weights.
        parameters = (slot.parameter for slot in self.slots.values())
        torch.autograd.graph.increment_version([it for it in parameters if it.requires_grad])
        for slot in self.slots.values():
            slot.version = slot.parameter._version
