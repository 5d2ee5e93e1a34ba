"""Jobs whose ranks have made torch's default group."""

import os
from datetime import timedelta

import torch
import torch._dynamo  # Otherwise each forked rank imports it again.
import torch.distributed as dist
from conftest import run

# The GPU pack runs the same tests on "cuda".
DEVICE = os.environ.get("TENSORVERBS_TEST_DEVICE", "cpu")


def job(body, size=2, backend="tensorverbs", seconds=60, **settings):
    def on_rank(rank):
        dist.init_process_group(backend, timeout=timedelta(seconds=seconds))
        torch.set_default_device(DEVICE if DEVICE != "cpu" else None)
        value = body(rank)
        if dist.is_initialized():
            dist.destroy_process_group()
        return value

    return run(on_rank, size, **settings)


def noise(shape, seed, dtype=torch.float32):
    """Small whole numbers, so that sums are exact in every dtype."""
    values = torch.randint(-8, 9, shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return values.to(DEVICE, dtype)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def network(seed=0, width=160):
    torch.manual_seed(seed)
    linear = torch.nn.Linear
    return torch.nn.Sequential(linear(width, width), torch.nn.Tanh(), linear(width, width), linear(width, width))


def batch(step, rank, width=160):
    return noise((4, width), 100 * step + rank) / 8


def train(model, batches, steps=4):
    """Takes SGD steps on the mean loss of `batches(step)`."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(steps):
        optimizer.zero_grad()
        model(batches(step)).square().mean().backward()
        optimizer.step()
    return model


def trained_alone(ranks, steps=4):
    return train(network(), lambda step: torch.cat([batch(step, rank) for rank in ranks]), steps)


def assert_same_weights(model, expected, tolerance=1e-5):
    for actual, wanted in zip(model.parameters(), expected.parameters(), strict=True):
        whole = actual.full_tensor() if hasattr(actual, "full_tensor") else actual
        torch.testing.assert_close(whole, wanted, rtol=tolerance, atol=tolerance)
