"""The two classes through which PyTorch takes a backend that is written in Python."""

import contextlib
import secrets
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from .._errors import ArgumentError, Error
from .._native import Group, join
from ._calls import Calls
from ._dynamo import never_compiled
from ._joining import group_for, join_through
from ._short_forms import with_short_form
from ._work import Work, failure

# Before this release a subclass of `Backend` cannot say that its work has ended.
HAS_PYTHON_BACKENDS = torch.__version__ >= (2, 16)


def create(options: Any) -> Calls:
    try:
        if getattr(options, "enable_reconfigure", False):
            return Reconfigurable(options)
        group = group_for(options)
    except Error as error:
        raise failure(error) from error
    return Backend(group) if HAS_PYTHON_BACKENDS else ProcessGroup(group, options.store)


@never_compiled
class Backend(Calls, c10d.Backend):
    def __init__(self, group: Group) -> None:
        c10d.Backend.__init__(self, group.rank, group.size)
        self._adopt(group)
        self._options = c10d.Backend.Options(self.getBackendName(), timedelta(seconds=group.timeout))

    @property
    def options(self) -> Any:
        return self._options

    @property
    def supports_splitting(self) -> bool:
        return True

    def supports_tensor_alloc(self, _device: torch.device) -> bool:
        return True

    def split(self, _store: dist.Store, ranks: list[int], options: Any) -> "Backend | None":
        if self.group.rank not in ranks:
            return None
        try:
            return Backend(self.group.with_timeout(options._timeout.total_seconds()).subgroup(ranks))
        except Error as error:
            raise failure(error) from error

    @property
    def supports_shrinking(self) -> bool:
        return True

    def shrink(self, ranks_to_exclude: list[int], _flags: int = 0, options: Any = None) -> "Backend":
        """Torch ends this backend afterwards. A subgroup needs only its members, even if this group has failed."""
        group = self.group if options is None else self.group.with_timeout(options._timeout.total_seconds())
        try:
            return Backend(group.subgroup(sorted(set(range(group.size)).difference(ranks_to_exclude))))
        except Error as error:
            raise failure(error) from error

    def eager_connect_single_device(self, _device: torch.device) -> None:
        """Ranks connect on first use."""

    def perform_nocolor_split(self, _device: torch.device) -> None:
        """A subgroup needs only its members."""


class _Abilities:
    """What torch asks of the backend under a process group."""

    supports_splitting = False
    supports_coalescing = False
    supports_time_estimate = False

    def __init__(self, group: "ProcessGroup") -> None:
        self._group = group

    def supports_tensor_alloc(self, _device: torch.device) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)


@never_compiled
class ProcessGroup(Calls, dist.ProcessGroup):
    _name = _description = ""

    broadcast = with_short_form(Calls.broadcast, c10d.BroadcastOptions, "tensor root")
    allreduce = with_short_form(Calls.allreduce, c10d.AllreduceOptions, "tensor op")
    reduce = with_short_form(Calls.reduce, c10d.ReduceOptions, "tensor root op")
    allgather = with_short_form(Calls.allgather, c10d.AllgatherOptions, "output_tensors input_tensor")
    gather = with_short_form(Calls.gather, c10d.GatherOptions, "output_tensors input_tensor root")
    scatter = with_short_form(Calls.scatter, c10d.ScatterOptions, "output_tensor input_tensors root")
    reduce_scatter = with_short_form(Calls.reduce_scatter, c10d.ReduceScatterOptions, "output input op")
    alltoall_base = with_short_form(
        Calls.alltoall_base, c10d.AllToAllOptions, "output input output_split_sizes input_split_sizes"
    )
    barrier = with_short_form(Calls.barrier, c10d.BarrierOptions, "")

    def __init__(self, group: Group, store: dist.Store) -> None:
        dist.ProcessGroup.__init__(self, group.rank, group.size)
        self._adopt(group)
        self._store = store
        _mend_all_gather_out()

    def get_group_store(self) -> dist.Store:
        return self._store

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description

    @property
    def _device_types(self) -> list[torch.device]:
        # While it makes the group, torch asks each of these for a backend of its own kind.
        if self not in dist.distributed_c10d._world.pg_map:
            return []
        return [torch.device("cpu")] + [torch.device("cuda")] * torch.cuda.is_available()

    def _get_backend(self, _device: torch.device) -> _Abilities:
        return _Abilities(self)


@never_compiled
class Reconfigurable(ProcessGroup):
    """For `enable_reconfigure=True`. A `Backend` in Python cannot change its rank and size, and this class can."""

    supports_reconfigure = True

    def __init__(self, options: Any) -> None:
        # Torch expects no meeting before the first `reconfigure`, since the other ranks may be running already.
        super().__init__(join(rank=0, size=1, timeout=options.timeout.total_seconds()), options.store)
        self._place: tuple[int, int] = options.group_rank, options.group_size
        self._handle, self._timeout = secrets.token_hex(16), options.timeout.total_seconds()
        self._end_last()

    def getRank(self) -> int:
        return self._place[0]

    def getSize(self) -> int:
        return self._place[1]

    def get_reconfigure_handle(self) -> str:
        return self._handle

    def _end_last(self) -> None:
        if self._group is not None:
            self._group.abort("the process group awaits reconfiguration")

    def reconfigure(self, options: Any) -> Work:
        handles = options.handles if isinstance(options.handles, list) else sorted(options.handles)
        if len(set(handles)) != len(handles) or self._handle not in handles:
            raise failure(ArgumentError("the handles must all differ, and this process's must be among them"))
        place, store = (handles.index(self._handle), len(handles)), dist.PrefixStore(str(options.uuid), self._store)
        timeout = self._timeout if options.timeout is None else options.timeout.total_seconds()
        self._end_last()
        try:
            group = join_through(store, *place, timeout).with_timeout(self._timeout)
        except Error as error:
            raise failure(error) from error
        # The old group's failure is what has brought the program here.
        with contextlib.suppress(dist.DistBackendError):
            self.shutdown()
        self._adopt(group)
        self._place = place
        return Work(None, [], self._completers)


_kernels: list[torch.library.Library] = []


def _mend_all_gather_out() -> None:
    """The C++ of this functional collective, which compiled code calls, passes a Python group over."""
    if _kernels:
        return
    original = {
        key: torch.library.get_kernel("_c10d_functional::all_gather_into_tensor_out", key) for key in ("CPU", "CUDA")
    }

    def kernel_for(key: str) -> Any:
        def kernel(keys: Any, input: torch.Tensor, size: int, group: Any, *, out: torch.Tensor) -> torch.Tensor:
            resolved = c10d._resolve_process_group(group) if isinstance(group, str) else group
            if not isinstance(resolved, ProcessGroup):
                return original[key].call_boxed(keys, input, size, group, out=out)
            c10d._register_work(out, resolved.all_gather_single(out, input))
            return out

        return kernel

    _kernels.append(torch.library.Library("_c10d_functional", "IMPL"))
    for key in original:
        _kernels[0].impl("all_gather_into_tensor_out", kernel_for(key), key, with_keyset=True)
