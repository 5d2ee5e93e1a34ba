"""Hands the library's log to `logging`, on a thread of its own."""

import atexit
import contextlib
import logging
import os
import select
import sys
import threading

from . import _native

_CAPACITY = 1 << 20
_TRACE = 5
_LEVELS = {"ERROR": logging.ERROR, "WARN": logging.WARNING, "INFO": logging.INFO, "DEBUG": logging.DEBUG}

_logger = logging.getLogger("tensorverbs")


class _Reader:
    """The end of one process's queue of events."""

    def __init__(self) -> None:
        self.pipe = _native._open_log(_CAPACITY)
        self.turn = threading.Lock()
        threading.Thread(target=self._follow, name="tensorverbs-log", daemon=True).start()

    def _follow(self) -> None:
        events = select.poll()
        events.register(self.pipe, select.POLLIN)
        while events.poll() == [(self.pipe, select.POLLIN)]:
            with self.turn:
                self._drain()

    def _drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            # One read empties the pipe, so it ends with a whole event.
            for event in os.read(self.pipe, _CAPACITY).split(b"\0")[:-1]:
                level, _, text = event.decode(errors="replace").partition(" ")
                _emit(_LEVELS.get(level, _TRACE), text.strip())
        if dropped := _native._dropped_events():
            _emit(logging.WARNING, f"{dropped} events were dropped, because they came faster than they were logged")

    def finish(self) -> None:
        # The turn is kept: a thread that is ended while it writes to a stream would abort the interpreter.
        if self.turn.acquire(timeout=2):
            self._drain()


def _emit(level: int, text: str) -> None:
    # A filter or a handler that raises must not end the log.
    with contextlib.suppress(Exception):
        if _logger.hasHandlers():
            _logger.log(level, "%s", text)
        elif _logger.isEnabledFor(level):
            # The handler of last resort would show only warnings.
            sys.stderr.write(f"tensorverbs: {logging.getLevelName(level)} {text}\n")


_reader: _Reader | None = None
_starting = threading.Lock()


def start() -> None:
    """Starts this process's log, unless it has one."""
    global _reader
    with _starting:
        if _reader is None:
            # TENSORVERBS_LOG has chosen the events already, and the root's level would hide some.
            if _logger.level == logging.NOTSET:
                _logger.setLevel(_TRACE)
            _reader = _Reader()


@atexit.register
def _finish() -> None:
    if _reader is not None:
        _reader.finish()


def _forget_parent() -> None:
    global _reader, _starting
    _reader, _starting = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_parent)
