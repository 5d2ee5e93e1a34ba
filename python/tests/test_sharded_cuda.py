"""The sharded optimizers on a GPU, which two ranks share. This process must not touch CUDA, since it forks them."""

import pytest
import torch
from conftest import run
from sharded_training import SCENARIOS, Pair, check_buffers, follows_buffers, net

pytestmark = pytest.mark.cuda


def be_exact():
    torch.backends.cudnn.allow_tf32 = False


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_training(scenario, link):
    def body(_):
        be_exact()
        scenario("cuda")

    run(body, link=link)


def test_buffers_are_those_of_rank_0():
    check_buffers(run(lambda _: follows_buffers("cuda")))


def test_a_busy_side_stream_is_waited_for():
    def body(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            pair = Pair(device="cuda", lr=0.01)
            pair.model.conv.weight.register_hook(lambda _: torch.cuda._sleep(50_000_000))
            pair.train(4)

    run(body)


def test_parameters_on_the_cpu_and_the_gpu_train_together():
    def make(seed, device):
        model = net(seed, device)
        model.gain = torch.nn.Parameter(model.gain.detach().cpu())
        return model

    def body(_):
        pair = Pair(device="cuda", make=make, lr=0.01)
        pair.train(3)

    run(body)
