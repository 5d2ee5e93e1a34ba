"""The collectives of a group, on NumPy arrays."""

import array
import asyncio
import os
import signal
import threading

import numpy as np
import pytest
import tensorverbs
from conftest import run
from numpy.testing import assert_array_equal as assert_equal

SIZE = 3
COUNTS = [1, 1000, 300_001]


def in_group(body, size=SIZE, **settings):
    """Runs `body(group, rank)` on each rank."""

    def rank_of(rank):
        group = tensorverbs.join()
        value = body(group, rank)
        group.leave()
        return value

    return run(rank_of, size, **settings)


def values(rank, count, dtype=np.float32):
    return ((np.arange(count) * 7 + rank * 13) % 101).astype(dtype)


def total(count):
    return sum(values(rank, count) for rank in range(SIZE))


def blocking(call, *arguments, **keywords):
    assert call(*arguments, **keywords) is None


def waiting(call, *arguments, **keywords):
    operation = call(*arguments, **keywords, async_op=True)
    assert operation.wait() is None and operation.done()


def awaiting(call, *arguments, **keywords):
    async def main():
        assert await call(*arguments, **keywords, async_op=True) is None

    asyncio.run(main())


def check_collectives(group, rank, do, counts, parts):
    whole = sum(counts)
    own = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
    joined = np.concatenate([values(other, count) for other, count in enumerate(counts)])
    do(group.barrier)

    do(group.broadcast, got := values(rank, whole), root=1)
    assert_equal(got, values(1, whole))
    do(group.all_reduce, got := values(rank, whole))
    assert_equal(got, total(whole))
    do(group.reduce, got := values(rank, whole), root=2)
    if rank == 2:
        assert_equal(got, total(whole))

    do(group.reduce_scatter, given := values(rank, whole), got := np.zeros(counts[rank], "f"), parts=parts)
    assert_equal(got, total(whole)[own])
    assert_equal(given, values(rank, whole))
    do(group.reduce_scatter, given, given[own], parts=parts)
    assert_equal(given[own], total(whole)[own])

    do(group.all_gather, values(rank, counts[rank]), got := np.zeros(whole, "f"), parts=parts)
    assert_equal(got, joined)
    got = np.zeros(whole, "f")
    got[own] = joined[own]
    do(group.all_gather, got[own], got, parts=parts)
    assert_equal(got, joined)

    do(group.gather, joined[own], got := np.zeros(whole, "f") if rank == 1 else None, root=1, parts=parts)
    if rank == 1:
        assert_equal(got, joined)
    do(group.scatter, joined if rank == 2 else None, got := np.zeros(counts[rank], "f"), root=2, parts=parts)
    assert_equal(got, joined[own])

    got = np.zeros(SIZE * counts[rank], "f")
    do(group.all_to_all, values(rank, whole), got, send_parts=parts, receive_parts=parts and [counts[rank]] * SIZE)
    assert_equal(got, np.concatenate([values(other, whole)[own] for other in range(SIZE)]))


@pytest.mark.parametrize("do", [blocking, waiting, awaiting])
def test_every_collective_in_even_and_uneven_parts(link, do):
    def body(group, rank):
        assert (group.rank, group.size) == (rank, SIZE)
        for count in COUNTS:
            check_collectives(group, rank, do, [count] * SIZE, None)
            check_collectives(group, rank, do, [count + 2, 0, count], [count + 2, 0, count])
        assert set(group.links().values()) == {link}

    in_group(body, link=link)


def test_a_list_stands_for_its_arrays_end_to_end(link):
    def body(group, rank):
        for count in COUNTS:
            counts = [count + other for other in range(SIZE)]
            group.all_reduce(got := [values(rank, it) for it in (count, 0, 5, count)])
            assert_equal(np.concatenate(got), np.concatenate([total(it) for it in (count, 5, count)]))
            group.broadcast(got := (values(rank, count), values(rank, 3)))
            assert_equal(np.concatenate(got), np.concatenate([values(0, count), values(0, 3)]))
            group.all_gather(values(rank, counts[rank]), got := [np.zeros(it, "f") for it in counts])
            assert_equal(np.concatenate(got), np.concatenate([values(*it) for it in enumerate(counts)]))
            group.reduce_scatter([values(rank, it) for it in counts], got := np.zeros(counts[rank], "f"))
            assert_equal(got, total(counts[rank]))
            got = [np.zeros(counts[rank], "f") for _ in counts]
            group.all_to_all([values(rank, it) for it in counts], got)
            assert_equal(got, [values(other, counts[rank]) for other in range(SIZE)])

    in_group(body, link=link)


def test_each_op_and_dtype():
    ops = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}
    bits = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}

    def body(group, rank):
        for dtype in ["i1", "u1", "i4", "i8", "f2", "f4", "f8"]:
            each = [values(other, 50, dtype) % 5 for other in range(SIZE)]
            for op, function in (ops if dtype[0] == "f" else ops | bits).items():
                group.all_reduce(got := each[rank].copy(), op)
                assert_equal(got, function.reduce(each), f"{op} of {dtype}")
        group.all_reduce(got := np.array([3.0 * rank]), op="avg")
        assert got == 3

    in_group(body)


def test_arrays_of_every_kind(link):
    class OnlyDlpack:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    def body(group, rank):
        group.all_reduce(scalar := np.array(rank + 1.0))
        assert scalar == 6
        group.all_reduce(np.zeros((0, 3)))
        group.all_reduce(numbers := array.array("i", [rank, 1]))
        assert list(numbers) == [3, 3]
        group.broadcast(text := bytearray(b"rank %d" % rank), root=2)
        assert text == b"rank 2"
        group.all_gather(b"%d" % rank, text := bytearray(SIZE))
        assert text == b"012"
        for count in COUNTS:
            group.all_reduce(OnlyDlpack(got := values(rank, count)))
            assert_equal(got, total(count))
            pooled = group.node.copy_of(values(rank, count))
            group.all_reduce(pooled)
            group.all_reduce(np.asarray(pooled))
            assert_equal(np.from_dlpack(pooled), SIZE * total(count))

    in_group(body, link=link)


def test_a_refused_array_leaves_the_group_alive():
    def body(group, rank):
        for strided in [np.ones(8)[::2], np.ones((2, 3)).T]:
            with pytest.raises(tensorverbs.LayoutError, match="contiguous"):
                group.all_reduce(strided)
        with pytest.raises(tensorverbs.ArgumentError, match="format"):
            group.all_reduce(np.ones(2, ">f4"))
        with pytest.raises(tensorverbs.ArgumentError, match="must be sum"):
            group.all_reduce(np.ones(2), op="mean")
        with pytest.raises(TypeError, match="is no array"):
            group.all_reduce([1.0, 2.0])
        group.all_reduce(got := np.ones(2))
        assert_equal(got, [SIZE, SIZE])

    in_group(body)


def test_a_read_only_array_is_never_written():
    def body(group, rank):
        frozen = np.ones(4)
        frozen.flags.writeable = False
        group.all_gather(frozen, got := np.zeros(4 * SIZE))
        assert got.all()
        with pytest.raises(tensorverbs.ArgumentError, match="read-only"):
            group.all_reduce(frozen)
        group.broadcast(frozen if rank == 0 else got[:4], 0)
        assert_equal(frozen, np.ones(4))

    in_group(body)


def test_subgroups_and_splits(link):
    def body(group, rank):
        if rank != 1:
            pair = group.subgroup([2, 0])
            pair.all_gather(np.array([rank]), got := np.zeros(2, int))
            assert (pair.rank, list(got), pair.node.peer) == ([2, 0].index(rank), [2, 0], group.node.peer)
        half = group.split(None if rank == 0 else 7)
        assert (half is None) == (rank == 0)
        if half:
            half.all_reduce(got := np.array([rank]))
            assert got == 3
        group.barrier()

    in_group(body, link=link)


def test_send_and_receive_by_rank_and_through_the_node(link):
    def body(group, rank):
        after, before, count = (rank + 1) % SIZE, (rank - 1) % SIZE, COUNTS[-1]
        sending = [group.send(values(rank + tag, count), after, tag) for tag in (1, 2)]
        got = np.zeros(count, "f")
        assert group.recv(got, before, tag=2).wait() == before
        assert_equal(got, values(before + 2, count))
        assert group.recv(got, tag=1).wait() == before
        assert_equal(got, values(before + 1, count))
        sending.append(group.node.send(group.peer(after), "x", values(rank, 3)))
        assert_equal(group.node.recv(group.peer(before), "x").wait(), values(before, 3))
        assert [it.wait() for it in sending] == [None] * 3
        group.barrier()

    in_group(body, link=link)


def test_a_blocked_call_lets_other_threads_run():
    def body(group, rank):
        if rank == 0:
            # Rank 1 comes only once this thread has run.
            threading.Timer(0.2, lambda: group.send(b"!", 1).wait()).start()
        else:
            group.recv(bytearray(1), 0).wait()
        group.all_reduce(got := np.ones(1))
        assert got == 2

    in_group(body, 2, timeout=20)


def test_a_mismatch(link):
    def body(group, rank):
        with pytest.raises(tensorverbs.Error) as caught:
            group.all_reduce(np.ones(4 + rank))
        return caught.type

    assert tensorverbs.MismatchError in in_group(body, 2, link=link)


def test_a_dead_rank_is_named(link):
    def body(group, rank):
        group.barrier()
        group.send(b"!", 1).wait() if rank == 0 else group.recv(bytearray(1), 0).wait()
        if rank == 1:
            group.node.next_notice().wait()
            os.kill(os.getpid(), signal.SIGKILL)
        group.node.notify(group.peer(1), b"die")
        with pytest.raises(tensorverbs.PeerLostError) as caught:
            group.all_reduce(np.ones(4))
        assert caught.value.rank == 1 and isinstance(caught.value, ConnectionError)

    in_group(body, 2, victim=1, link=link)


def test_a_late_rank_is_named():
    def body(group, rank):
        if rank == 0:
            with pytest.raises(tensorverbs.TimeoutError) as caught:
                group.barrier(timeout=0.2)
            assert caught.value.rank == 1 and isinstance(caught.value, TimeoutError)
            group.node.notify(group.peer(1), b"over")
            group.node.next_notice().wait()
        else:
            group.node.next_notice().wait()
            group.node.notify(group.peer(0), b"seen")

    in_group(body, 2)


def test_an_abort_gives_its_reason():
    def body(group, rank):
        if rank == 0:
            group.node.next_notice().wait()
            group.abort("the loss is NaN")
            group.node.next_notice().wait()
        else:
            waiting = group.barrier(async_op=True)
            group.node.notify(group.peer(0), b"begun").wait()
            with pytest.raises(tensorverbs.AbortedError, match="the loss is NaN"):
                waiting.wait()
            group.node.notify(group.peer(0), b"seen")

    in_group(body, 2)


def test_a_join_that_fails():
    def body(_):
        with pytest.raises(tensorverbs.JoinError):
            tensorverbs.join(rank=0, size=2, master=("127.0.0.1", int(os.environ["MASTER_PORT"])), timeout=0.2)
        os.environ["RANK"] = "first"
        with pytest.raises(tensorverbs.SettingError, match="RANK"):
            tensorverbs.join()

    run(body, 1)
