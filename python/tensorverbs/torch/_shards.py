"""Parameters of one dtype and device, moved into the flat buffers of one parameter server."""

from typing import Any, NamedTuple

import torch

from .._errors import ArgumentError, Error
from .._native import Server
from ._buckets import alias, allocate
from ._gradients import Gradient, Owner
from ._ranks import Ranks

MASTER = "master_weights"
# Kernels are slower on less, and some of cuDNN's refuse it.
_ALIGNMENT = 64
_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)

Rule = dict[str, Any]


class Member(NamedTuple):
    name: str
    parameter: torch.Tensor
    group: int

    def describe(self) -> str:
        """What must be the same on every rank."""
        it = self.parameter
        return f"{self.name} ({it.dtype}, {it.device.type}, shape {list(it.shape)}, strides {list(_strides(it))})"

    def check(self) -> None:
        it = self.parameter
        if type(it.data) is not torch.Tensor or it.layout != torch.strided or torch.nn.parameter.is_lazy(it):
            problem = f"is a {type(it).__name__} with the layout {it.layout}, and must be a plain dense tensor"
        elif it.dtype not in _DTYPES:
            problem = f"is {it.dtype}, and must be float64, float32, bfloat16 or float16"
        elif it.device.type not in ("cpu", "cuda"):
            problem = f"is on {it.device}, and must be on the CPU or CUDA"
        else:
            return
        raise ArgumentError(f"the parameter {self.name} {problem}")


def _strides(parameter: torch.Tensor) -> tuple[int, ...]:
    """Those of a copy with no gaps, which keeps an order such as channels-last."""
    return tuple(torch.empty_like(parameter, device="meta").stride())


def _place_of(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.stride(), tensor.dtype, tensor.shape, tensor.is_cpu


def _room(parameter: torch.Tensor) -> int:
    return int(parameter.numel() + -parameter.numel() % (_ALIGNMENT // parameter.itemsize))


def _view(address: int, count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    empty = torch.empty(0, dtype=dtype, device=device)
    storage = torch._C._construct_storage_from_data_pointer
    return empty.set_(storage(address, device, count * dtype.itemsize)) if count else empty


class Part(NamedTuple):
    """A parameter's elements in one shard of this rank. The views last until the server's next call."""

    shard: int
    elements: slice
    weights: torch.Tensor
    state: dict[str, torch.Tensor]


class Slot:
    """One parameter's place in a server. Its elements are counted in the order of memory."""

    def __init__(self, member: Member, weights: torch.Tensor, gradients: torch.Tensor, owner: Owner) -> None:
        self.name, self.parameter, self.group = member
        self.key = member.describe()
        # Each gets a storage of its own, so that what saves one tensor does not save the whole buffer.
        flat = [alias(it[: self.parameter.numel()]) for it in (weights, gradients)]
        self.weights, values = (it.as_strided(self.parameter.shape, _strides(self.parameter)) for it in flat)
        self._flat = flat
        self.parameter.data = alias(self.weights.copy_(self.parameter.detach()))
        self._place = _place_of(self.weights)
        self.version = self.parameter._version
        self.gradient = Gradient(self.name, self.parameter, values, owner, self._send)

    def attach(self, server: Server, is_elastic: bool) -> None:
        self.server = server
        # Otherwise the shard never moves, and its sums take the place of the gradients.
        self._fixed_sums: list[tuple[int, slice, torch.Tensor]] | None = None
        if not is_elastic:
            self._fixed_sums = [(it.shard, it.elements, self._flat[1][it.elements]) for it in self.parts()]

    def _send(self) -> None:
        stream = torch.cuda.current_stream(self.weights.device).cuda_stream if self.weights.is_cuda else 0
        self.server.mark_ready(self.key, stream)

    def take_back(self) -> bool:
        """Undoes an assignment to `data`, and keeps its values. Returns whether the program has changed the weights."""
        now, own = self.parameter, self.weights
        if _place_of(now) == self._place:
            return bool(now._version != self.version)
        if (now.dtype, now.device, now.shape) != (own.dtype, own.device, own.shape):
            raise Error(
                f"{self.name} was {own.dtype}{list(own.shape)} on {own.device}, and is now {now.dtype}"
                f"{list(now.shape)} on {now.device}; move or convert the model before making the optimizer"
            )
        now.data = alias(own.copy_(now.detach().clone()))
        return True

    def _without_padding(self, elements: tuple[int, int]) -> slice:
        return slice(*(min(end, self.weights.numel()) for end in elements))

    def parts(self) -> list[Part]:
        """This rank's own, and then the one whose second owner it is. What is written must go to both."""
        dtype, parts = torch.promote_types(self.weights.dtype, torch.float32), []
        for shard, _, padded, addresses, _ in self.server.shards_raw(self.key):
            weights = self._flat[0][elements := self._without_padding(padded)]
            state = {name: _view(address, weights.numel(), dtype, weights.device) for name, address in addresses}
            parts.append(Part(shard, elements, weights, state))
        return parts

    def sums(self) -> list[tuple[int, slice, torch.Tensor]]:
        """The shard, the elements and the combined gradients of the parts, between the halves of a step."""
        if self._fixed_sums is not None:
            return self._fixed_sums
        sums = []
        for shard, _, padded, _, address in self.server.shards_raw(self.key):
            if address is not None:
                it = self._without_padding(padded)
                sums.append((shard, it, _view(address, it.stop - it.start, self.weights.dtype, self.weights.device)))
        return sums

    def renew_master_weights(self) -> None:
        """Takes in what the program has written to 16-bit weights. Writes through `data` leave no other trace."""
        for part in self.parts() if self.weights.itemsize == 2 else ():
            if part.weights.numel():
                master = part.state[MASTER]
                torch.where(master.to(part.weights.dtype) == part.weights, master, part.weights, out=master)

    def shaped(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.as_strided(self.weights.shape, self.weights.stride())

    def flattened(self, whole: torch.Tensor) -> torch.Tensor:
        flat = whole.new_empty(whole.numel())
        self.shaped(flat).copy_(whole)
        return flat


class Shards:
    def __init__(self, ranks: Ranks, members: list[Member], rules: list[Rule], bucket_bytes: int, owner: Owner) -> None:
        rooms, like, group = [_room(it.parameter) for it in members], members[0].parameter, ranks.group
        self._device, self._rules, self._is_summed = like.device, rules, False
        self.first_rules = list(rules)
        """Those with which a process that joins later must build its server."""
        weights, gradients = (allocate(group.node, sum(rooms), like.dtype, like.device) for _ in range(2))
        self.slots = []
        for member, room, its_gradients in zip(members, weights.split(rooms), gradients.split(rooms), strict=True):
            room[member.parameter.numel() :].zero_()
            self.slots.append(Slot(member, room, its_gradients, owner))
        gradients.zero_()
        try:
            parameters = [(slot.key, room, slot.group) for slot, room in zip(self.slots, rooms, strict=True)]
            self.server = Server(group, weights, gradients, parameters, rules, bucket_bytes, ranks.is_elastic)
        except BaseException:
            self._release()
            raise
        for slot in self.slots:
            slot.attach(self.server, ranks.is_elastic)

    def set_rules(self, rules: list[Rule]) -> None:
        for index, old in enumerate(self._rules):
            if rules[index] != old:
                self.synchronize()
                self.server.set_optimizer(index, rules[index])
                self._rules = [*self._rules[:index], rules[index], *self._rules[index + 1 :]]
                has_new_state = rules[index].get("momentum") and not self.first_rules[index].get("momentum")
                if has_new_state and any(slot.group == index for slot in self.slots):
                    self.first_rules[index] = rules[index]

    def synchronize(self) -> None:
        """The server's streams wait for none of torch's."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def _close_gradients(self) -> None:
        self.synchronize()
        for slot in self.slots:
            if not (slot.gradient.is_present or slot.gradient.has_left):
                self.server.mark_absent(slot.key)

    def step(self) -> None:
        self._close_gradients()
        self.server.step()

    def sum(self) -> None:
        self._close_gradients()
        self.server.sum_gradients()
        self._is_summed = True

    def update(self, scale: float) -> None:
        self.synchronize()
        self._is_summed = False
        self.server.update_weights(scale)

    def discard_sums(self) -> None:
        if self._is_summed:
            self._is_summed = False
            self.server.discard_sums()

    def count(self) -> int:
        """Into how many shards the parameters are divided. After a loss, it is more than there are ranks."""
        return self.server.shards_raw(self.slots[0].key)[0][1]

    def norms(self, order: float) -> list[float | None]:
        """That of the combined gradients in each shard that this rank has."""
        own = self.server.shards_raw(self.slots[0].key)
        parts: dict[int, list[torch.Tensor]] = {it[0]: [] for it in own}
        wide = torch.promote_types(self.slots[0].weights.dtype, torch.float32)
        for shard, _, sums in (it for slot in self.slots for it in slot.sums()):
            if sums.numel():
                parts[shard].append(torch.linalg.vector_norm(sums, order, dtype=wide))
        norms: list[float | None] = [None] * own[0][1]
        for shard, its in parts.items():
            norms[shard] = float(torch.linalg.vector_norm(torch.stack(its).cpu().double(), order)) if its else 0.0
        return norms

    def _release(self) -> None:
        for slot in self.slots:
            slot.gradient.release()

    def close(self) -> None:
        # The pool takes the server's state back at once, whatever a stream has yet to do with it.
        self.synchronize()
        self._release()
        self.server.close()
