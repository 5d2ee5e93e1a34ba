"""PyTorch's ways to train, each beside one process that has the whole batch."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import checkpoint
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch_jobs import DEVICE, assert_equal, assert_same_weights, batch, job, network, noise, train, trained_alone


def mesh(*shape):
    torch.cuda.set_device(0) if DEVICE == "cuda" else None
    return init_device_mesh(DEVICE, shape, mesh_dim_names=("outer", "inner")[: len(shape)])


def is_in_pool(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(it, 16) for it in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return "memfd" in line


@pytest.mark.parametrize(
    "options", [{}, {"gradient_as_bucket_view": True, "static_graph": True}, {"find_unused_parameters": True}]
)
def test_ddp(options, link):
    def body(rank):
        model = DistributedDataParallel(network(seed=rank), bucket_cap_mb=0.1, **options)
        assert_same_weights(train(model, lambda step: batch(step, rank), 6), trained_alone(range(3), 6))

    job(body, 3, link=link)


@pytest.mark.skipif(DEVICE != "cpu" or torch.__version__ < (2, 13), reason="torch cannot move such a storage")
def test_ddps_buckets_move_into_the_pool():
    def body(rank):
        model = DistributedDataParallel(network(), gradient_as_bucket_view=True)
        train(model, lambda step: batch(step, rank), 5)
        return is_in_pool(next(model.parameters()).grad)

    assert job(body) == [True, True]


def test_ddps_hooks_whose_callbacks_make_calls():
    def body(rank):
        model = DistributedDataParallel(network(), bucket_cap_mb=0.1)
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        assert_same_weights(train(model, lambda step: batch(step, rank)), trained_alone(range(2)), 1e-3)

        model = DistributedDataParallel(network())
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=16, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        assert_same_weights(train(model, lambda step: batch(step, rank), 6), trained_alone(range(2), 6), 1e-2)

    job(body)


def test_callbacks_make_their_calls_before_the_next_bucket():
    def body(rank):
        torch.manual_seed(0)
        layers = torch.nn.Sequential(*[torch.nn.Linear(160, 160) for _ in range(8)])
        model, sums = DistributedDataParallel(layers, bucket_cap_mb=0.09), []
        model.register_comm_hook(powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=4), powerSGD_hook.powerSGD_hook)
        for step in range(12):
            model.zero_grad()
            model(batch(step, rank)).square().mean().backward()
            sums.append([it.grad.sum().item() for it in model.parameters()])
        return sums

    first, second = job(body)
    assert first == second


def test_a_hook_may_reduce_a_bucket_in_slices():
    def hook(_, bucket):
        whole = bucket.buffer().div_(2)
        futures = [dist.all_reduce(half, async_op=True).get_future() for half in whole.chunk(2)]
        done = torch.futures.Future(devices=[whole.device] if whole.is_cuda else [])
        torch.futures.collect_all(futures).then(lambda _: done.set_result(whole))
        return done

    def body(rank):
        model = DistributedDataParallel(network())
        model.register_comm_hook(None, hook)
        assert_same_weights(train(model, lambda step: batch(step, rank)), trained_alone(range(2)))

    job(body)


def test_ddp_with_sparse_gradients_and_zero():
    def body(rank):
        torch.manual_seed(0)
        table = DistributedDataParallel(torch.nn.Embedding(6, 3, sparse=True))
        table(torch.tensor([rank, 4])).sum().backward()
        assert_equal(table.module.weight.grad.to_dense()[:, 0], torch.tensor([0.5, 0.5, 0, 0, 1, 0]))

        model = DistributedDataParallel(network())
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
        for step in range(4):
            optimizer.zero_grad()
            model(batch(step, rank)).square().mean().backward()
            optimizer.step()
        assert_same_weights(model, trained_alone(range(2)))

    job(body)


@pytest.mark.parametrize("shape", [(2,), (2, 2)])
@pytest.mark.parametrize("is_tuned", [False, True])
def test_fsdp2_and_hsdp(shape, is_tuned):
    size = 2 ** len(shape)

    def body(rank):
        model, ranks = network(), mesh(*shape)
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=ranks)
            if is_tuned:
                module.set_allocate_memory_from_process_group_for_comm(True)
                module.set_gradient_divide_factor(float(size))
        assert_same_weights(train(model, lambda step: batch(step, rank)), trained_alone(range(size)))
        assert DEVICE != "cpu" or is_in_pool(model[0].weight.grad.to_local())

    job(body, size)


def test_dtensor_and_tensor_parallelism():
    def body(rank):
        ranks, whole = mesh(3), noise((7, 50), 0)
        tensor = distribute_tensor(whole, ranks, [Shard(0)])
        assert_equal(tensor.redistribute(ranks, [Shard(1)]).redistribute(ranks, [Replicate()]).to_local(), whole)
        assert_equal((tensor.t() @ tensor).full_tensor(), whole.t() @ whole)

    def parallel(rank):
        model = parallelize_module(network(), mesh(2), {"0": ColwiseParallel(), "2": RowwiseParallel()})
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
        for step in range(4):
            optimizer.zero_grad()
            model(batch(step, 0)).square().mean().backward()
            optimizer.step()
        assert_same_weights(model, trained_alone([0]))

    job(body, 3)
    job(parallel)


def test_a_pipeline():
    def body(rank):
        def loss(output, _):
            return output.square().mean()

        model, alone = network()[2 * rank : 2 * rank + 2], network()
        schedule = Schedule1F1B(PipelineStage(model, rank, 2, torch.device(DEVICE)), 4, loss)
        schedule.step(batch(0, 0)) if rank == 0 else schedule.step(target=torch.zeros(4))
        loss(alone(batch(0, 0)), None).backward()
        for own, expected in zip(model.parameters(), alone[2 * rank : 2 * rank + 2].parameters(), strict=True):
            torch.testing.assert_close(own.grad, expected.grad)

    job(body)


def test_distributed_checkpoints(tmp_path):
    def sharded(seed, size):
        return fully_shard(network(seed), mesh=mesh(size))

    def save(rank):
        saving = checkpoint.async_save(sharded(1, 3).state_dict(), checkpoint_id=tmp_path)
        saving.result()

    def load(rank):
        model = sharded(2, 2)
        checkpoint.load(model.state_dict(), checkpoint_id=tmp_path)
        assert_same_weights(model, network(1), 0)

    job(save, 3)
    job(load)


def test_functional_collectives_eager_and_compiled():
    def calls(tensor):
        world = dist.group.WORLD
        gathered = functional.all_gather_tensor(functional.all_reduce(tensor, "sum", world), 0, world)
        swapped = functional.all_to_all_single(gathered * 2, None, None, world)
        return functional.reduce_scatter_tensor(swapped, "avg", 0, world) + 0

    def body(rank):
        total = noise((4, 3), 0) + noise((4, 3), 1)
        for function in (calls, torch.compile(calls, backend="aot_eager", fullgraph=True)):
            assert_equal(function(noise((4, 3), rank)), 2 * total)

        out, name = torch.empty(8, 3), dist.group.WORLD.group_name
        torch.ops._c10d_functional.all_gather_into_tensor_out(noise((4, 3), rank), 2, name, out=out)
        assert_equal(functional.wait_tensor(out), torch.cat([noise((4, 3), it) for it in range(2)]))

        pending = functional.all_reduce(noise((4, 3), rank), "sum", dist.group.WORLD)
        dist.all_reduce(pending)
        assert_equal(pending + 0, 2 * total)

        model = DistributedDataParallel(network())
        train(torch.compile(model, backend="aot_eager"), lambda step: batch(step, rank))
        assert_same_weights(model, trained_alone(range(2)))

    job(body)


@pytest.mark.skipif(torch.__version__ < (2, 16), reason="older releases let only their own backends split")
def test_a_split():
    def body(rank):
        half = dist.group.WORLD.split_group([rank % 2, rank % 2 + 2])
        dist.all_reduce(value := torch.tensor([float(rank)]), group=half)
        assert value.item() == 2 * (rank % 2) + 2

    job(body, 4)
