"""Times each call of `torch.distributed` on ordinary tensors, over tensorverbs and over Gloo by turns.

A figure is the median, on the slowest rank, of the mean time in each of several bursts of calls.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

SIZES = {"4 KiB": 4 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "25 MiB": 25 << 20}
BURSTS = 7
BURST_SECONDS = 0.03

Call = Callable[[], object]


def calls_on(group: Any, count: int) -> dict[str, Call]:
    """`count` elements are the whole of each call."""
    rank, size = dist.get_rank(), dist.get_world_size()
    whole, other = torch.zeros(count // size * size), torch.zeros(count // size * size)
    part, parts = torch.zeros(count // size), [torch.zeros(count // size) for _ in range(size)]

    def there_and_back() -> None:
        for sender in (0, 1):
            if rank < 2:
                (dist.send if rank == sender else dist.recv)(whole, 1 - rank, group)

    return {
        "all_reduce": lambda: dist.all_reduce(whole, group=group),
        "all_reduce, async": lambda: dist.all_reduce(whole, group=group, async_op=True).wait(),
        "broadcast": lambda: dist.broadcast(whole, 0, group),
        "reduce": lambda: dist.reduce(whole, 0, group=group),
        "all_gather": lambda: dist.all_gather(parts, part, group),
        "all_gather_into_tensor": lambda: dist.all_gather_into_tensor(whole, part, group),
        "gather": lambda: dist.gather(part, parts if rank == 0 else None, 0, group),
        "scatter": lambda: dist.scatter(part, parts if rank == 0 else None, 0, group),
        "reduce_scatter_tensor": lambda: dist.reduce_scatter_tensor(part, whole, group=group),
        "all_to_all_single": lambda: dist.all_to_all_single(other, whole, group=group),
    } | ({"send and recv, both ways": there_and_back} if whole.is_cpu else {})


def step_of(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Call:
    rows = torch.randn(16, 1024)

    def step() -> None:
        optimizer.zero_grad()
        model(rows).square().mean().backward()
        optimizer.step()

    return step


def layers() -> torch.nn.Module:
    return torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(12)))


def ddp_step(group: Any, make: Callable[[Any], torch.optim.Optimizer]) -> Call:
    model = DistributedDataParallel(layers(), process_group=group)
    return step_of(model, make(model.parameters()))


def slowest(value: float) -> float:
    values = torch.tensor([value], dtype=torch.float64, device="cpu")
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return float(values)


def burst(call: Call, count: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        call()
    if torch.get_default_device().type == "cuda":
        torch.cuda.synchronize()
    return slowest((time.perf_counter() - start) / count)


def compare(name: str, size: str, ours: Call, gloos: Call) -> None:
    counts = []
    for call in (ours, gloos):
        burst(call, 4)
        counts.append(max(2, int(BURST_SECONDS / burst(call, 4))))
    rounds = [(burst(ours, counts[0]), burst(gloos, counts[1])) for _ in range(BURSTS)]
    own, theirs = (statistics.median(times) * 1e6 for times in zip(*rounds))
    if dist.get_rank() == 0:
        print(f"| {name} | {size} | {own:,.1f} | {theirs:,.1f} | {theirs / own:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    dist.init_process_group("tensorverbs")
    gloo = dist.new_group(backend="gloo")
    torch.set_default_device(None if device == "cpu" else device)
    if dist.get_rank() == 0:
        print(f"torch {torch.__version__}, {dist.get_world_size()} ranks, f32 on {device}\n")
        print("| call | size | tensorverbs, µs | Gloo, µs | ratio |\n|---|--:|--:|--:|--:|")
    compare("barrier", "", dist.barrier, lambda: dist.barrier(gloo))
    sized = {size: [calls_on(group, count // 4) for group in (None, gloo)] for size, count in SIZES.items()}
    for name in sized["4 KiB"][0]:
        for size, (ours, gloos) in sized.items():
            compare(name, size, ours[name], gloos[name])

    from tensorverbs.torch import ShardedAdamW

    def sgd(parameters: Any) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, lr=1e-3)

    compare("a DDP step with SGD", "48 MiB", ddp_step(None, sgd), ddp_step(gloo, sgd))
    model, fused = layers(), ddp_step(gloo, lambda parameters: torch.optim.AdamW(parameters, fused=True))
    sharded = step_of(model, ShardedAdamW(model.named_parameters()))
    compare("ShardedAdamW; DDP and fused AdamW", "48 MiB", sharded, fused)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
