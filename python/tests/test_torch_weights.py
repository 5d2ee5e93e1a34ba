"""Weights between jobs, as modules and DTensors."""

import os

import pytest
import tensorverbs
import torch
import torch.distributed as dist
from conftest import free_port, run
from tensorverbs.torch import WeightPublisher, WeightShard, WeightSubscriber
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch_jobs import DEVICE, assert_equal, job, noise

PLAN = {"up": ColwiseParallel(), "down": RowwiseParallel(), "gate": ColwiseParallel(), "head": ColwiseParallel()}


def model(seed):
    """No length divides evenly, and `gate` leaves some ranks nothing."""
    torch.manual_seed(seed)
    layers = {"embed": nn.Embedding(13, 7), "up": nn.Linear(7, 11), "down": nn.Linear(11, 7), "gate": nn.Linear(7, 1)}
    module = nn.ModuleDict(layers | {"norm": nn.BatchNorm1d(7), "head": nn.Linear(7, 13, bias=False)})
    module.norm.num_batches_tracked += seed
    return nn.Sequential(module).to(DEVICE)


def assert_state(module, expected):
    for (name, actual), wanted in zip(module.state_dict().items(), expected.state_dict().values(), strict=True):
        assert_equal({name: actual.full_tensor() if isinstance(actual, DTensor) else actual}, {name: wanted})


def test_fsdp2_in_f32_updates_tensor_parallel_ranks_in_bf16(link):
    address, ports = ("127.0.0.1", free_port()), [free_port(), free_port()]

    def train(mesh):
        publisher = WeightPublisher("policy", listen=address)
        for step in (1, 2):
            assert publisher.publish(fully_shard(model(step), mesh=mesh)) == step
            assert publisher.wait_for_readers(3) == 3
            dist.barrier()

    def serve(mesh):
        own = model(0).bfloat16()
        parallelize_module(own[0], mesh, PLAN)
        subscriber = WeightSubscriber("policy", address)
        for step in (1, 2):
            assert subscriber.update(own.state_dict()) == step
            assert_state(own, model(step).bfloat16())
        return subscriber

    def body(rank):
        everyone, is_reader = tensorverbs.join(), rank >= 2
        size = 3 if is_reader else 2
        os.environ["MASTER_PORT"] = str(ports[is_reader])
        dist.init_process_group(
            "gloo" if DEVICE == "cpu" else "tensorverbs", rank=rank - 2 * is_reader, world_size=size
        )
        counted_until_dropped = (serve if is_reader else train)(init_device_mesh(DEVICE, (size,)))
        everyone.barrier()
        del counted_until_dropped

    run(body, 5, link=link)


def test_two_dimensional_meshes_on_either_side():
    def sharded(seed, mesh):
        module = model(seed)
        parallelize_module(module[0], mesh["tp"], PLAN)
        return fully_shard(module, mesh=mesh["dp"])

    def body(rank):
        mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp", "tp"))
        publisher, trained = WeightPublisher("policy"), sharded(1, mesh)
        assert isinstance(trained[0].up.weight.placements[0], _StridedShard)
        publisher.publish(trained)
        plain, alike = model(0), sharded(0, mesh)
        WeightSubscriber("policy", publisher.address, alone=True).update(plain)
        assert_state(plain, model(1))
        WeightSubscriber("policy", publisher.address, process_group=mesh["tp"].get_group()).update(alike)
        assert_state(alike, model(1))

        # With no shard after it, a strided shard is several boxes.
        ways = [(Shard(0), Shard(1)), (Replicate(), Shard(1)), (Shard(1), Shard(1)), (Replicate(), Replicate())]
        ways += [(_StridedShard(dim, split_factor=2), Replicate()) for dim in (0, 1)]
        wholes = [noise((8, 12), seed) for seed in range(len(ways))]

        def placed(tensors, ways):
            pairs = enumerate(zip(tensors, ways, strict=True))
            return {str(at): distribute_tensor(it.clone(), mesh, way, src_data_rank=None) for at, (it, way) in pairs}

        publisher.publish(placed(wholes, ways))
        targets = placed(map(torch.zeros_like, wholes), ways[::-1])
        WeightSubscriber("policy", publisher.address).update(targets)
        for actual, wanted in zip(targets.values(), placed(wholes, ways[::-1]).values(), strict=True):
            assert_equal(actual.to_local(), wanted.to_local())
        with pytest.raises(tensorverbs.ArgumentError, match="'sum' is placed as Partial"):
            publisher.publish({"sum": DTensor.from_local(wholes[0], mesh, [Replicate(), Partial()])})
        dist.barrier()

    job(body, 4)


def test_tied_weights_travel_once():
    def body(_):
        def tied(seed):
            module = nn.ModuleDict({"embed": nn.Embedding(1024, 256), "head": nn.Linear(256, 1024, bias=False)})
            module.embed.weight = module.head.weight = nn.Parameter(noise((1024, 256), seed))
            return module

        publisher = WeightPublisher("policy")
        publisher.publish(trained := tied(1))
        apart = {name: torch.zeros_like(it) for name, it in trained.state_dict().items()}
        for weights in (tied(0).state_dict(), apart):
            subscriber = WeightSubscriber("policy", publisher.address)
            subscriber.update(weights)
            assert_equal(weights, trained.state_dict())
            received = subscriber.node.report(publisher.node.peer)["bytes_received"]
            assert 1 <= received / trained.head.weight.nbytes < 1.05

    run(body, 1, link="tcp")


def test_names_are_mapped_and_tensors_fused():
    def body(_):
        published = {name: noise((4, 6), seed) for seed, name in enumerate("qkv")}
        publisher = WeightPublisher("policy")
        publisher.publish(
            {f"{name}_proj": it.T.contiguous().T for name, it in published.items()}, names=lambda it: it[0]
        )

        def update(weights, **options):
            assert WeightSubscriber("policy", publisher.address).update(weights, **options) == 1

        own = {"query": noise((4, 6), 9), "k": noise((4, 6), 9), "cache": noise((3,), 9)}
        update(own, names={"query": "q", "cache": None})
        assert_equal(own, {"query": published["q"], "k": published["k"], "cache": noise((3,), 9)})

        for dim in (0, 1):
            expected = torch.cat([it[2:] for it in published.values()], dim)
            fused = nn.Parameter(torch.zeros_like(expected))
            stale = fused.square().sum()
            update({name: WeightShard(it, (4, 6), (2, 0)) for name, it in zip("qkv", fused.chunk(3, dim), strict=True)})
            assert_equal(fused.detach(), expected)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                stale.backward()

        with torch.inference_mode():
            fused = torch.zeros(4, 18, device=DEVICE)
            update(dict(zip("qkv", fused.chunk(3, 1), strict=True)))
        assert_equal(fused, torch.cat(list(published.values()), 1))

    run(body, 1)


@pytest.mark.cuda
def test_both_sides_wait_for_the_current_stream():
    def body(_):
        publisher = WeightPublisher("policy")
        subscriber = WeightSubscriber("policy", publisher.address)
        trained, fused = torch.zeros(4, 6, device="cuda"), torch.zeros(4, 9, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            # The first round loads kernels, which waits for the whole device.
            for value in (1, 2):
                torch.cuda._sleep(200_000_000)
                publisher.publish({"w": trained.fill_(value)})
                torch.cuda._sleep(200_000_000)
                subscriber.update({"w": fused.fill_(-1)[:, 3:]})
                assert fused.tolist() == [[-1] * 3 + [value] * 6] * 4

    run(body, 1)
