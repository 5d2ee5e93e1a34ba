"""`monitored_barrier`, which names the ranks that are late and leaves the group alive."""

import time

import torch.distributed as dist

from .._errors import Error
from .._native import Group

# Torch's own tags have 32 bits.
_ARRIVED, _RELEASED = 1 << 32, 2 << 32


def monitored_barrier(group: Group, seconds: float, names_all: bool) -> None:
    """The messages are those of Gloo, which programs look for."""
    if group.rank == 0:
        _gather_and_release(group, seconds, names_all)
        return
    try:
        # Rank 0 alone keeps the time, and may come last.
        group.send(bytes(1), 0, _ARRIVED).wait()
        verdict = bytearray(1)
        group.recv(verdict, 0, _RELEASED, timeout=max(group.timeout, 2 * seconds)).wait()
        cause = "" if verdict[0] else "other ranks did not come"
    except Error as error:
        cause = str(error)
    if cause:
        raise dist.DistBackendError(
            f"Rank {group.rank} successfully reached monitoredBarrier, but received errors while waiting for "
            f"send/recv from rank 0: {cause}"
        )


def _gather_and_release(group: Group, seconds: float, names_all: bool) -> None:
    if seconds <= 0 and group.size > 1:
        raise dist.DistBackendError("Rank 0 timed out in monitoredBarrier after 0 ms")
    deadline = time.monotonic() + seconds
    arrivals = {rank: group.recv(bytearray(1), rank, _ARRIVED, timeout=float("inf")) for rank in range(1, group.size)}
    late = []
    for rank, arrival in arrivals.items():
        try:
            arrival.wait(max(0.0, deadline - time.monotonic()))
        except Error:
            arrival.cancel()
            late.append(rank)
    releases = [group.send(bytes([not late]), rank, _RELEASED) for rank in arrivals if rank not in late]
    if late:
        who = f"Ranks {', '.join(map(str, late))}" if names_all else f"Rank {late[0]}"
        raise dist.DistBackendError(f"{who} failed to pass monitoredBarrier in {seconds * 1000:.0f} ms")
    for release in releases:
        release.wait()
