"""One rank's copy of a model, and the steps that keep it the same as the others."""

import collections
import itertools
import math
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .._errors import ArgumentError, Error, MismatchError
from ._dynamo import never_compiled
from ._ranks import Ranks, checksum
from ._shards import Member, Rule, Shards, Slot

Groups = list[dict[str, Any]]

# Torch's default for its own `clip_grad_norm_`.
_CLIP_EPSILON = 1e-6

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


@never_compiled
class Replica:
    """It never refers to its optimizer, whose end closes it."""

    def __init__(self, ranks: Ranks, groups: Groups, rule_of: Callable[[dict[str, Any]], Rule], bucket_bytes: int):
        self.ranks, self.groups, self._rule_of, self._bucket_bytes = ranks, groups, rule_of, bucket_bytes
        self.is_syncing = True
        self.gradient_bytes = 0
        self._members: list[Member] = []
        self._member_ids: list[list[int]] = []
        self.slots: dict[int, Slot] = {}
        self._shards: list[Shards] = []
        self._is_summed = False
        # What the sums are yet to be multiplied by.
        self._unscale = self._clip = 1.0
        self._is_finite: bool | None = None
        self._closed_for: str | None = None
        self._process = os.getpid()
        _open.add(self)

    def close(self, reason: str = "it has been closed") -> None:
        if self._closed_for is None and self._process == os.getpid():
            self._closed_for = reason
            for shards in self._shards:
                shards.close()
            self._shards.clear()
            self.slots.clear()
            self._members.clear()
            self.ranks.group.leave()

    def expect_open(self) -> None:
        if self._closed_for is not None:
            raise Error(f"this optimizer can no longer be used: {self._closed_for}")

    def adopt(self, call: str, also: frozenset[int] = frozenset(), has_changes: bool = False) -> bool:
        """Gives a server the parameters that have come to need one. Returns whether any rank `has_changes`."""
        self.expect_open()
        members, rules = self._current_members(), self._rules()
        new = [it for it in members if id(it.parameter) not in self.slots and it.parameter.numel()]
        new = [it for it in new if it.parameter.requires_grad or it.parameter.grad is not None or id(it[1]) in also]
        for member in new:
            member.check()
        if new:
            _refuse_aliases(members)
        subject = "the parameters' names, shapes, strides, dtypes, groups or requires_grad"
        has_changes = self.ranks.agree(call, subject, [(it.describe(), it.group) for it in new], has_changes)
        alike = collections.defaultdict(list)
        for member in new:
            alike[member.parameter.dtype, member.parameter.device].append(member)
            for other in list(_open):
                if id(member.parameter) in other.slots:
                    other.close(f"a later sharded optimizer has taken {member.name}")
        for some in alike.values():
            self.drop_sums()
            # What is made in inference mode could not be trained.
            with torch.inference_mode(False), torch.no_grad():
                self._shards.append(Shards(self.ranks.group, some, rules, self._bucket_bytes, self))
            for slot in self._shards[-1].slots:
                self.slots[id(slot.parameter)] = slot
                self.gradient_bytes += slot.weights.nbytes
                slot.gradient.notice()
        return has_changes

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
        for shards in self._shards:
            shards.set_rules(rules)

    def synchronize(self) -> None:
        for shards in self._shards:
            shards.synchronize()

    def notice(self) -> None:
        self.expect_open()
        for slot in self.slots.values():
            slot.gradient.notice()

    def _prepare(self, call: str) -> bool:
        """Checks the gradients. Returns whether any rank's have changed since they left."""
        for slot in self.slots.values():
            slot.gradient.check()
        gradients = (slot.gradient for slot in self.slots.values())
        return self.adopt(call, has_changes=any(it.is_void or it.late is not None for it in gradients))

    def _sum(self, has_changes: bool) -> None:
        """Gives each rank the combined gradients of its shards."""
        changes = self._find_changes() if has_changes else []
        for shards in self._shards:
            shards.close_gradients()
            shards.server.sum_gradients()
        self._is_summed = True
        for slot, is_void, is_present in changes:
            gradient = slot.gradient
            if is_void:
                gradient.values.zero_()
            if not is_present:
                slot.server.leave_out(slot.key)
                continue
            late = (torch.zeros_like(gradient.values) if gradient.late is None else gradient.late).contiguous()
            self.ranks.group.all_reduce(late, "avg")
            gradient.values.add_(late)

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
        if not self._is_summed:
            self._sum(self._prepare(call))
        self.ranks.agree(call, "norm_type", order)
        norms = collections.defaultdict(list)
        for own in (slot.own_gradients for slot in self.slots.values() if slot.own_gradients.numel()):
            wide = torch.promote_types(own.dtype, torch.float32)
            norms[own.device].append(torch.linalg.vector_norm(own, order, dtype=wide).double())
        parts = [torch.zeros(1, dtype=torch.float64, device="cpu")] + [torch.stack(it).cpu() for it in norms.values()]
        everyones = parts[0].new_empty(self.ranks.group.size)
        self.ranks.group.all_gather(torch.linalg.vector_norm(torch.cat(parts), order), everyones)
        return float(torch.linalg.vector_norm(everyones, order))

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
            self._end_step()
            for shards in self._shards:
                shards.server.discard_sums()

    def _end_step(self) -> None:
        self._is_summed, self._unscale, self._clip, self._is_finite = False, 1.0, 1.0, None
        for slot in self.slots.values():
            slot.gradient.end_step()

    def take_weights_in(self, call: str, facts: object = None) -> None:
        """Makes the servers start from whatever the program has done to the weights."""
        changed = [slot.take_back() for slot in self.slots.values()]
        if self.ranks.agree(call, "their GradScalers, or in having clipped", facts, any(changed)):
            slots = itertools.compress(self.slots.values(), self.ranks.any(changed))
            subject = "weights that the program has changed; load or change them on every rank alike"
            self.ranks.agree(call, subject, [checksum(slot.weights) for slot in slots])
        for slot in self.slots.values():
            slot.renew_master_weights()

    def step(self, scale: float, is_skipped: bool) -> None:
        self.notice()
        self.take_weights_in("step", (self._is_summed, scale, is_skipped))
        if not self._is_summed:
            has_changes = self._prepare("step")
            if has_changes or is_skipped or scale != 1.0:
                self._sum(has_changes)
        if is_skipped:
            return self.drop_sums()
        self.set_rules()
        for shards in self._shards:
            if self._is_summed:
                shards.synchronize()
                shards.server.update_weights(scale * self._unscale * self._clip)
            else:
                shards.close_gradients()
                shards.server.step()
        self._end_step()
        # A graph from before the step must refuse the new weights.
        parameters = (slot.parameter for slot in self.slots.values())
        torch.autograd.graph.increment_version([it for it in parameters if it.requires_grad])
        for slot in self.slots.values():
            slot.version = slot.parameter._version
