"""The threads that complete futures, and so run the program's callbacks."""

import collections
import threading
from collections.abc import Callable, Hashable

_IDLE_SECONDS = 5.0


class Completers:
    """Runs the jobs of each lane in order, so that callbacks make their calls in one order on every rank.

    A callback may start a call and wait for its future, as PowerSGD's does. So what a lane's thread
    submits goes to another lane.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._lanes: dict[Hashable, tuple[collections.deque[tuple[Callable[[], object], bool]], threading.Thread]] = {}
        self._own = threading.local()
        self._is_closed = False
        # The jobs for collectives that have not returned.
        self._unfinished = 0
        self.may_make_calls = False
        """Whether those jobs may make calls that must come before another thread's next."""

    def expect_calls(self) -> None:
        self.may_make_calls = True

    def await_calls(self) -> None:
        """Gives a hook's callbacks the place that NCCL does, which runs them at once: before the next hook's call."""
        if not hasattr(self._own, "lane"):
            with self._changed:
                self._changed.wait_for(lambda: not self._unfinished)
                self.may_make_calls = False

    def submit(self, job: Callable[[], object], lane: Hashable = None) -> None:
        is_counted, lane = lane is None, (lane, getattr(self._own, "lane", None))
        with self._changed:
            if not self._is_closed:
                if lane not in self._lanes:
                    thread = threading.Thread(target=self._serve, args=(lane,), name="tensorverbs", daemon=True)
                    thread.start()
                    self._lanes[lane] = (collections.deque(), thread)
                self._lanes[lane][0].append((job, is_counted))
                self._unfinished += is_counted
                self._changed.notify_all()
                return
        job()

    def _serve(self, lane: Hashable) -> None:
        self._own.lane = lane
        while self._run_next(lane):
            pass

    def _run_next(self, lane: Hashable) -> bool:
        with self._changed:
            jobs = self._lanes[lane][0]
            self._changed.wait_for(lambda: jobs or self._is_closed, _IDLE_SECONDS)
            if not jobs:
                del self._lanes[lane]
                return False
            job, is_counted = jobs.popleft()
        try:
            job()
        finally:
            with self._changed:
                self._unfinished -= is_counted
                self._changed.notify_all()
        return True

    def close(self) -> None:
        """Waits for the jobs, whose calls must have ended. A thread inside torch would abort the exit."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            threads = [thread for _, thread in self._lanes.values()]
        if not hasattr(self._own, "lane"):
            for thread in threads:
                thread.join()
