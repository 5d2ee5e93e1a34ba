"""Awaiting an operation under asyncio."""

import asyncio
import itertools
import weakref
from typing import TypeVar

from . import _native

T = TypeVar("T")


class _Sleepers:
    """The tasks of one loop that await an operation."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.wakeups = _native.Wakeups()
        self.tokens = itertools.count()
        self.futures: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.wakeups.fileno(), self._wake)

    def _wake(self) -> None:
        for token in self.wakeups.take():
            future = self.futures.get(token)
            if future is not None and not future.done():
                future.set_result(None)


_sleepers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Sleepers] = weakref.WeakKeyDictionary()


async def result_of(operation: "_native.Operation[T]") -> T:
    loop = asyncio.get_running_loop()
    sleepers = _sleepers.get(loop) or _sleepers.setdefault(loop, _Sleepers(loop))
    token = next(sleepers.tokens)
    try:
        while not operation._wake(sleepers.wakeups, token):
            sleepers.futures[token] = loop.create_future()
            await sleepers.futures[token]
    finally:
        sleepers.futures.pop(token, None)
    return operation.wait()
