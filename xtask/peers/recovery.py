"""usage: recovery.py tensorverbs|torchft|tuned COUNT LENGTH VICTIM FILE. It is one rank, as benches/recovery.rs is.

A step here begins with the gradients in `grad`, so it includes taking them in.
"""

import os
import signal
import statistics
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch

WARM_UPS = 3
RANK = int(os.environ["RANK"])
# It holds torchft's server, and is never the victim.
SERVER_RANK = 1

# It returns whether the step counted.
Step = Callable[[], bool]


def ours(model: torch.nn.Module, gradients: torch.Tensor, elastic: bool) -> Step:
    from tensorverbs.torch import ShardedAdamW

    optimizer = ShardedAdamW(model.parameters(), elastic=elastic)

    def step() -> bool:
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()
        return True

    return step


def theirs(model: torch.nn.Module, gradients: torch.Tensor, is_tuned: bool) -> Step:
    """The gradients are views of one buffer, so one all-reduce sums them."""
    import torchft
    from torchft.coordination import LighthouseServer

    tuning = {"heartbeat_timeout_ms": 100, "quorum_tick_ms": 10} if is_tuned else {}
    # With a short wait for ranks that are alive, three run ahead and strand the fourth.
    server = LighthouseServer("127.0.0.1:29510", 3, 60_000, **tuning) if RANK == SERVER_RANK else None
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(),
        load_state_dict=model.load_state_dict,
        state_dict=model.state_dict,
        min_replica_size=3,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr="http://127.0.0.1:29510",
        replica_id=str(RANK),
        hostname="127.0.0.1",
        heartbeat_interval=timedelta(milliseconds=10 if is_tuned else 100),
        init_sync=False,
    )
    for parameter, gradient in zip(model.parameters(), gradients, strict=True):
        parameter.grad = gradient

    def step(_kept: object = (server, store)) -> bool:
        manager.start_quorum()
        manager.allreduce(gradients).wait()
        if counts := bool(manager.should_commit()):
            optimizer.step()
        return counts

    return step


def meet(folder: Path, name: str, size: int) -> None:
    """torchft would begin with any three ranks, and it has no barrier."""
    (folder / f"{name} {RANK}").touch()
    while len([*folder.glob(f"{name} *")]) < size:
        time.sleep(0.001)


def report(row: str, step: Step, runs: int) -> None:
    times = []
    for _ in range(WARM_UPS + runs):
        start = time.perf_counter()
        while not step():
            pass
        times.append(time.perf_counter() - start)
    os.write(1, f"{row}|{statistics.median(times[WARM_UPS:]) * 1e3}\n".encode())


def main(kind: str, count: int, length: int, victim: int, killed: Path) -> None:
    def model() -> torch.nn.Module:
        return torch.nn.ParameterList(torch.ones(length) for _ in range(count))

    gradients, runs = torch.ones(count, length), 7 if count * length > 1_000_000 else 31
    if kind == "tensorverbs":
        plain = model()
        report("plain step", ours(plain, gradients, elastic=False), runs)
        del plain
    trained = model()
    step = ours(trained, gradients, True) if kind == "tensorverbs" else theirs(trained, gradients, kind == "tuned")
    meet(killed.parent, "built", 4)
    time.sleep(0.5)
    report("elastic step", step, runs)

    meet(killed.parent, "ready", 4)
    before = float(next(trained.parameters()).detach()[0])
    if victim == RANK:
        killed.write_text(str(time.time()))
        os.kill(os.getpid(), signal.SIGKILL)
    while not step():
        pass
    seconds = time.time() - float(killed.read_text())
    assert float(next(trained.parameters()).detach()[0]) < before, "the step did nothing"
    os.write(1, f"recovery|{seconds * 1e3}\n".encode())
    meet(killed.parent, "done", 3)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), Path(sys.argv[5]))
