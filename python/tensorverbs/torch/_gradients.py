"""A parameter's gradient, from the backward pass until the step."""

import collections
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import unserializable_hook

from .._errors import Error
from .._native import _copy_part
from ._dynamo import never_compiled

# A gradient leaves after as many backward passes as any of so many steps before had.
_STEPS_REMEMBERED = 8
# Torch copies a shorter gradient sooner.
_LONG_BYTES = 1 << 18

_PROPERTIES = "shape dtype device layout ndim nbytes itemsize is_sparse is_cuda is_cpu is_leaf requires_grad grad_fn"
_METHODS = "size dim numel stride element_size is_contiguous is_floating_point is_complex"
_HARMLESS = {getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()}
_HARMLESS |= {getattr(torch.Tensor, name) for name in _METHODS.split()}
_DETACHING = {torch.Tensor.data.__get__, torch.Tensor.detach, torch.Tensor.detach_, torch.Tensor.requires_grad_}


def _is_being_described() -> bool:
    """The compiler reads the layout of every parameter's gradient. Code that it traces gets no such leave."""
    return not torch.compiler.is_dynamo_compiling() and torch._guards.CompileContext.try_get() is not None


class Owner(Protocol):
    is_syncing: bool
    gradient_bytes: int

    def drop_sums(self) -> None: ...
    def unscale(self, found_inf: torch.Tensor, factor: torch.Tensor) -> None: ...


class LocalGradient(torch.Tensor):
    """The `grad` of a sharded parameter. Autograd adds to it, but its values are not the model's gradient."""

    gradient: "Gradient"

    def __repr__(self, **_: Any) -> str:
        return f"LocalGradient(shape={list(self.shape)})"

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function in _HARMLESS or _is_being_described():
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
        if function in _DETACHING:
            return args[0]
        first = next(it for it in tree_leaves((args, kwargs)) if isinstance(it, cls)).gradient
        if function is torch.Tensor.zero_:
            first.zero()
            return args[0]
        if function is torch._amp_foreach_non_finite_check_and_unscale_:
            return first.owner.unscale(*args[1:])
        raise Error(
            f"{getattr(function, '__name__', function)} cannot use the gradient of {first.name}: a sharded optimizer "
            "never gives a rank the whole combined gradient. Clip or measure it with optimizer.clip_grad_norm_, "
            "scale the loss in its place, and move or convert the model before making the optimizer."
        )


@never_compiled
class Gradient:
    """Follows `parameter.grad`, and keeps its values in `values`, the server's memory."""

    def __init__(
        self, name: str, parameter: torch.Tensor, values: torch.Tensor, owner: Owner, send: Callable[[], None]
    ) -> None:
        self.name, self.parameter, self.values, self.owner, self._send = name, parameter, values, owner, send
        self.has_left = False
        """Whether the server has `values`, which may be travelling."""
        self.is_void = False
        """Whether the gradient was zeroed after it had left."""
        self.late: torch.Tensor | None = None
        """What has come since it left."""
        self.is_spent = False
        """Whether a step has used it up, and it has not been zeroed since."""
        self._shown: LocalGradient | None = None
        self._front: LocalGradient | None = self._front_of(values)
        self._is_long = values.is_cpu and values.nbytes >= _LONG_BYTES
        self._version_at_leaving = self._passes = 0
        self._history: collections.deque[int] = collections.deque(maxlen=_STEPS_REMEMBERED)

        # Torch takes hooks only on what requires a gradient, but keeps them when that changes.
        requires_grad, parameter.requires_grad = parameter.requires_grad, True
        self._hooks = [
            parameter.register_hook(self._before_adding),
            parameter.register_post_accumulate_grad_hook(self._after_adding),
        ]
        parameter.requires_grad = requires_grad

    @property
    def is_present(self) -> bool:
        return self._shown is not None

    def notice(self) -> None:
        """Takes in what the program has assigned to `grad`."""
        grad = self.parameter.grad
        if grad is self._shown:
            return
        self._forget()
        if grad is not None:
            self._keep(grad)

    def zero(self) -> None:
        self._forget()
        self._show().zero_()

    def check(self) -> None:
        """Comes before the gradients are combined."""
        if self.is_spent:
            raise Error(
                f"the gradient of {self.name} has been used up. Call zero_grad after each step, and leave the "
                "gradients alone between clip_grad_norm_ or unscale_ and the step."
            )
        if self.has_left and self.values._version != self._version_at_leaving:
            raise Error(
                f"the gradient of {self.name} was changed while it travelled. A sharded optimizer takes the place "
                "of DistributedDataParallel, so give it a model that is not wrapped."
            )

    def end_step(self) -> None:
        self._history.append(self._passes)
        self._passes, self.has_left, self.is_void, self.late = 0, False, False, None
        self.is_spent = self.is_present

    def recall(self) -> None:
        """For when the server has summed what had left, and thrown that away. An elastic one spares `values`."""
        if self.has_left:
            late, is_void = self.late, self.is_void
            self.has_left, self.is_void, self.late = False, False, None
            if late is not None:
                self._keep(late if is_void else late + self.values)

    def release(self) -> None:
        for hook in self._hooks:
            hook.remove()
        if isinstance(self.parameter.grad, LocalGradient):
            self.parameter.grad = None
        self._shown = self._front = None

    def _forget(self) -> None:
        self.owner.drop_sums()
        self._shown, self.late, self.is_spent, self.is_void = None, None, False, self.has_left

    def _front_of(self, place: torch.Tensor) -> LocalGradient:
        front: LocalGradient = place.as_subclass(LocalGradient)
        front.gradient = self
        return front

    def _show(self) -> torch.Tensor:
        """Makes `grad` the place to which autograd may add now, and returns that."""
        if self.has_left and self.late is None:
            self.late = torch.zeros_like(self.values)
        self._shown = self.parameter.grad = self._front if self.late is None else self._front_of(self.late)
        return self.values if self.late is None else self.late

    def _keep(self, grad: torch.Tensor) -> None:
        if type(grad) is not torch.Tensor or grad.requires_grad or grad.layout is not torch.strided:
            grad = grad.detach().to_dense()
        place = self._show()
        # Torch's copy reads each line that it overwrites, but it can use several threads.
        is_ours = self._is_long and torch.get_num_threads() == 1
        if not (is_ours and _copy_part(grad, place, self.owner.gradient_bytes)):
            place.copy_(grad)

    def _before_adding(self, _: torch.Tensor) -> None:
        self.notice()
        if self.has_left and self.is_present and self.late is None:
            self._show()

    def _after_adding(self, _: torch.Tensor) -> None:
        self.owner.drop_sums()
        grad = self.parameter.grad
        if grad is None:
            return
        if grad is not self._shown:
            # With create_graph, autograd's sum is a new tensor of our class.
            with torch._C.DisableTorchFunctionSubclass():
                self._keep(grad)
        if self.owner.is_syncing and not self.is_spent:
            self._passes += 1
            if self._passes == max(self._history, default=0):
                self.has_left, self._version_at_leaving = True, self.values._version
                self._send()


# Pickling a model leaves hooks out, and would warn of these.
unserializable_hook(Gradient._before_adding)
unserializable_hook(Gradient._after_adding)
