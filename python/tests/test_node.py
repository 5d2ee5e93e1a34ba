"""Sends, exports, batches and publishing between two nodes."""

import asyncio
import functools
import gc
import inspect
import pickle
import threading
import weakref

import numpy as np
import pytest
import tensorverbs
from conftest import free_port, run
from numpy.testing import assert_array_equal as assert_equal
from tensorverbs import Node

COUNTS = [0, 1, 1000, 1_000_003]


def between_nodes(test):
    """Gives the test two nodes on each link. They are in a process of their own, since other tests fork this one."""

    @functools.wraps(test)
    def forked(link):
        run(lambda _: test(Node(link=link), Node(link=link)), 1, timeout=20)

    forked.__signature__ = inspect.signature(lambda link: None)
    return forked


def values(count):
    return np.arange(count, dtype=np.float32)


def address_of(array):
    return array.__array_interface__["data"][0]


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_two_processes_meet_at_an_address(link):
    port = free_port()

    def body(rank):
        # The group only says when the server listens, and when the client is done.
        group = tensorverbs.join()
        with Node(listen=f" 127.0.0.1:{port}\n" if rank == 0 else False) as node:
            group.barrier()
            if rank == 0:
                peer, cache = node.accept().wait(), np.zeros(COUNTS[-1], "f")
                with node.export(cache, writable=True) as export:
                    node.notify(peer, pickle.dumps(export.descriptor))
                    assert node.next_notice().wait() == (peer, b"written")
                    assert_equal(cache, values(cache.size))
                    group.barrier()
                node.publish("model", {"w": cache}, copy=False)
                node.send(peer, "x", cache).wait()
            else:
                peer = node.connect(("127.0.0.1", port)).wait()
                assert (peer.address, node.peer.address, node.peers()) == (("127.0.0.1", port), None, [peer])
                remote, local = node.open(pickle.loads(node.next_notice().wait()[1])).wait(), values(COUNTS[-1])
                remote.write([(0, 0, local.nbytes)], local, notify=b"written").wait()
                group.barrier()
                assert_equal(node.latest(peer, "model").wait().fetch("w").wait(), local)
                assert_equal(node.recv(peer, "x").wait(), local)
            report = node.report(peer)
            assert report["link"] == link and report["bytes_sent"] >= 4 * COUNTS[-1]
            group.barrier()

    run(body, link=link)


@between_nodes
def test_each_form_of_receive(one, other):
    for count in COUNTS:
        sent = values(count)
        sending = [one.send(other.peer, (7, "x"), sent) for _ in range(4)]
        assert_equal(other.recv(one.peer, (7, "x")).wait(), sent)
        got = np.zeros_like(sent)
        assert other.recv_into(one.peer, (7, "x"), got).wait() is None
        assert_equal(got, sent)
        peer, got = other.recv_any((7, "x")).wait()
        assert peer == one.peer
        assert_equal(got, sent)
        got = np.zeros_like(sent)
        assert other.recv_any_into((7, "x"), OnlyDlpack(got)).wait() == one.peer
        assert_equal(got, sent)
        assert [it.wait() for it in sending] == [None] * 4


@between_nodes
def test_dtypes_and_shapes_arrive(one, other):
    for dtype in ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8"]:
        for shape in [(), (0, 2), (2, 3, 4)]:
            sent = np.arange(1, np.prod(shape) + 1).astype(dtype).reshape(shape)
            for given in (sent, OnlyDlpack(sent)):
                one.send(other.peer, "x", given)
                got = other.recv(one.peer, "x").wait()
                assert (got.shape, got.nbytes) == (shape, sent.nbytes)
                assert_equal(np.asarray(got), sent, strict=True)
                assert_equal(np.from_dlpack(got), sent, strict=True)


@between_nodes
def test_views_of_a_tensor_share_its_memory_and_keep_it(one, other):
    tensor = one.zeros([2, 3], "i32")
    buffer, dlpack = np.asarray(tensor), np.from_dlpack(tensor)
    assert address_of(buffer) == address_of(dlpack)
    buffer[:] = 5
    del tensor, buffer
    later = [one.zeros([2, 3], "i32") for _ in range(4)]
    assert (dlpack == 5).all() and not np.any(later)
    with pytest.raises(BufferError, match="use DLPack"):
        memoryview(one.zeros([2], "bf16"))


@between_nodes
def test_an_array_is_kept_until_its_send_ends_and_no_longer(one, other):
    sent = values(COUNTS[-1])
    alive, sending = weakref.ref(sent), one.send(other.peer, "x", sent)
    del sent
    gc.collect()
    assert_equal(other.recv(one.peer, "x").wait(), values(COUNTS[-1]))
    sending.wait()
    assert sending.done() and alive() is None


@between_nodes
def test_await(one, other):
    async def main():
        async def receive(step):
            return await other.recv(one.peer, (step, "x"))

        receiving = asyncio.gather(*map(receive, range(20)))
        await asyncio.sleep(0.01)
        for step in reversed(range(20)):
            await one.send(other.peer, (step, "x"), values(step * 5000))
        for step, got in enumerate(await receiving):
            assert_equal(got, values(step * 5000))

        notice = other.next_notice()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(notice, 0.01)
        await one.notify(other.peer, b"late")
        assert (
            await asyncio.gather(asyncio.wait_for(notice, 20), asyncio.wait_for(notice, 20))
            == [(one.peer, b"late")] * 2
        )
        with pytest.raises(tensorverbs.TimeoutError):
            await other.with_timeout(0.01).recv(one.peer, "never")

    asyncio.run(main())


@between_nodes
def test_a_timed_wait_leaves_the_call_running_and_cancel_ends_it(one, other):
    first, second = other.recv(one.peer, "x"), other.recv(one.peer, "y")
    with pytest.raises(tensorverbs.TimeoutError):
        first.wait(0.01)
    assert not first.done()
    one.send(other.peer, "x", values(3))
    assert first.wait() is first.wait()
    second.cancel()
    with pytest.raises(tensorverbs.AbortedError):
        second.wait()


@between_nodes
def test_export_and_fetch(one, other):
    for count in COUNTS:
        export = one.export(values(count))
        descriptor = tensorverbs.Descriptor.from_bytes(export.descriptor.to_bytes())
        assert descriptor == export.descriptor and descriptor.owner == one.peer
        assert_equal(other.fetch(descriptor).wait(), values(count))
        assert export.released().wait() is None
        with pytest.raises(tensorverbs.ArgumentError, match="once"):
            export.withdraw()

        with one.export(live := values(count), shared=True) as export:
            for _ in range(2):
                live += 1
                other.fetch_into(export.descriptor, got := np.zeros(count, "f")).wait()
                assert_equal(got, live)
        with pytest.raises(tensorverbs.WithdrawnError):
            other.fetch(export.descriptor).wait()
    with pytest.raises(tensorverbs.TimeoutError):
        one.export(values(1), expires_in=0.05).released().wait()


@between_nodes
def test_an_export_that_ends_in_the_background_frees_its_array_with_no_further_call(one, other):
    for _ in range(2):
        array, freed = values(1000), threading.Event()
        weakref.finalize(array, freed.set)
        one.export(array, expires_in=0.2).released()
        del array
        assert freed.wait(10)


@between_nodes
def test_a_failed_lease_is_raised_by_its_with_block_unless_that_has_an_exception(one, other):
    for expected in (tensorverbs.TimeoutError, ZeroDivisionError):
        with pytest.raises(expected), one.export(values(1), expires_in=0.01):
            with pytest.raises(tensorverbs.TimeoutError):
                one.with_timeout(0.05).recv(other.peer, "later than the expiry").wait()
            if expected is ZeroDivisionError:
                raise ZeroDivisionError


@between_nodes
def test_batches(one, other):
    for page in [16, 1 << 18]:
        for cache in [np.zeros((4, page), "u1"), np.asarray(one.zeros([4, page], "u8"))]:
            local = np.repeat(np.array([[1], [2]], "u1"), page, axis=1)
            export = one.export(cache, writable=True)
            with other.open(export.descriptor).wait() as remote:
                assert (remote.owner, remote.shape, remote.dtype) == (one.peer, (4, page), "u8")
                pieces = np.array([[0, 3 * page, page], [page, page, page]])
                remote.write(pieces, local, notify=b"request 17").wait()
                assert one.next_notice().wait() == (other.peer, b"request 17")
                assert_equal(cache, np.repeat([[0], [2], [0], [1]], page, axis=1))

                remote.read(((at * page, (1 + 2 * at) * page, page) for at in range(2)), local).wait()
                assert_equal(local, cache[1::2])
                rows = np.array([(0, 3 * page, page), (page, page, page)])
                for pieces in (rows, rows.astype("u8"), rows.astype("i4"), np.asfortranarray(rows)):
                    local.fill(9)
                    remote.read(pieces, local).wait()
                    assert_equal(local, cache[3::-2])
                with pytest.raises(tensorverbs.ArgumentError):
                    remote.write([(0, 0, page), (0, 4 * page, 1)], local).wait()
                assert not cache[0].any()
                for pieces in ([(0, -1, 1)], np.array([(0, -1, 1)]), np.zeros((3, 2), "i8"), np.zeros((1, 3))):
                    with pytest.raises(tensorverbs.ArgumentError, match="a piece is"):
                        remote.read(pieces, local)
            with pytest.raises(tensorverbs.ArgumentError, match="released"):
                remote.read([], local)


@between_nodes
def test_what_is_read_only_is_never_written(one, other):
    frozen = np.frombuffer(b"abcd", "u1")
    with pytest.raises(tensorverbs.ArgumentError, match="read-only"):
        one.export(frozen, writable=True)
    with pytest.raises(tensorverbs.ArgumentError, match="read-only"):
        one.recv_into(other.peer, "x", frozen).wait()
    export = one.export(kept := np.zeros(4, "u1"))
    with other.open(export.descriptor).wait() as remote:
        assert not remote.is_writable
        with pytest.raises(tensorverbs.ArgumentError):
            remote.write([(0, 0, 4)], frozen).wait()
        with pytest.raises(tensorverbs.ArgumentError, match="read-only"):
            remote.read([(0, 0, 4)], frozen).wait()
    assert not kept.any() and frozen.tobytes() == b"abcd"


@between_nodes
def test_a_version_does_not_change_with_its_arrays(one, other):
    coming = other.latest(one.peer, "policy")
    arrays = {"w": values(COUNTS[-1]), "b": np.asarray(one.zeros([2, 2], "i64"))}
    assert one.publish("policy", arrays, {"step": "700"}) == 1
    for array in arrays.values():
        array += 1
    version = coming.wait()
    assert (version.number, version.metadata) == (1, {"step": "700"})
    assert list(version.tensors.items()) == [("w", ("f32", (COUNTS[-1],))), ("b", ("i64", (2, 2)))]
    got = version.fetch_all().wait()
    assert list(got) == ["w", "b"]
    assert_equal(got["w"], values(COUNTS[-1]))
    assert not np.any(got["b"])
    with pytest.raises(tensorverbs.ArgumentError, match="bias"):
        version.fetch("bias").wait()

    coming = version.next()
    assert one.publish("policy", arrays) == 2
    with pytest.raises(tensorverbs.WithdrawnError):
        version.fetch("w").wait()
    coming.wait().fetch_into("w", got := np.zeros(COUNTS[-1], "f")).wait()
    assert_equal(got, arrays["w"])
    assert_equal(coming.wait().fetch_many(["b"]).wait()["b"], arrays["b"])


@between_nodes
def test_publishing_with_no_copy_keeps_the_array_until_it_is_withdrawn(one, other):
    array = values(COUNTS[-1])
    alive = weakref.ref(array)
    one.publish("policy", {"w": array}, copy=False)
    del array
    assert_equal(other.latest(one.peer, "policy").wait().fetch("w").wait(), alive())
    assert other.check(one.peer, 20).wait() == "alive"
    one.unpublish("policy")
    assert other.check(one.peer, 20).wait() == "alive"
    assert alive() is None


def test_a_mapped_tensor_is_read_only_and_outlives_its_publisher():
    def body(_):
        with Node() as one:
            one.publish("policy", {"w": values(1000)}, mappable=True)
            mapped = Node().latest(one.peer, "policy").wait().map("w").wait()
        assert_equal(mapped, values(1000))
        assert not np.asarray(mapped).flags.writeable

    run(body, 1, link="shm")


@between_nodes
def test_a_peer_can_be_pickled(one, other):
    peer = pickle.loads(pickle.dumps(one.peer))
    assert {peer: 1} == {one.peer: 1} and peer != other.peer
    assert other.check(peer, 20).wait() == "alive"
    one.close()
    assert other.check(peer, 1).wait() == "unreachable"


@between_nodes
def test_failures_can_be_told_apart(one, other):
    sending = one.send(other.peer, "x", values(3))
    with pytest.raises(tensorverbs.MismatchError):
        other.recv_into(one.peer, "x", values(4)).wait()
    with pytest.raises(tensorverbs.MismatchError):
        sending.wait()
    with pytest.raises(tensorverbs.LayoutError):
        one.send(other.peer, "x", OnlyDlpack(values(4)[::2]))
    with pytest.raises(tensorverbs.OutOfMemoryError):
        one.zeros([1 << 43], "u8")
    with Node() as gone:
        address = gone.peer.address
    with pytest.raises(tensorverbs.ConnectError):
        one.connect(address).wait()

    receiving = other.recv(one.peer, (3, "x"))
    other.abort_step(3, "out of data")
    with pytest.raises(tensorverbs.AbortedError, match="out of data"):
        receiving.wait()
    receiving = other.recv(one.peer, "y")
    one.close()
    with pytest.raises(tensorverbs.PeerLostError):
        receiving.wait()


@between_nodes
def test_closing_reports_a_send_that_nobody_waited_for(one, other):
    one.with_timeout(0.05).send(other.peer, "x", values(3))
    with pytest.raises(tensorverbs.TimeoutError, match='"x"'):
        one.close()


@between_nodes
def test_an_exception_in_a_with_block_reaches_the_peer(one, other):
    one.connect(other.peer.address).wait()
    receiving = other.recv(one.peer, "y")
    with pytest.raises(ZeroDivisionError), one:
        one.send(other.peer, "x", values(3))
        raise ZeroDivisionError
    with pytest.raises(tensorverbs.AbortedError, match="ZeroDivisionError"):
        receiving.wait()


def test_bad_arguments_are_named():
    def body(_):
        node = Node()
        for error, words, call in [
            (tensorverbs.SettingError, "listen is", lambda: Node(listen="127.0.0.1")),
            (tensorverbs.SettingError, "cannot listen", lambda: Node(listen=node.peer.address)),
            (tensorverbs.SettingError, "shm", lambda: Node(link="pigeon")),
            (ValueError, "0 or more", lambda: Node(timeout=-1)),
            (TypeError, "an address is", lambda: node.connect(29700)),
            (TypeError, "a key is", lambda: node.recv(node.peer, 5)),
            (tensorverbs.ArgumentError, "one of .*f32", lambda: node.zeros([1], "float32")),
            (tensorverbs.ArgumentError, "peer", lambda: tensorverbs.Peer.from_bytes(b"?")),
            (tensorverbs.ArgumentError, "descriptor", lambda: tensorverbs.Descriptor.from_bytes(b"?")),
        ]:
            with pytest.raises(error, match=words):
                call()

    run(body, 1)


@between_nodes
def test_leaving_a_grant_refuses_its_late_writes_and_no_others(a, b):
    cache, own = np.zeros([2, COUNTS[-1]], "u1"), np.ones([2, COUNTS[-1]], "u1")
    first, second = [(0, 0, COUNTS[-1])], [(COUNTS[-1],) * 3]

    async def cancelled(export):
        with pytest.raises(KeyError):
            async with export.grant() as grant:
                remote = await b.open(grant.descriptor)
                await remote.write(first, own)
                raise KeyError
        return remote

    with a.export(cache, writable=True, shared=True) as export, export.grant() as other:
        remote = asyncio.run(cancelled(export))
        assert cache[0].all()
        cache[0] = 0
        with pytest.raises(tensorverbs.WithdrawnError):
            remote.write(first, own).wait()
        b.open(other.descriptor).wait().write(second, own).wait()
    assert not cache[0].any() and cache[1].all()
    with pytest.raises(tensorverbs.ArgumentError, match="shared"):
        a.export(own).grant()
