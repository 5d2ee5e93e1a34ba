"""The sharded optimizers, against `torch.optim` on the whole batch."""

import copy
import gc
import os
import signal
import subprocess
import sys
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import tensorverbs
import torch
import torch.distributed as dist
from conftest import LIMIT, environments, run
from sharded_training import SCENARIOS, Pair, check_buffers, follows_buffers, matches_torch, net
from tensorverbs.torch import ShardedAdamW, ShardedSGD
from torch import nn
from torch.utils.checkpoint import checkpoint


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_training(scenario):
    run(lambda _: scenario("cpu"))


@pytest.mark.parametrize("size", [1, 3])
def test_other_numbers_of_ranks_over_tcp(size):
    run(lambda _: matches_torch("cpu"), size, link="tcp")


def test_training_goes_on_after_the_weights_were_sent_to_a_process():
    def body(_):
        pair = Pair(lr=0.01)
        for _ in range(2):
            pair.train(2)
            ForkingPickler.dumps(pair.model.state_dict())
        pair.train(2)

    run(body)


def test_long_gradients_in_any_order_of_memory():
    class Wide(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows, self.columns = nn.Parameter(torch.randn(201, 201)), nn.Parameter(torch.randn(201, 201).t())

        def forward(self, seed):
            return (self.rows @ self.columns / (seed + 9)).tanh().mean()

    def make(seed, _device):
        torch.manual_seed(seed)
        return Wide().double()

    run(lambda _: Pair(ShardedSGD, make=make, lr=10).train(3))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_change_of_groups_or_modules_after_a_step_is_refused():
    def body(_):
        model = nn.Sequential(nn.Sequential(nn.Linear(2, 2)), torch.jit.script(nn.Sequential(nn.BatchNorm1d(2))))
        optimizer = ShardedSGD(model.parameters())
        optimizer.step()
        last = optimizer.param_groups[0]["params"].pop()
        with pytest.raises(tensorverbs.Error, match="has left its parameter group"):
            optimizer.step()
        optimizer.param_groups[0]["params"].append(last)
        optimizer.step()
        model[0][0] = nn.Linear(2, 2)
        with pytest.raises(tensorverbs.Error, match="no longer the model's"):
            optimizer.step()

    run(body)


def test_buffers_are_those_of_rank_0():
    check_buffers(run(lambda _: follows_buffers("cpu")))


@pytest.mark.parametrize("backend", ["gloo", "tensorverbs"])
def test_it_needs_no_order_with_the_calls_of_torchs_group(backend):
    def body(rank):
        dist.init_process_group(backend)
        del os.environ["MASTER_PORT"]
        for pair in [Pair(lr=0.01), Pair(lr=0.02)]:
            total = torch.ones(1)
            work = dist.all_reduce(total, async_op=True) if rank == 0 else None
            pair.train(2)
            (work or dist.all_reduce(total, async_op=True)).wait()
            assert total == 2

    run(body)


def test_state_loads_into_another_number_of_ranks(tmp_path):
    def save(rank):
        pair = Pair(lr=0.01)
        pair.train(2)
        saved = [it.state_dict() for it in (pair.model, pair.plain_model, *pair.optimizers)]
        if rank == 0:
            torch.save(saved, tmp_path / "saved")

    def load(_):
        pair = Pair()
        for it, saved in zip((*pair.models, *pair.optimizers), torch.load(tmp_path / "saved")):
            it.load_state_dict(saved)
        pair.train(2)

    run(save, 2)
    run(load, 3)


def test_ranks_may_differ_in_their_backward_passes():
    def body(rank):
        weight = nn.Parameter(torch.zeros(100))
        optimizer, expected = ShardedSGD([weight], lr=1), 0
        for passes in [(1, 1), (1, 3), (0, 1), (4, 0), (2, 5)]:
            optimizer.zero_grad()
            for _ in range(passes[rank]):
                weight.sum().backward()
            optimizer.step()
            expected -= sum(passes) / 2
            assert (weight == expected).all()

    run(body)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_other_ways_to_make_gradients():
    def body(rank):
        weight, table = nn.Parameter(torch.zeros(100)), nn.Embedding(4, 2, sparse=True, _weight=torch.zeros(4, 2))
        optimizer = ShardedSGD([weight, table.weight], lr=1)

        def reentrant():
            x = torch.zeros(100, requires_grad=True)
            for _ in range(2):
                x = checkpoint(lambda it: it + weight, x, use_reentrant=True)
            x.sum().backward()

        def with_graphs():
            for _ in range(3):
                weight.sum().backward(create_graph=True)

        def unsynced():
            with optimizer.no_sync():
                for _ in range(3):
                    weight.sum().backward()
            assert not optimizer._replica.slots[id(weight)].gradient.has_left

        def assigned():
            (weight.grad,) = torch.autograd.grad(weight.sum() * (2 * rank), weight)

        for way, mean in [(assigned, 1), (reentrant, 2), (with_graphs, 3), (unsynced, 3), (assigned, 1)]:
            optimizer.zero_grad()
            before = weight.detach().clone()
            table(torch.tensor(rank)).sum().backward()
            optimizer.step(way)
            assert torch.equal(weight, before - mean), way
        assert table.weight[:, 0].tolist() == [-2.5, -2.5, 0, 0]

    run(body)


def test_the_model_may_change_while_it_trains():
    def body(_):
        def some(model):
            return [it for name, it in model.named_parameters() if not name.startswith("conv")]

        def make(seed, device):
            model = net(seed, device)
            model.conv.load_state_dict(net(0).conv.state_dict())
            model.rare.float()
            return model

        pair = Pair(ShardedSGD, make=make, params=some, lr=0.01, momentum=0.9)
        pair.train(2, atol=1e-6)
        for model, optimizer in zip(pair.models, pair.optimizers):
            model.zero_grad()
            model.load_state_dict(net(5).state_dict())
            model.gain.data = model.gain.data + 1
            model.frozen.requires_grad_(True)
            model.head.bias.requires_grad_(False)
            optimizer.add_param_group({"params": model.conv.parameters(), "lr": 0.1})
        pair.train(3, atol=1e-6)
        # A step is given up after its norm has been seen.
        pair.zero_grad()
        pair.backward()
        pair.sharded.clip_grad_norm_(1e-3)
        pair.train(2, atol=1e-6)

    run(body)


def test_a_compiled_training_step():
    def body(_):
        pair = Pair(lr=0.01)
        weight, plain = pair.model.conv.weight, pair.plain_model.conv.weight

        @torch.compile(backend="aot_eager")
        def train(factor):
            pair.sharded.zero_grad(set_to_none=False)
            (weight.sin() * factor).sum().backward()
            pair.sharded.step()

        pair.train(1)
        for _ in range(3):
            train(torch.tensor(1.0 + 2 * pair.rank))
            pair.plain.zero_grad(set_to_none=False)
            (plain.sin() * 2).sum().backward()
            pair.plain.step()
            pair.compare()
        for use in [lambda: nn.utils.clip_grad_norm_([weight], 1), lambda: weight.grad * 2]:
            with pytest.raises(tensorverbs.Error, match="optimizer.clip_grad_norm_"):
                torch.compile(use, backend="aot_eager")()

    run(body)


def test_the_weights_are_kept_once_and_outlive_the_optimizer():
    def body(_):
        model = net(0)
        old = torch.multiprocessing.reductions.StorageWeakRef(model.rare.weight.untyped_storage())
        optimizer = ShardedAdamW(model.parameters())
        assert old.expired()
        assert model.rare.weight.untyped_storage().nbytes() == model.rare.weight.nbytes
        model(0).backward()
        optimizer.step()
        weights = copy.deepcopy(model).state_dict()
        del optimizer
        gc.collect()
        model(0).backward()
        assert type(model.gain.grad) is torch.Tensor
        torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)

    run(body)


def test_what_would_be_wrong_is_refused():
    def refused(message, kind=tensorverbs.Error):
        return pytest.raises(kind, match=message)

    def body(rank):
        pair = Pair(lr=0.01)
        model, optimizer = pair.model, pair.sharded
        pair.backward()
        for use in [
            lambda: nn.utils.clip_grad_norm_(model.parameters(), 1),
            lambda: nn.utils.clip_grad_value_(model.parameters(), 1),
            lambda: model.gain.grad.data.mul_(2),
        ]:
            with refused("optimizer.clip_grad_norm_"):
                use()
        with refused("rank 0 called state_dict, but rank 1 called step"):
            optimizer.step() if rank else optimizer.state_dict()
        for name, value, message in [("amsgrad", True, "no amsgrad"), ("betas", (1, 0.5), "beta1 must")]:
            before, optimizer.param_groups[0][name] = optimizer.param_groups[0][name], value
            with refused(message):
                optimizer.step()
            optimizer.param_groups[0][name] = before
        pair.step()
        pair.backward()
        with refused("Call zero_grad"):
            optimizer.step()
        with refused("another kind of optimizer"):
            optimizer.load_state_dict(torch.optim.SGD(model.parameters()).state_dict())
        saved = optimizer.state_dict()
        saved["state"][0]["exp_avg"] = torch.zeros(9)
        with refused(r"exp_avg of 'gain' has the shape \[9\]"):
            optimizer.load_state_dict(saved)
        with refused("cannot be pickled", TypeError):
            copy.deepcopy(optimizer)
        pair.train(2)

        optimizer.zero_grad()
        model.load_state_dict(net(rank).state_dict())
        with refused("weights that the program has changed"):
            optimizer.step()
        model.float()
        with refused("before making the optimizer"):
            optimizer.step()
        later = ShardedSGD(model.parameters())
        with refused("a later sharded optimizer"):
            optimizer.step()
        model.load_state_dict(net(0).state_dict(), assign=True)
        with refused("assign=True"):
            later.step()

        with refused("differ in the parameters' names, shapes"):
            ShardedSGD([nn.Parameter(torch.zeros(2 + rank, 3 - rank))])
        with refused("share memory"):
            ShardedSGD([nn.Parameter(it) for it in [torch.zeros(3)] * 2])
        with refused("complex64"):
            ShardedSGD([nn.Parameter(torch.zeros(3, dtype=torch.complex64))])
        pair = Pair()
        pair.sharded.param_groups[0]["betas"] = (0.5 + rank / 10, 0.9)
        with refused("rank 1 called step"):
            pair.train(1)

    run(body)


def test_a_model_that_ddp_wraps_is_refused():
    def body(_):
        dist.init_process_group("gloo")
        wrapped = nn.parallel.DistributedDataParallel(nn.Linear(3, 3))
        with pytest.raises(tensorverbs.ArgumentError, match="bare model"):
            ShardedSGD(wrapped.parameters())
        optimizer = ShardedSGD(list(wrapped.parameters()))
        with pytest.raises(tensorverbs.Error, match="not wrapped"):
            for _ in range(2):
                optimizer.zero_grad()
                wrapped(torch.ones(3)).sum().backward()
                optimizer.step()

    run(body)


def test_a_dead_rank_is_named_and_the_weights_stay():
    def body(rank):
        pair = Pair(lr=0.01)
        pair.train(2)
        pair.sharded.state_dict()
        pair.zero_grad()
        pair.backward()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(tensorverbs.Error, match="rank 1"):
            pair.sharded.step()
        pair.compare()

    run(body, victim=1)


def test_ctrl_c_ends_a_step():
    reader, writer = os.pipe()

    def body(rank):
        pair = Pair()
        if rank == 1:
            return os.read(reader, 1)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            pair.train(1)
        os.write(writer, b".")

    run(body)
    os.close(reader)
    os.close(writer)


def test_a_program_may_end_while_gradients_travel():
    program = """
import torch
from tensorverbs.torch import ShardedSGD
model = torch.nn.Linear(1000, 1000)
optimizer = ShardedSGD(model.parameters())
for step in range(3):
    optimizer.step()
    optimizer.zero_grad()
    model(torch.ones(1000)).sum().backward()
"""
    ranks = [subprocess.Popen([sys.executable, "-c", program], env=os.environ | it) for it in environments(2)]
    try:
        assert [rank.wait(LIMIT) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
