"""The sharded optimizers, while ranks are killed and come back."""

import copy
import itertools
import os
import pickle

import pytest
import tensorverbs
import torch
import torch.distributed as dist
from conftest import die, first_life, run
from sharded_training import Pair, accumulates, clips_and_scales, matches_torch
from tensorverbs.torch import ShardedAdamW, ShardedSGD
from tensorverbs.torch._ranks import Ranks
from tensorverbs.torch._shards import Shards
from torch import nn


class Mixed(nn.Module):
    """It needs three servers. Its gradients are whole numbers, and the same on all ranks, so that their mean is exact."""

    def __init__(self, length=301):
        super().__init__()
        dtypes = (torch.float32, torch.bfloat16, torch.float64, torch.float32)
        self.weights = nn.ParameterList(torch.linspace(-1, 1, length).to(dtype) for dtype in dtypes)
        self.frozen = nn.Parameter(torch.ones(3), requires_grad=False)
        self.register_buffer("count", torch.zeros(2))

    def forward(self, step):
        self.count += 1
        # In some steps a whole bucket has no gradient, and the room for its sums holds larger, earlier ones.
        used = [*self.weights[:3], *[self.weights[3] * 64] * (step % 2 == 0)]
        return sum((it * ((torch.arange(len(it)) + step) % 7 - 3).to(it.dtype)).sum().float() for it in used)


def make(kind=ShardedAdamW, elastic=True, **options):
    model = Mixed()
    return model, kind(model.named_parameters(), lr=0.01, bucket_cap_mb=0.001, elastic=elastic, **options)


def train(model, optimizer, steps):
    while optimizer.steps < steps:
        optimizer.zero_grad()
        model(optimizer.steps).backward()
        optimizer.step()


def outcome(model, optimizer, *more):
    return pickle.dumps((model.state_dict(), optimizer.state_dict()["state"], optimizer.steps, *more))


def assert_all_equal(outcomes, expected):
    for actual in outcomes:
        torch.testing.assert_close(pickle.loads(actual), pickle.loads(expected), rtol=0, atol=0)


def every_call(elastic=True):
    model, optimizer = make(elastic=elastic)
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    train(model, optimizer, 1)
    optimizer.zero_grad()
    # The second pass comes after the gradients have left.
    for _ in range(2):
        scaler.scale(model(1)).backward()
    scaler.unscale_(optimizer)
    norm = optimizer.clip_grad_norm_(1.0, float("inf"))
    scaler.step(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer, 3)
    return outcome(model, optimizer, norm)


def die_in_call(number):
    """Counts the retried calls and those of each server. An odd one of the first dies between its work and its barrier."""
    calls, real = itertools.count(), Ranks.run

    def run_or_die(self, work):
        if next(calls) != number:
            return real(self, work)
        return real(self, lambda group: (number % 2 and work(group), die()))

    def or_die(method):
        return lambda *arguments: die() if next(calls) == number else method(*arguments)

    Ranks.run = run_or_die
    Shards.step, Shards.sum, Shards.update = map(or_die, (Shards.step, Shards.sum, Shards.update))
    return calls


def test_a_rank_dies_in_each_of_the_optimizers_calls():
    def count(_):
        calls = die_in_call(None)
        every_call()
        return next(calls)

    [expected], [calls] = run(lambda _: every_call(elastic=False), 1), run(count, 1)
    assert calls > 20
    for number in range(calls):

        def body(rank, number=number):
            if rank == number % 3:
                die_in_call(number)
            return every_call()

        outcomes = run(body, 3, victim=number % 3, link=("shm", "tcp")[number % 4 // 2])
        assert "ended" in outcomes.pop(number % 3)
        assert_all_equal(outcomes, expected)


@pytest.mark.parametrize("scenario", [accumulates, clips_and_scales, matches_torch])
def test_with_no_loss_it_trains_as_torch_does(scenario, monkeypatch):
    monkeypatch.setattr(Pair, "is_elastic", True)
    run(lambda _: dist.init_process_group("tensorverbs") or scenario("cpu"), 3 if scenario is accumulates else 2)


def test_the_survivors_of_a_backward_pass_average_their_own_gradients_down_to_one_rank(monkeypatch):
    monkeypatch.setattr(Pair, "is_elastic", True)

    def body(rank):
        pair = Pair(lr=0.01)
        for size in (2, 1):
            pair.train(2)
            if rank == size:
                pair.model.conv.weight.register_hook(lambda _: die())
            else:
                pair.size = size
            pair.zero_grad()
            pair.backward()
            pair.clip(0.1)
            pair.step()
            assert (pair.sharded.rank, pair.sharded.size) == (rank, size)
        assert pair.sharded.steps == 6

    run(body, 3, victim=(1, 2))


@pytest.mark.parametrize("call", ["step", "clip_grad_norm_", "state_dict", "nothing"])
def test_a_checkpoint_loads_after_both_owners_are_lost(call):
    def alone(_):
        model, optimizer = make(elastic=False)
        train(model, optimizer, 4)
        return outcome(model, optimizer)

    def body(rank):
        model, optimizer = make()
        train(model, optimizer, 2)
        weights, state = copy.deepcopy(model.state_dict()), optimizer.state_dict()
        optimizer.zero_grad()
        model(2).backward()
        optimizer.group.retrying(lambda _: rank in (1, 2) and die())
        for _ in range(2 * (call != "nothing")):
            with pytest.raises(tensorverbs.StateLostError, match="both copies"):
                getattr(optimizer, call)(*[1.0] * (call == "clip_grad_norm_"))
            optimizer.zero_grad()
            model(2).backward()
        torch.testing.assert_close(list(model.weights), [weights[f"weights.{it}"] for it in range(4)], rtol=0, atol=0)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        train(model, optimizer, 4)
        return outcome(model, optimizer)

    outcomes = run(body, 4, victim=(1, 2))
    assert_all_equal([outcomes[0], outcomes[3]], *run(alone, 1))


@pytest.mark.parametrize(("kind", "victim"), [(ShardedAdamW, 0), (ShardedSGD, 2)])
def test_a_restarted_script_gets_everything_from_the_members(kind, victim):
    def script(size, is_doomed=False):
        model = Mixed()
        optimizer = kind(model.weights[:2], lr=0.01, model=model, elastic=size > 1)
        optimizer.add_param_group({"params": model.weights[2:], "weight_decay": 0.1})
        # It gives SGD a momentum, and so more state than that was built with.
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)
        scaler = torch.amp.GradScaler("cpu", init_scale=2, growth_interval=2)
        if not optimizer.was_admitted:
            model.frozen.add_(5)
        for step in range(optimizer.steps, 6):
            while size > 1 and step == 3 and not optimizer.admit(scheduler, scaler):
                pass
            optimizer.zero_grad()
            scaler.scale(model(step)).backward()
            if is_doomed and step == 1:
                die()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            if step == 1:
                model.weights[0].requires_grad_(False)
        assert optimizer.size == size
        return outcome(model, optimizer, scaler.get_scale(), scheduler.get_last_lr()), optimizer.was_admitted

    def body(rank):
        if rank == victim:
            first_life(lambda: script(3, is_doomed=True))
        return script(3)

    outcomes, admitted = zip(*run(body, 3))
    assert admitted == tuple(rank == victim for rank in range(3))
    assert_all_equal(outcomes, run(lambda _: script(1)[0], 1)[0])


def test_newcomers_that_do_not_fit_leave_and_gradients_that_had_left_are_kept():
    def alone(_):
        model, optimizer = make(elastic=False)
        train(model, optimizer, 3)
        return outcome(model, optimizer)

    def doomed():
        train(*make(), 2)
        die()

    def misfit():
        with pytest.raises(tensorverbs.MismatchError, match=r"shape \[5\].*where the job that it joins has"):
            ShardedAdamW(Mixed(5).named_parameters(), elastic=True)
        model, optimizer = make()
        with pytest.raises(tensorverbs.Error, match="skip the load"):
            optimizer.load_state_dict({})
        model.load_state_dict(Mixed().state_dict())
        with pytest.raises(tensorverbs.Error, match="was changed after it came from the job"):
            optimizer.step()

    def body(rank):
        if rank == 2:
            first_life(doomed)
            misfit()
        model, optimizer = make()
        train(model, optimizer, 2)
        optimizer.zero_grad()
        model(2).backward()
        for _ in range(0 if optimizer.was_admitted else 3):
            while not optimizer.admit():
                pass
        optimizer.step()
        assert optimizer.size == 3
        return outcome(model, optimizer)

    assert_all_equal(run(body, 3), *run(alone, 1))


@pytest.mark.parametrize("backend", ["gloo", "tensorverbs"])
def test_over_a_process_group_it_survives_but_cannot_admit(backend):
    def body(rank):
        dist.init_process_group(backend)
        model, optimizer = make()
        with pytest.raises(tensorverbs.Error, match="torch process group, which no process can join"):
            optimizer.admit()
        train(model, optimizer, 1)
        if rank == 0:
            die()
        train(model, optimizer, 3)
        assert (optimizer.rank, optimizer.size) == (rank - 1, 2)
        return outcome(model, optimizer)

    _, first, second = run(body, 3, victim=0)
    assert_all_equal([first], second)


def test_what_cannot_admit_says_why():
    def body(_):
        del os.environ["MASTER_PORT"]
        with pytest.raises(tensorverbs.Error, match="made with elastic=True"):
            make(elastic=False)[1].admit()
        model, optimizer = make()
        with pytest.raises(tensorverbs.ArgumentError, match="has an elastic optimizer"):
            make()
        model(0).backward()
        optimizer.clip_grad_norm_(1.0)
        with pytest.raises(tensorverbs.Error, match="admit cannot come between"):
            optimizer.admit()

    run(body, 1)
