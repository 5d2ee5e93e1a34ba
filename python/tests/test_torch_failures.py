"""Ranks that die, are late or disagree, and every way for a program to end."""

import os
import signal
import subprocess
import sys
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from conftest import LIMIT, environments
from torch.nn.parallel import DistributedDataParallel
from torch_jobs import DEVICE, assert_equal, batch, job, network


def meet(name, size=2):
    """A barrier that needs no group."""
    store = dist.distributed_c10d._get_default_store()
    store.set(f"{name} {os.environ['RANK']}", "")
    store.wait([f"{name} {rank}" for rank in range(size)])
    store.set(f"{name} over {os.environ['RANK']}", "")
    if os.environ["RANK"] == "0":
        store.wait([f"{name} over {rank}" for rank in range(size)])


def test_a_mismatch_raises_on_every_rank():
    def body(rank):
        with pytest.raises(dist.DistBackendError, match=r"rank 0 called all_reduce\(f32\[3\].*f32\[4\]"):
            dist.all_reduce(torch.ones(3 + rank))
        work = dist.all_reduce(torch.ones(3), async_op=True)
        with pytest.raises(dist.DistBackendError, match="the group has failed"):
            work.wait()
        with pytest.raises(RuntimeError, match="the group has failed"):
            work.get_future().wait()
        assert work.is_completed()

    job(body)


def test_a_rank_that_dies_is_named_inside_backward(link):
    def body(rank):
        model = DistributedDataParallel(network())
        loss = model(batch(0, rank)).sum()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError, match="tensorverbs.*rank 1"):
            loss.backward()

    job(body, victim=1, link=link)


def test_a_late_rank_is_named_and_a_timed_wait_leaves_the_call_alive():
    def body(rank):
        work = None
        if rank == 0:
            work = dist.all_reduce(value := torch.ones(3), async_op=True)
            with pytest.raises(dist.DistBackendError, match="has not ended within"):
                work.wait(timedelta(milliseconds=50))
        meet("gave up")
        work.wait() if work else dist.all_reduce(value := torch.ones(3))
        assert_equal(value, torch.full((3,), 2.0))

        group = dist.new_group(timeout=timedelta(seconds=2))
        if rank == 0:
            with pytest.raises(dist.DistBackendError, match="rank 1, which has not called it"):
                dist.barrier(group)
        dist.barrier()

    job(body)


def test_an_abort_ends_the_calls_of_every_rank():
    def body(rank):
        group = dist.new_group()
        works = [dist.irecv(torch.empty(3), 1 - rank, group)]
        works += [dist.barrier(group, async_op=True)] if rank == 1 else []
        dist.barrier()
        if rank == 0:
            group.abort()
        for work in works:
            with pytest.raises(dist.DistBackendError, match="rank 0 aborted"):
                work.wait()
        dist.barrier()

    job(body)


WAITS = {
    "a collective": lambda: dist.all_reduce(torch.ones(100_000)),
    "a work": lambda: dist.barrier(async_op=True).wait(),
    "a future": lambda: dist.barrier(async_op=True).get_future().wait(),
    "a receive": lambda: dist.recv(torch.ones(3), 1),
    "a new group": lambda: dist.new_group(),
    "a backward pass": None,
}


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait(wait):
    def body(rank):
        model = DistributedDataParallel(network())
        loss = model(batch(0, rank)).sum()
        if rank == 0:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                try:
                    (WAITS[wait] or loss.backward)()
                finally:
                    os.kill(os.getpid(), 0)  # After torch's own error, Python runs its handlers only at a call.
        meet("interrupted")

    # Rank 1 does not come, so only the signal can end the wait before the test's limit.
    job(body, seconds=10 * LIMIT)


def test_a_data_loaders_workers_do_no_harm():
    def body(rank):
        torch.set_default_device(None)
        model = DistributedDataParallel(network().to(DEVICE))
        for _ in range(3):
            for rows in torch.utils.data.DataLoader(torch.ones(8, 160), batch_size=4, num_workers=2):
                model(rows.to(DEVICE)).sum().backward()
        dist.all_reduce(value := torch.ones(1, device=DEVICE))
        assert value.item() == 2

    job(body)


# The ranks of the other tests are forked, and so skip the interpreter's exit.
ENDING = """
import os, sys, time
import tensorverbs.torch, torch, torch.distributed as dist
dist.init_process_group("tensorverbs")
rank, lonely = dist.get_rank(), dist.new_group()
dist.barrier()

def busy(_):
    until = time.monotonic() + 0.5
    while time.monotonic() < until:
        torch.ones(100).sum()

if rank == 0:
    dist.irecv(torch.ones(3), 1, lonely).get_future()
    dist.barrier(lonely, async_op=True).get_future()
else:
    time.sleep(0.2)
dist.all_reduce(torch.ones(300_000), async_op=True).get_future().then(busy)
sys.exit(7)
"""


def test_a_program_ends_with_its_own_status_while_calls_and_callbacks_are_in_flight():
    ranks = [
        subprocess.Popen([sys.executable, "-c", ENDING], env=os.environ | it, stderr=subprocess.PIPE, text=True)
        for it in environments(2)
    ]
    try:
        errors = [rank.communicate(timeout=LIMIT)[1] for rank in ranks]
    finally:
        [rank.kill() for rank in ranks]
    assert [rank.returncode for rank in ranks] == [7, 7], errors


def test_importing_torch_registers_the_backend_and_loads_no_extension():
    check = "import sys, torch; assert 'tensorverbs._native' not in sys.modules; torch.distributed.Backend.TENSORVERBS"
    subprocess.run([sys.executable, "-c", check], check=True, timeout=LIMIT)
