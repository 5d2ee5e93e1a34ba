"""A started call, as PyTorch wants it."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._errors import Error
from .._native import Operation, _count_interrupts, _interrupts
from ._buckets import mark_bucket
from ._completers import Completers
from ._dynamo import never_compiled


def failure(error: Error) -> Exception:
    # Programs tell a timeout from other failures by that word.
    source = "a timeout in tensorverbs" if isinstance(error, TimeoutError) else "tensorverbs"
    # The notes have the report on every rank, and torch's C++ passes on only the message.
    lines = [f"{source}: {error}", *getattr(error, "__notes__", ())]
    converted: Exception = dist.DistBackendError("\n".join(lines))
    return converted


def _is_called_by_autograd() -> bool:
    """Whether C++ in a backward pass has called the caller, and no Python hook. A device's thread has no more frames."""
    frame = sys._getframe(1).f_back
    return frame is None or frame.f_code is torch.autograd.graph._engine_run_backward.__code__


def _unwrap(future: torch.Future) -> Any:
    value = future.value()
    if isinstance(value, BaseException):
        raise value
    return value


@never_compiled
class Work(dist.Work):
    _future: torch.Future | None = None
    _lane: object = None

    def __init__(self, operation: "Operation[Any] | None", tensors: list[torch.Tensor], completers: Completers) -> None:
        super().__init__()
        self._operation = operation
        self._tensors = tensors
        self._completers = completers

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._operation is not None:
            try:
                self._operation.wait(timeout.total_seconds() if timeout and timeout.days >= 0 else None)
            except Error as error:
                raise failure(error) from error
        return True

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        return self._ends_within(0)

    def _ends_within(self, seconds: float) -> bool:
        return self._operation is None or self._operation.done(seconds)

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self.wait()
        except RuntimeError as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors

    def get_future(self) -> torch.Future:
        if self._future is None:
            if torch._C._current_graph_task_id() != -1:
                if _is_called_by_autograd():
                    mark_bucket(self._tensors)
                else:
                    self._completers.expect_calls()
            devices = list({tensor.device for tensor in self._tensors if tensor.is_cuda})
            outcome: torch.Future = torch.futures.Future(devices=devices)
            # `set_exception` crashes DDP up to torch 2.15, so an error travels as the value.
            self._future = outcome.then(_unwrap)
            interrupts = _interrupts()
            if self.is_completed():
                self._complete(outcome, interrupts)
            else:
                if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                    _count_interrupts()
                self._completers.submit(lambda: self._complete(outcome, interrupts), self._lane)
        return self._future

    def _complete(self, outcome: torch.Future, interrupts: int) -> None:
        value: object
        try:
            while not self._ends_within(0.1):
                # A thread that waits for a future, as in DDP's backward pass, runs no signal handler.
                if _interrupts() != interrupts:
                    raise dist.DistBackendError("tensorverbs: the wait for a call was interrupted")
            value = self.result()
        except Exception as error:  # noqa: BLE001  Otherwise the future would never end.
            value = error
        # Callbacks get the device that is current now, and a new thread's is the first.
        device = next((tensor.device for tensor in self._tensors if tensor.is_cuda), None)
        with torch.cuda.device(device) if device else contextlib.nullcontext():
            outcome.set_result(value)


@never_compiled
class Transfer(Work):
    """A send or a receive. They end in any order, so each has a lane of its own."""

    def __init__(
        self, operation: "Operation[Any]", tensors: list[torch.Tensor], completers: Completers, is_receive: bool
    ) -> None:
        super().__init__(operation, tensors, completers)
        self._lane, self.is_receive = id(self), is_receive

    def abandon(self) -> None:
        """For a group that is closing. A send goes on, unless a thread would have to wait for it."""
        if self._operation is not None and (self.is_receive or self._future is not None):
            self._operation.cancel()

    def source_rank(self) -> int:
        self.wait()
        assert self._operation is not None
        rank: int = self._operation.wait()
        return rank

    _source_rank = source_rank


@never_compiled
class Steps(Work):
    """Several calls, and then `finish`. That runs once, whether or not anyone waits."""

    def __init__(
        self,
        steps: Sequence[Work],
        tensors: list[torch.Tensor],
        completers: Completers,
        finish: Callable[[], object] | None = None,
    ) -> None:
        super().__init__(None, tensors, completers)
        self._steps, self._finish, self._finishing = steps, finish, threading.Lock()
        self._lane = id(self) if any(step._lane for step in steps) else None

    def finish_unattended(self) -> "Steps":
        self._completers.submit(self._try_to_finish, self._lane)
        return self

    def _try_to_finish(self) -> None:
        try:
            self.wait()
        except dist.DistBackendError:
            pass  # Whoever waits gets the same error.

    def wait(self, timeout: timedelta | None = None) -> bool:
        for step in self._steps:
            step.wait(timeout)
        with self._finishing:
            if self._finish is not None:
                self._finish()
                self._finish = None
        return True

    def _ends_within(self, seconds: float) -> bool:
        if not all(step._ends_within(seconds) for step in self._steps):
            return False
        self._try_to_finish()
        return True

    def source_rank(self) -> int:
        self.wait()
        rank: int = self._steps[0].source_rank()
        return rank

    _source_rank = source_rank
