"""Optimizers that take the place of both DistributedDataParallel and those of `torch.optim`."""

import contextlib
import gc
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar, cast

import torch
import torch.distributed as dist

from .._errors import ArgumentError, Error
from .._native import Group
from . import _admission, _state_dicts
from ._ranks import Ranks
from ._replica import Replica, is_any_growing, members_of
from ._shards import Rule

Method = TypeVar("Method")


def _eager(method: Method) -> Method:
    """Compiled code calls it as it is."""
    return cast(Method, torch._disable_dynamo(method))


def _refuse(group: dict[str, Any], *options: str) -> None:
    for option in (*options, "maximize", "differentiable"):
        if group.get(option):
            raise ArgumentError(f"a sharded optimizer has no {option}, but it is {group[option]!r}")


def _adam_rule(group: dict[str, Any]) -> Rule:
    _refuse(group, "amsgrad")
    rule: Rule = {name: float(group[name]) for name in ("lr", "eps", "weight_decay")}
    first, second = map(float, group["betas"])
    return rule | {"betas": (first, second), "decoupled_weight_decay": bool(group.get("decoupled_weight_decay"))}


def _sgd_rule(group: dict[str, Any]) -> Rule:
    _refuse(group, "dampening")
    rule: Rule = {name: float(group[name]) for name in ("lr", "momentum", "weight_decay")}
    return rule | {"nesterov": bool(group["nesterov"] and group["momentum"])}


def _module_behind(params: object) -> torch.nn.Module | None:
    """The module, if `params` is what its `parameters` or `named_parameters` has returned."""
    module = inspect.getgeneratorlocals(params).get("self") if inspect.isgenerator(params) else None
    return module if isinstance(module, torch.nn.Module) else None


def _module_holding(groups: list[dict[str, Any]]) -> torch.nn.Module | None:
    """The smallest module that has all the parameters. A parameter does not know its module."""
    wanted = {id(it) for group in groups for it in group["params"]}
    modules = [it for it in gc.get_objects() if issubclass(type(it), torch.nn.Module)]
    # A module whose constructor has not begun has no members yet.
    holders = [it for it in modules if "_modules" in vars(it) and wanted <= set(map(id, it.parameters()))]
    return min(holders, key=lambda it: len([*it.modules()])) if wanted and holders else None


def _modules_of(model: torch.nn.Module | None) -> list[torch.nn.Module]:
    """Every step needs them, and `modules()` takes ten times as long, since it names each."""
    modules, seen = [] if model is None else [model], {id(model), id(None)}
    for module in modules:
        for _, child in module._modules.items():  # noqa: PERF102  A scripted module's have no `values`.
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


class _Sharded(torch.optim.Optimizer):
    _rule_of: Callable[[dict[str, Any]], Rule]
    _state_names: tuple[str, ...]
    _replica: Replica
    _model: Callable[[], Any]
    state: dict[torch.Tensor, Any]
    # With this, `GradScaler` always calls `step`, and leaves `grad_scale` and `found_inf` for it.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: Any,
        *args: Any,
        model: torch.nn.Module | None = None,
        process_group: dist.ProcessGroup | None = None,
        broadcast_buffers: bool = True,
        bucket_cap_mb: float = 25,
        elastic: bool = False,
        **kwargs: Any,
    ) -> None:
        model = _module_behind(params) if model is None else model
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            raise ArgumentError(
                "a sharded optimizer takes the place of DistributedDataParallel; give it the bare model"
            )
        if not 0 < bucket_cap_mb < 2**40:
            raise ArgumentError(f"bucket_cap_mb must be above 0 and finite, but is {bucket_cap_mb}")
        if process_group is None and not dist.is_initialized() and is_any_growing():
            raise ArgumentError(
                "this process has an elastic optimizer, which keeps the job's address for processes that join; "
                "give that one a parameter group for each part of the model"
            )
        super().__init__(params, *args, **kwargs)
        model = _module_holding(self.param_groups) if model is None else model
        self._model = lambda: None
        if model is not None:
            self._model = weakref.ref(model)
        self._broadcasts_buffers = broadcast_buffers
        ranks = Ranks(process_group, elastic)
        self._replica = Replica(ranks, self.param_groups, self._rule_of, int(bucket_cap_mb * 2**20))
        self._close = weakref.finalize(self, self._replica.close)
        with self._closing_on_error():
            # In a job that is running, the others are in `admit`.
            briefing = ranks.tell(None) if ranks.can_grow else None
            self._was_admitted, self._arrival = briefing is not None, None
            if briefing is not None:
                self._arrival = _admission.Arrival(briefing)
                self._advance(self._arrival)
                return
            self._adopt("the constructor", self.param_groups, [*model.parameters()] if model is not None else [])
            self._broadcast_buffers(_modules_of(model))
        self._in_model = self._parameters_in(_modules_of(model))

    @property
    def group(self) -> Group:
        """The ranks at present. With `elastic=True`, make your own collectives on it through `retrying`."""
        return self._replica.ranks.group

    @property
    def rank(self) -> int:
        """This process's number. With `elastic=True`, any call that all ranks make may change it."""
        return self.group.rank

    @property
    def size(self) -> int:
        """The number of ranks, which changes likewise."""
        return self.group.size

    @property
    def steps(self) -> int:
        """How often the job has called `step`. A load does not change it."""
        return self._replica.steps

    @property
    def was_admitted(self) -> bool:
        """Whether this process joined a job that was running, and so must not load a checkpoint."""
        return self._was_admitted

    @_eager
    def admit(self, *objects: _admission.Stateful) -> bool:
        """Takes in the processes that wait to join the job, and returns whether there were any. Every rank calls it.

        They get the weights, buffers, state, hyperparameters and `steps` in their constructors. If a newcomer calls
        this before its first step, that ends the call in which it was admitted, and loads the states that the
        members' `objects` had then, such as a scheduler and a `GradScaler`.
        """
        ranks = self._replica.ranks
        self._replica.expect_open()
        if not ranks.is_elastic:
            raise Error("only an optimizer that was made with elastic=True can admit a process")
        if not ranks.can_grow:
            raise Error(
                "this optimizer's ranks are those of a torch process group, which no process can join; "
                "to admit processes, make it with no process_group, and before or without init_process_group"
            )
        with torch.no_grad():
            return self._end_arrival(objects) or _admission.admit(self._setup(), objects)

    def _setup(self) -> _admission.Setup:
        kind = next(it.__name__ for it in (ShardedAdamW, ShardedAdam, ShardedSGD) if isinstance(self, it))
        self._replica.groups = self.param_groups
        return _admission.Setup(f"a {kind}", self._replica, self._model())

    def _advance(self, arrival: _admission.Arrival) -> None:
        with torch.no_grad():
            arrival.advance(self._setup())
        self._mark_state()
        self._in_model = self._parameters_in(_modules_of(self._model()))

    def _end_arrival(self, objects: Sequence[_admission.Stateful] = ()) -> bool:
        """Returns whether this is a newcomer's first call."""
        arrival, self._arrival = self._arrival, None
        if arrival is not None:
            with self._closing_on_error(), torch.no_grad():
                arrival.end(self._setup().replica, objects)
        return arrival is not None

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """Elastic ranks then go on without this one."""
        try:
            yield
        except BaseException:
            self._close()
            raise

    def _adopt(self, call: str, groups: list[dict[str, Any]], others: list[torch.Tensor]) -> None:
        replica = self._current()
        replica.adopt(call)
        given = {id(it): it for it in [*(it for group in groups for it in group["params"]), *others]}
        frozen = [it for key, it in given.items() if key not in replica.slots]
        replica.ranks.agree(call, {"the parameters that are not trained": [(it.shape, it.dtype) for it in frozen]})
        replica.ranks.broadcast(frozen)
        self._mark_state()

    def _mark_state(self) -> None:
        """Torch's checkpointing would take a step to fill a state that is empty."""
        self.state.update({it: {} for group in self.param_groups for it in group["params"]})

    def _current(self) -> Replica:
        if self._arrival is not None:
            self._end_arrival()
        self._replica.groups = self.param_groups
        return self._replica

    def _parameters_in(self, modules: list[torch.nn.Module]) -> set[int]:
        return self._replica.slots.keys() & [id(it) for module in modules for it in module._parameters.values()]

    def _broadcast_buffers(self, modules: list[torch.nn.Module]) -> None:
        if self._broadcasts_buffers and any(module._buffers for module in modules):
            self._replica.ranks.broadcast(modules[0].buffers())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Every rank calls it, and starts from rank 0's values of the new parameters."""
        super().add_param_group(param_group)
        if not hasattr(self, "_replica"):
            return
        if self._arrival is not None and self._arrival.is_under_way:
            with self._closing_on_error():
                self._advance(self._arrival)
        else:
            self._adopt("add_param_group", self.param_groups[-1:], [])

    @_eager
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Averages the ranks' gradients, and updates the weights on all. Every rank calls it."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        replica = self._current()
        replica.expect_open()
        if not self.state or any(self.state.values()):
            raise Error("a sharded optimizer keeps nothing in its `state`; change that with load_state_dict")
        modules = _modules_of(self._model())
        if modules and (lost := self._in_model - self._parameters_in(modules)):
            raise Error(
                f"{replica.slots[lost.pop()].name} is no longer the model's, as after load_state_dict(assign=True); "
                "replace parameters before making the optimizer"
            )
        scale = getattr(self, "grad_scale", None)
        with torch.no_grad():
            replica.step(1.0 if scale is None else 1.0 / float(scale), bool(getattr(self, "found_inf", False)))
            self._broadcast_buffers(modules)
        return loss

    @_eager
    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in `torch.optim`. It is needed between two steps."""
        for parameter in (it for group in self.param_groups for it in group["params"]):
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.detach_().zero_()
        self._replica.drop_sums()
        self._replica.notice()

    @_eager
    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
    ) -> torch.Tensor:
        """As `torch.nn.utils.clip_grad_norm_` on the averaged gradients. Every rank calls it, just before `step`."""
        if not (float(max_norm) >= 0 and float(norm_type) > 0):
            raise ArgumentError(f"max_norm must be at least 0 and norm_type above 0, not {max_norm} and {norm_type}")
        with torch.no_grad():
            norm = self._current().clip(float(max_norm), float(norm_type), error_if_nonfinite)
        first = self.param_groups[0]["params"][0] if self.param_groups[0]["params"] else torch.empty(0)
        return torch.tensor(norm, dtype=torch.promote_types(first.dtype, torch.float32), device=first.device)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """A backward pass in here sends nothing. Accumulation is right without it too."""
        before, self._replica.is_syncing = self._replica.is_syncing, False
        try:
            yield
        finally:
            self._replica.is_syncing = before

    def state_dict(self) -> dict[str, Any]:
        """The whole state, on the CPU, as `torch.optim` gives it. Every rank calls it."""
        with torch.no_grad():
            states = _state_dicts.gather(self._current())
        parameters = [it for group in self.param_groups for it in group["params"]]
        kept = self.state
        self.state = {it: states[id(it)] for it in parameters if states.get(id(it))}
        try:
            return dict(super().state_dict())
        finally:
            self.state = kept

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what `torch.optim` or any number of ranks have saved. Every rank calls it, with the same."""
        if self._arrival is not None:
            raise Error("this process has the state of the job that it joined; skip the load if optimizer.was_admitted")
        replica, groups = self._current(), state_dict["param_groups"]
        replica.expect_open()
        sizes, own_sizes = ([len(group["params"]) for group in it] for it in (groups, self.param_groups))
        if sizes != own_sizes:
            raise ArgumentError(f"the state has groups of {sizes} parameters, but this optimizer has {own_sizes}")
        try:
            rules = [self._rule_of(group) for group in groups]
        except KeyError as error:
            raise ArgumentError(f"the state is that of another kind of optimizer: it has no {error}") from None
        keys, states = (key for group in groups for key in group["params"]), {}
        for key, (name, parameter, _) in zip(keys, members_of(self.param_groups), strict=True):
            state = {name: value for name, value in state_dict["state"].get(key, {}).items() if value is not None}
            _state_dicts.check(name, parameter, state, self._state_names)
            states[id(parameter)] = state
        facts = [(sorted(state), int(state.get("step", 0))) for state in states.values()]
        replica.ranks.agree("load_state_dict", {"the state that they were given": (rules, facts)})
        # Torch would round the state to the parameters' dtypes, and copy all of it to their devices.
        super().load_state_dict({"param_groups": groups, "state": {}})
        self._mark_state()
        with torch.no_grad():
            _state_dicts.scatter(self._current(), states)

    def __getstate__(self) -> NoReturn:
        raise TypeError("a sharded optimizer cannot be pickled or copied; call its state_dict on every rank")


class ShardedAdam(_Sharded, torch.optim.Adam):
    """`torch.optim.Adam` over all ranks, for a model that is not wrapped. See `ShardedAdamW`."""

    _rule_of = staticmethod(_adam_rule)
    _state_names = ("step", "exp_avg", "exp_avg_sq")


class ShardedAdamW(_Sharded, torch.optim.AdamW):
    """`torch.optim.AdamW` over all ranks, for a model that is not wrapped. Each rank keeps a share of the state.

    It takes torch's arguments, and these:
        model: The module whose buffers and other parameters follow rank 0's. By default it is the one whose
            `parameters()` or `named_parameters()` is given, or else the smallest that has all of `params`.
        process_group: The ranks. By default they are torch's default group, or else the launcher's job.
        broadcast_buffers: Whether every rank takes rank 0's buffers, at the start and in each step.
        bucket_cap_mb: How many MiB of gradients travel together.
        elastic: Whether training goes on when ranks are lost. Each rank then keeps a second share of the state.
    """

    _rule_of = staticmethod(_adam_rule)
    _state_names = ("step", "exp_avg", "exp_avg_sq")


class ShardedSGD(_Sharded, torch.optim.SGD):
    """`torch.optim.SGD` over all ranks, for a model that is not wrapped. See `ShardedAdamW`."""

    _rule_of = staticmethod(_sgd_rule)
    _state_names = ("momentum_buffer",)
