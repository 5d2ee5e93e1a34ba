"""Trains one model twice, sharded and with `torch.optim` on every rank's data, for the CPU's and CUDA's tests."""

import copy
import os

import torch
import torch._dynamo  # Optimizers import it, which each rank would do again.
from tensorverbs.torch import ShardedAdam, ShardedAdamW, ShardedSGD
from torch import nn

PLAIN = {ShardedAdamW: torch.optim.AdamW, ShardedAdam: torch.optim.Adam, ShardedSGD: torch.optim.SGD}


class Net(nn.Module):
    """It has tied, frozen, channels-last and empty parameters, and some that few ranks or none use."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 27), nn.Linear(27, 11)
        self.head.weight = self.embed.weight
        self.conv = nn.Conv2d(3, 3, 3, padding=1).to(memory_format=torch.channels_last)
        self.frozen = nn.Linear(27, 27).requires_grad_(False)
        self.rare, self.unused = nn.Linear(27, 27), nn.Linear(5, 3)
        self.gain, self.empty = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.zeros(0))

    def forward(self, seed):
        tokens = torch.randint(11, (2, 8), generator=torch.Generator().manual_seed(seed)).to(self.head.bias.device)
        x = self.conv(self.embed(tokens[0]).view(-1, 3, 3, 3)).reshape(-1, 27).tanh()
        x = self.frozen(x) * self.gain
        if seed % 3 == 0:
            x = x + self.rare(x.to(self.rare.weight.dtype)).to(x.dtype)
        return nn.functional.cross_entropy(self.head(x), tokens[1])


def net(seed, device="cpu", dtype=torch.float64):
    torch.manual_seed(seed)
    return Net().to(device, dtype)


class Pair:
    """The ranks draw different weights, and the plain model has rank 0's."""

    is_elastic = False

    def __init__(self, kind=ShardedAdamW, device="cpu", make=net, params=nn.Module.named_parameters, **options):
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.model, self.plain_model = make(self.rank, device), make(0, device)
        self.sharded = kind(params(self.model), bucket_cap_mb=0.002, elastic=self.is_elastic, **options)
        self.plain = PLAIN[kind](params(self.plain_model), **options)
        self.optimizers, self.models, self.batches = (self.sharded, self.plain), (self.model, self.plain_model), 0

    def backward(self, scalers=(None, None), factor=lambda rank: 1):
        for rank in range(self.size):
            sides = [(self.plain_model, scalers[1], 1 / self.size)] + [(self.model, scalers[0], 1)] * (
                rank == self.rank
            )
            for model, scaler, share in sides:
                loss = model(self.batches * 7 + rank) * share * factor(rank)
                (scaler.scale(loss) if scaler else loss).backward()
        self.batches += 1

    def zero_grad(self, **options):
        for optimizer in self.optimizers:
            optimizer.zero_grad(**options)

    def step(self, **tolerance):
        for optimizer in self.optimizers:
            optimizer.step()
        self.compare(**tolerance)

    def train(self, steps, **tolerance):
        for _ in range(steps):
            self.zero_grad()
            self.backward()
            self.step(**tolerance)

    def clip(self, limit, order=2):
        norm = self.sharded.clip_grad_norm_(limit, order)
        gradients = [it for it in self.plain_model.parameters() if it.numel()]
        expected = nn.utils.clip_grad_norm_(gradients, limit, order)
        torch.testing.assert_close(norm, expected, equal_nan=True)
        return norm

    def compare(self, atol=1e-9):
        torch.testing.assert_close(self.model.state_dict(), self.plain_model.state_dict(), rtol=0, atol=atol)

    def has_sent(self):
        return any(slot.gradient.has_left for slot in self.sharded._replica.slots.values())


def matches_torch(device):
    def groups(model):
        small = [it for it in model.parameters() if it.ndim < 2]
        return [{"params": [it for it in model.parameters() if it.ndim >= 2]}, {"params": small, "weight_decay": 0}]

    for kind, options in [(ShardedAdamW, {}), (ShardedAdam, {}), (ShardedSGD, {}), (ShardedSGD, {"momentum": 0.5})]:
        options |= {"nesterov": True} if options else {}
        pair = Pair(kind, device, params=groups, lr=0.01, weight_decay=0.1, **options)
        pair.compare(atol=0)
        pair.train(2)
        schedulers = [torch.optim.lr_scheduler.OneCycleLR(it, [0.05, 0.02], total_steps=8) for it in pair.optimizers]
        for step in range(5):
            pair.zero_grad(set_to_none=step < 3)
            pair.backward()
            assert pair.has_sent()
            pair.step()
            for scheduler in schedulers:
                scheduler.step()
        assert pair.model.head.weight is pair.model.embed.weight
        assert pair.model.conv.weight.is_contiguous(memory_format=torch.channels_last)


def accumulates(device):
    pair = Pair(ShardedSGD, device, lr=0.1, momentum=0.9, weight_decay=0.1)
    # Each backward pass is b, and z and n zero the gradients in the two ways.
    for plan in ["b", "bb", "b", "bbbb", "bbbbbnb", "bbbbbbbzb", "bbbbbbbbbn", "b" * 10 + "z", "bb"]:
        for model in pair.models:
            model.zero_grad()
        for action in plan:
            if action == "b":
                pair.backward()
            else:
                for model in pair.models:
                    model.zero_grad(set_to_none=action == "n")
        pair.step()


def clips_and_scales(device):
    pair = Pair(ShardedSGD, device, lambda *it: net(*it, torch.float32), lr=0.1, momentum=0.9)
    scalers = [torch.amp.GradScaler(device, init_scale=1024, growth_interval=2) for _ in range(2)]
    for step in range(8):
        pair.zero_grad()
        pair.backward(scalers, lambda rank, step=step: float("inf") if step in (2, 5) and rank == 1 else 1)
        if step % 2:
            for scaler, optimizer in zip(scalers, pair.optimizers):
                scaler.unscale_(optimizer)
            if step != 5:
                assert pair.clip(0.01, float("inf") if step == 3 else 2) > 0.01
        for scaler, optimizer in zip(scalers, pair.optimizers):
            scaler.step(optimizer)
            scaler.update()
        assert scalers[0].get_scale() == scalers[1].get_scale()
        pair.compare(atol=1e-5)


class Linear(nn.Module):
    """Its gradients are small whole numbers, which 16 bits hold exactly."""

    def __init__(self, dtypes, device):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(301, dtype=dtype, device=device) for dtype in dtypes)

    def forward(self, seed):
        slopes = torch.randint(1, 5, (301,), generator=torch.Generator().manual_seed(seed))
        return sum((it.float() * slopes.to(it.device)).sum() for it in self.weights)


def keeps_master_weights(device):
    dtypes = [torch.bfloat16, torch.float16, torch.float32]
    pair = Pair(ShardedAdamW, device, lambda *_: Linear(dtypes, device), lr=1e-4)
    pair.plain_model.float()

    def train(steps):
        for _ in range(steps):
            pair.zero_grad()
            pair.backward()
            for optimizer in pair.optimizers:
                optimizer.step()
        state = pair.sharded.state_dict()["state"]
        for index, (weights, expected) in enumerate(zip(pair.model.weights, pair.plain_model.weights)):
            master = state[index].get("master_weights", weights).to(device)
            torch.testing.assert_close(master, expected, rtol=0, atol=1e-5)
            assert torch.equal(weights, master.to(dtypes[index]))

    train(30)
    # No single update is large enough to move a bfloat16.
    assert (pair.model.weights[0] < 1).all()
    for model in pair.models:
        model.load_state_dict({name: torch.full((301,), 0.5) for name in model.state_dict()})
        model.weights[0].data[:100] = 0.25
    train(2)

    saved, weights = pair.sharded.state_dict(), copy.deepcopy(pair.model.state_dict())
    pair.model = Linear(dtypes, device)
    pair.sharded = ShardedAdamW(pair.model.named_parameters())
    pair.optimizers = pair.sharded, pair.plain
    pair.sharded.load_state_dict(saved)
    pair.model.load_state_dict(weights)
    train(2)


def scales_half_precision(device):
    pair = Pair(ShardedSGD, device, lambda *_: Linear([torch.float16], device), lr=0.1)
    pair.plain_model.float()
    scaler = torch.amp.GradScaler(device, init_scale=2.0**15)
    for step in range(4):
        pair.zero_grad()
        pair.backward((scaler, None))
        pair.sharded.clip_grad_norm_(10 * scaler.get_scale())
        scaler.step(pair.sharded)
        scaler.update()
        # A slope of 4 overflows until the scale has been halved twice.
        if step >= 2:
            nn.utils.clip_grad_norm_(pair.plain_model.parameters(), 10)
            pair.plain.step()
    assert scaler.get_scale() == 2.0**13
    master = pair.sharded.state_dict()["state"][0]["master_weights"]
    torch.testing.assert_close(master.to(device), pair.plain_model.weights[0], rtol=0, atol=1e-5)


def trades_state_with_torch(device):
    for kind, options in [(ShardedAdamW, {}), (ShardedSGD, {"momentum": 0.9})]:
        pair = Pair(kind, device, lr=0.01, **options)
        pair.train(3)
        fresh = Pair(kind, device, lr=0.5)
        fresh.model.load_state_dict(pair.plain_model.state_dict())
        fresh.sharded.load_state_dict(pair.plain.state_dict())
        fresh.plain_model.load_state_dict(pair.model.state_dict())
        fresh.plain.load_state_dict(pair.sharded.state_dict())
        fresh.batches = pair.batches
        fresh.train(3)
        pair.train(3)
        torch.testing.assert_close(fresh.model.state_dict(), pair.model.state_dict(), rtol=0, atol=1e-9)


def follows_buffers(device):
    rank = int(os.environ["RANK"])
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).to(device)
    model.register_buffer("drawn", torch.rand(3, device=device))
    optimizer = ShardedSGD([{"params": [*model.parameters()]}] if rank else model.parameters())
    model(torch.rand(5, 3).to(device)).square().sum().backward()
    before = [it.tolist() for it in model.buffers()]
    optimizer.step()
    return before, [it.tolist() for it in model.buffers()]


def check_buffers(results):
    (first, first_after), (second, second_after) = results
    assert first[0] == second[0] and first != second
    assert first == first_after == second_after


SCENARIOS = [
    matches_torch,
    accumulates,
    clips_and_scales,
    keeps_master_weights,
    scales_half_precision,
    trades_state_with_torch,
]
