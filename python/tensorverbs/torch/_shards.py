"""Parameters of one dtype and device, moved into the flat buffers of one parameter server."""

from typing import Any, NamedTuple

import torch

from .._errors import ArgumentError, Error
from .._native import Group, Server
from ._buckets import alias, allocate
from ._gradients import Gradient, Owner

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

    def attach(self, server: Server) -> None:
        self.server = server
        self.own = slice(*(min(end, self.weights.numel()) for end in server.own_range(self.key)))
        self.own_weights, self.own_gradients = (it[self.own] for it in self._flat)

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

    def state(self) -> dict[str, torch.Tensor]:
        """Views of this rank's part of the state, which last until the server's next call."""
        dtype, device = torch.promote_types(self.weights.dtype, torch.float32), self.weights.device
        count = self.own_weights.numel()

        def view(address: int) -> torch.Tensor:
            empty = torch.empty(0, dtype=dtype, device=device)
            storage = torch._C._construct_storage_from_data_pointer
            return empty.set_(storage(address, device, count * dtype.itemsize)) if count else empty

        return {name: view(address) for name, address in self.server.own_state_raw(self.key)}

    def renew_master_weights(self) -> None:
        """Takes in what the program has written to 16-bit weights. Writes through `data` leave no other trace."""
        if self.weights.itemsize == 2 and self.own_weights.numel():
            master = self.state()[MASTER]
            torch.where(master.to(self.weights.dtype) == self.own_weights, master, self.own_weights, out=master)

    def shaped(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.as_strided(self.weights.shape, self.weights.stride())

    def own_part_of(self, whole: torch.Tensor) -> torch.Tensor:
        flat = whole.new_empty(whole.numel())
        self.shaped(flat).copy_(whole)
        return flat[self.own]


class Shards:
    def __init__(self, group: Group, members: list[Member], rules: list[Rule], bucket_bytes: int, owner: Owner) -> None:
        rooms, like = [_room(it.parameter) for it in members], members[0].parameter
        self._device, self._rules = like.device, rules
        weights, gradients = (allocate(group.node, sum(rooms), like.dtype, like.device) for _ in range(2))
        self.slots = []
        for member, room, its_gradients in zip(members, weights.split(rooms), gradients.split(rooms), strict=True):
            room[member.parameter.numel() :].zero_()
            self.slots.append(Slot(member, room, its_gradients, owner))
        gradients.zero_()
        try:
            parameters = [(slot.key, room, slot.group) for slot, room in zip(self.slots, rooms, strict=True)]
            self.server = Server(group, weights, gradients, parameters, rules, bucket_bytes)
        except BaseException:
            self._release()
            raise
        for slot in self.slots:
            slot.attach(self.server)

    def set_rules(self, rules: list[Rule]) -> None:
        for index, old in enumerate(self._rules):
            if rules[index] != old:
                self.synchronize()
                self.server.set_optimizer(index, rules[index])
                self._rules = [*self._rules[:index], rules[index], *self._rules[index + 1 :]]

    def synchronize(self) -> None:
        """The server's streams wait for none of torch's."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def close_gradients(self) -> None:
        self.synchronize()
        for slot in self.slots:
            if not (slot.gradient.is_present or slot.gradient.has_left):
                self.server.mark_absent(slot.key)

    def _release(self) -> None:
        for slot in self.slots:
            slot.gradient.release()

    def close(self) -> None:
        # The pool takes the server's state back at once, whatever a stream has yet to do with it.
        self.synchronize()
        self._release()
        self.server.close()
