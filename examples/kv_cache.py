"""Prefill to decode: KV-cache pages go layer by layer into the decoder's slots, and one request is cancelled.

    tensorverbs launch --ranks 2 -- python examples/kv_cache.py

Rank 0 decodes and rank 1 prefills. The caches could as well be torch tensors on a GPU.
"""

import pickle
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import tensorverbs

LAYERS, SLOTS, PAGE_BYTES = 3, 8, 32 << 10
Cache: TypeAlias = npt.NDArray[np.uint8]


def content(request: int, layer: int) -> int:
    """Stands in for the keys and values that the model works out."""
    return 10 * request + layer


def decode(group: tensorverbs.Group, cache: Cache) -> None:
    node, prefiller, slots = group.node, group.peer(1), [5, 2, 7]
    with node.export(cache, writable=True, shared=True) as export:
        # The first request's client hangs up after one layer. Both requests get the same slots.
        for request, layers in [(1, 1), (2, LAYERS)]:
            with export.grant() as grant:
                node.notify(prefiller, pickle.dumps((grant.descriptor, slots))).wait()
                for _ in range(layers):
                    assert node.next_notice().wait()[1][0] == request
            # No more of this request's bytes can land, so its slots may have a new user.
        group.barrier()
    assert all((cache[layer, slots] == content(2, layer)).all() for layer in range(LAYERS))
    print(f"slots {slots} hold the second request's pages, and nothing of the first")


def send(remote: tensorverbs.Remote, slots: list[int], request: int, cache: Cache, layers: range) -> None:
    """Computes these layers into the first slots of `cache`. Each travels while the next is computed."""
    writes = []
    for layer in layers:
        cache[layer, : len(slots)] = content(request, layer)
        start = layer * SLOTS * PAGE_BYTES
        pieces = [(start + page * PAGE_BYTES, start + slot * PAGE_BYTES, PAGE_BYTES) for page, slot in enumerate(slots)]
        writes.append(remote.write(pieces, cache, notify=bytes([request, layer])))
    for write in writes:
        write.wait()


def prefill(group: tensorverbs.Group, cache: Cache) -> None:
    def next_request() -> tuple[tensorverbs.Remote, list[int]]:
        descriptor, slots = pickle.loads(group.node.next_notice().wait()[1])
        return group.node.open(descriptor).wait(), slots

    first = next_request()
    send(*first, 1, cache, range(1))
    send(*next_request(), 2, cache, range(LAYERS))
    try:
        # The rest of the first request comes late, when its slots have a new user.
        send(*first, 1, cache, range(1, LAYERS))
    except tensorverbs.WithdrawnError:
        group.barrier()
    else:
        raise AssertionError("a late write was accepted")


if __name__ == "__main__":
    job = tensorverbs.join()
    (decode, prefill)[job.rank](job, np.asarray(job.node.zeros([LAYERS, SLOTS, PAGE_BYTES], "u8")))
