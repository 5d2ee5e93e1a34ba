"""What a program may do with its tensors while calls have them."""

import gc
import time
import weakref

import numpy as np
import pytest
import tensorverbs
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from conftest import run
from torch_jobs import assert_equal, job


def test_a_call_keeps_the_memory_that_a_tensor_gives_up():
    def body(rank):
        tensor = torch.ones(1 << 20)
        storage = weakref.ref(tensor.untyped_storage())
        if rank == 1:
            dist.recv(torch.empty(1), 0)
        work = dist.all_reduce(tensor, async_op=True)
        tensor.data = torch.zeros(1)
        if rank == 0:
            assert storage() is not None
            dist.send(torch.ones(1), 1)
        work.wait()

    job(body)


def test_a_publication_keeps_the_weights_of_a_model_that_is_converted():
    def body(_):
        one, other, model = tensorverbs.Node(), tensorverbs.Node(), torch.nn.Linear(64, 64)
        model.weight.data.fill_(1)
        one.publish("model", dict(model.named_parameters()), copy=False)
        model.half()
        model.in_its_place = [torch.full((64, 64), 7.0) for _ in range(8)]
        assert (np.asarray(other.latest(one.peer, "model").wait().fetch("weight").wait()) == 1).all()

    run(body, 1)


def test_a_view_of_a_functional_collectives_result():
    def body(_):
        view = functional.all_reduce(torch.ones(4, 4), "sum", dist.group.WORLD)[1:]
        dist.all_reduce(view)
        assert_equal(view + 0, torch.full((3, 4), 4.0))

    job(body)


@pytest.mark.parametrize("count", [4, 100_000])
@pytest.mark.parametrize("step", [1, 2])
def test_a_started_call_reads_what_the_one_before_has_written(count, step):
    def body(rank):
        whole, gathered = torch.full((2 * count,), rank + 1.0), torch.empty(2 * count // step)
        parts = list(whole.chunk(2))
        time.sleep(0.2 * rank)
        works = [dist.reduce_scatter_tensor(parts[rank], whole, async_op=True)]
        works.append(dist.all_gather_into_tensor(gathered, parts[rank][::step], async_op=True))
        works.append(dist.all_gather(parts, parts[rank], async_op=True))
        for work in works:
            work.wait()
        assert (whole == 3).all() and (gathered == 3).all()

    job(body)


def test_a_failed_operation_does_not_keep_the_frame_that_waited():
    def wait_in_vain(node):
        local, operation = np.zeros(10), node.recv(node.peer, "never sent")
        operation.cancel()
        for _ in range(2):
            with pytest.raises(tensorverbs.AbortedError):
                operation.wait()
        return weakref.ref(local)

    def body(_):
        local = wait_in_vain(tensorverbs.Node())
        gc.collect()
        assert local() is None

    run(body, 1)
