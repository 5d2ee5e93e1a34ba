"""usage: training.py parameters|checkpoint FOLDER. It is PyTorch's side of benches/training, on two ranks."""

import statistics
import sys
from collections.abc import Callable
from functools import partial
from time import perf_counter

import torch
from torch import distributed
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

RANKS = 2
SMALL_MODELS = [(1, 2_500_000), (10_000, 250), (10_000, 10)]
SAVED_MODELS = [(100, 256_000), (1_000, 250)]


def time(work: Callable[[], object]) -> float:
    distributed.barrier()
    start = perf_counter()
    work()
    slowest = torch.tensor([perf_counter() - start])
    distributed.all_reduce(slowest, distributed.ReduceOp.MAX)
    return float(slowest) * 1e3


def report(row: str, times: list[float]) -> None:
    if distributed.get_rank() == 0:
        print(f"{row}|PyTorch|{statistics.median(times)}", flush=True)


def parameters(count: int, length: int) -> None:
    """The gradients are views of one buffer, as DDP can have them, so one all-reduce sums them."""
    model = torch.nn.ParameterList(torch.ones(length) for _ in range(count))
    gradients = torch.ones(count, length)
    for parameter, gradient in zip(model, gradients, strict=True):
        parameter.grad = gradient
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        distributed.all_reduce(gradients.div_(RANKS))
        optimizer.step()

    def build() -> object:
        return torch.nn.parallel.DistributedDataParallel(model), torch.optim.AdamW(model.parameters(), fused=True)

    report(f"step, {count} × {length}", [time(step) for _ in range(11)])
    report(f"build, {count} × {length}", [time(build) for _ in range(3)])


def checkpoint(count: int, length: int, folder: str) -> None:
    """As in our server, each rank has all the weights and a shard of AdamW's state. The writer syncs its files."""
    mesh = init_device_mesh("cpu", (RANKS,))
    state = {f"weights/{index}": torch.ones(length) for index in range(count)}
    for name in (f"{moment}/{index}" for moment in ("exp_avg", "exp_avg_sq") for index in range(count)):
        state[name] = DTensor.from_local(torch.ones(length // RANKS), mesh, [Shard(0)])
    paths = [f"{folder}/{count}-{run}" for run in range(3 if count < 1000 else 1)]
    report(f"save, {count} × {length}", [time(partial(save, state, checkpoint_id=it)) for it in paths])
    state["weights/0"].zero_()
    report(f"load, {count} × {length}", [time(partial(load, state, checkpoint_id=it)) for it in paths])
    assert state["weights/0"].all(), "other weights came back"


def run(rank: int, part: str, folder: str) -> None:
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    for count, length in SMALL_MODELS if part == "parameters" else SAVED_MODELS:
        parameters(count, length) if part == "parameters" else checkpoint(count, length, folder)
    distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, tuple(sys.argv[1:]), RANKS, start_method="fork")
