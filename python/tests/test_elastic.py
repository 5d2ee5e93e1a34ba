"""Groups that lose ranks and gain them."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import tensorverbs
from conftest import LIMIT, die, environments, first_life, run


def total(group, value):
    values = np.full(3, value, np.int64)
    group.all_reduce(values)
    return int(values[0])


def test_the_survivors_shrink_a_failed_group(link):
    def body(rank):
        group = tensorverbs.join()
        if rank == 0:
            die()
        with pytest.raises(tensorverbs.Error) as failure:
            group.barrier()
        assert pickle.loads(pickle.dumps(failure.value)).args == failure.value.args
        smaller = group.shrink()
        assert (smaller.rank, smaller.size, group.latest().size, group.size) == (rank - 1, 2, 2, 3)
        assert total(smaller, rank) == 3
        with pytest.raises(tensorverbs.SettingError, match="elastic"):
            smaller.grow()

    run(body, 3, victim=0, link=link)


def test_a_retried_function_runs_again_even_if_it_wraps_the_error():
    def body(rank):
        sizes = []

        def work(group):
            sizes.append(group.size)
            if rank == 1:
                die()
            try:
                return total(group, rank + 1)
            except tensorverbs.Error as error:
                raise KeyError("wrapped") from error

        assert tensorverbs.join().retrying(work) == 4
        assert sizes == [3, 2]

    run(body, 3, victim=1)


def test_what_no_loss_has_caused_is_raised_and_not_retried():
    def body(rank):
        group, runs = tensorverbs.join(), []
        with pytest.raises(ZeroDivisionError):
            group.retrying(lambda it: runs.append(it) or 1 / 0)
        assert group.retrying(lambda it: total(it, 1)) == 2
        with pytest.raises(tensorverbs.MismatchError):
            group.retrying(lambda it: runs.append(it) or it.all_reduce(np.ones(rank + 1)))
        assert len(runs) == 2

    run(body)


def test_the_others_go_on_without_a_rank_that_is_interrupted():
    def body(rank):
        group = tensorverbs.join()
        if rank < 2:
            return group.retrying(lambda it: total(it, 1))
        # A shell starts its background jobs with SIGINT ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            group.retrying(lambda _: signal.raise_signal(signal.SIGINT))

    assert run(body, 3) == [2, 2, None]


def test_a_rank_that_comes_too_late_is_excluded():
    has_shrunk = multiprocessing.get_context("fork").Barrier(3)

    def body(rank):
        group = tensorverbs.join()
        if rank == 2:
            has_shrunk.wait(LIMIT)
            with pytest.raises(tensorverbs.ExcludedError):
                group.shrink()
        else:
            assert group.with_timeout(1).shrink().size == 2
            has_shrunk.wait(LIMIT)
        has_shrunk.wait(LIMIT)

    run(body, 3)


def test_a_restarted_rank_0_is_admitted():
    def doomed():
        group = tensorverbs.join(elastic=True)
        group.retrying(lambda _: die())

    def body(rank):
        if rank == 0:
            first_life(doomed)
        group = tensorverbs.join(elastic=True)
        if rank > 0:
            group.retrying(tensorverbs.Group.barrier)
            while group.grow() is None:
                pass
        return group.retrying(lambda it: (it.rank, total(it, 1)))

    assert run(body, 3) == [(2, 3), (0, 3), (1, 3)]


def test_rank_0_leaves_and_comes_back_while_it_has_its_old_handle():
    def body(rank):
        first = group = tensorverbs.join(elastic=True)
        if rank == 0:
            first.leave()
            group = tensorverbs.join(elastic=True)
            assert group.node.peer != first.node.peer
        else:
            while group.grow() is None:
                pass
        return group.retrying(lambda it: (it.rank, total(it, 1)))

    assert run(body) == [(1, 2), (0, 2)]


class SlowStore(dict):
    """Holds the door's thread in a call, in which that needs the GIL again."""

    def __init__(self):
        self.is_entered, self.is_released = threading.Event(), threading.Event()

    set = dict.__setitem__

    def get(self, key):
        if threading.current_thread() is not threading.main_thread():
            self.is_entered.set()
            self.is_released.wait()
        return super().get(key)


def test_a_group_is_dropped_while_its_door_is_in_the_store():
    def body(_):
        for is_stuck in (False, True):
            store = SlowStore()
            group = tensorverbs.join(rank=0, size=1, store=store, elastic=True)
            assert store.is_entered.wait(LIMIT)
            if not is_stuck:
                store.is_released.set()
            del group
            store.is_released.set()

    run(body, 1)


def test_a_program_exits_while_its_door_is_stuck_in_the_store():
    program = """
import tensorverbs, test_elastic
store = test_elastic.SlowStore()
group = tensorverbs.join(rank=0, size=1, store=store, elastic=True)
store.is_entered.wait()
raise SystemExit(7)
"""
    settings = {"env": os.environ | environments(1)[0], "cwd": os.path.dirname(__file__), "timeout": LIMIT}
    assert subprocess.run([sys.executable, "-c", program], check=False, **settings).returncode == 7
