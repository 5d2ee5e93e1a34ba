"""usage, under torchrun: gloo.py NAME transfer|allreduce|adamw-step BYTES..."""

import sys
from collections.abc import Callable
from time import perf_counter

import torch
from measure import median_row
from torch import distributed


def operation_on(values: torch.Tensor, operation: str) -> Callable[[], None]:
    answer = torch.zeros(1)
    sends = distributed.get_rank() == 0

    def transfer() -> None:
        (distributed.send if sends else distributed.recv)(values, int(sends))
        (distributed.recv if sends else distributed.send)(answer, int(sends))

    def all_reduce() -> None:
        distributed.all_reduce(values)

    if operation != "adamw-step":
        return {"transfer": transfer, "allreduce": all_reduce}[operation]
    weights = torch.ones_like(values, requires_grad=True)
    weights.grad = values
    optimizer = torch.optim.AdamW([weights], fused=True)

    def step() -> None:
        values.div_(distributed.get_world_size())
        all_reduce()
        optimizer.step()

    return step


def measure(name: str, operation: str, size: int) -> str:
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    pattern = (torch.arange(size // 4) % 1021).float()
    values = torch.empty_like(pattern)
    operate = operation_on(values, operation)
    terms = 1 if operation == "transfer" else ranks
    divisor = ranks if operation == "adamw-step" else 1

    def run_once(run: int) -> float:
        torch.add(pattern, run + rank, out=values)
        distributed.barrier()
        start = perf_counter()
        operate()
        slowest = torch.tensor([perf_counter() - start if rank < terms else 0.0])
        distributed.all_reduce(slowest, distributed.ReduceOp.MAX)
        expected = (pattern + run).mul_(terms).add_(sum(range(terms))).div_(divisor)
        assert torch.equal(values, expected), f"run {run} is wrong"
        return float(slowest)

    return median_row(name, operation, size, run_once)


if __name__ == "__main__":
    torch.set_num_threads(1)
    distributed.init_process_group("gloo")
    for argument in sys.argv[3:]:
        row = measure(sys.argv[1], sys.argv[2], int(argument))
        if distributed.get_rank() == 0:
            print(row, flush=True)
    distributed.destroy_process_group()
