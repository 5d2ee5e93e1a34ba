"""usage, under torchrun: gloo.py NAME OPERATION[,OPERATION...] BYTES...

The operations and BYTES are those of `tensorverbs bench`.
"""

import sys
from collections.abc import Callable
from time import perf_counter

import torch
from measure import median_row
from torch import distributed


def operation_on(values: torch.Tensor, result: torch.Tensor, operation: str) -> Callable[[], object]:
    answer = torch.zeros(1)
    sends = distributed.get_rank() == 0

    def transfer() -> None:
        (distributed.send if sends else distributed.recv)(values, int(sends))
        (distributed.recv if sends else distributed.send)(answer, int(sends))

    if operation != "adamw-step":
        return {
            "transfer": transfer,
            "allreduce": lambda: distributed.all_reduce(values),
            "broadcast": lambda: distributed.broadcast(values, 0),
            "allgather": lambda: distributed.all_gather_single(result, values),
            "reducescatter": lambda: distributed.reduce_scatter_single(result, values),
            "alltoall": lambda: distributed.all_to_all_single(result, values),
        }[operation]
    weights = torch.ones_like(values, requires_grad=True)
    weights.grad = values
    optimizer = torch.optim.AdamW([weights], fused=True)

    def step() -> None:
        values.div_(distributed.get_world_size())
        distributed.all_reduce(values)
        optimizer.step()

    return step


def first_result(operation: str, pattern: torch.Tensor) -> tuple[torch.Tensor, int]:
    """The result of run 0, and what each later run adds to its elements."""
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    if operation in ("transfer", "broadcast"):
        return pattern, 1
    if operation in ("allgather", "alltoall"):
        part = pattern if operation == "allgather" else pattern.chunk(ranks)[rank]
        return torch.cat([part + sender for sender in range(ranks)]), 1
    total = pattern * ranks + sum(range(ranks))
    if operation == "adamw-step":
        return total / ranks, 1
    return total if operation == "allreduce" else total.chunk(ranks)[rank], ranks


def measure(name: str, operation: str, size: int) -> str:
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    part = size // 4 // ranks
    counts = {"allgather": part, "reducescatter": part * ranks, "alltoall": part * ranks}
    pattern = torch.arange(counts.get(operation, size // 4), dtype=torch.int32).remainder_(1021).float()
    first, growth = first_result(operation, pattern)
    values, expected = torch.empty_like(pattern), torch.empty_like(first)
    result = torch.empty_like(first) if operation in counts else values
    operate = operation_on(values, result, operation)

    def run_once(run: int) -> float:
        torch.add(pattern, run + rank, out=values)
        distributed.barrier()
        start = perf_counter()
        operate()
        slowest = torch.tensor([perf_counter() - start if operation != "transfer" or rank == 0 else 0.0])
        distributed.all_reduce(slowest, distributed.ReduceOp.MAX)
        assert torch.equal(result, torch.add(first, run * growth, out=expected)), f"run {run} is wrong"
        return float(slowest)

    return median_row(name, operation, size, run_once)


if __name__ == "__main__":
    torch.set_num_threads(1)
    distributed.init_process_group("gloo")
    for each in sys.argv[2].split(","):
        for argument in sys.argv[3:]:
            row = measure(sys.argv[1], each, int(argument))
            if distributed.get_rank() == 0:
                print(row, flush=True)
    distributed.destroy_process_group()
