"""Runs a test's body on several ranks, each a forked process on loopback."""

import multiprocessing
import os
import secrets
import signal
import socket
import sys
import time
import traceback

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")
LIMIT = float(os.environ.get("TENSORVERBS_TEST_LIMIT", "120"))


def free_port():
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        return taken.getsockname()[1]


def environments(size, **settings):
    """The variables of each rank of a new job."""
    job = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    job |= {"TENSORVERBS_KEY": secrets.token_hex(), "TENSORVERBS_BIND": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    job |= {f"TENSORVERBS_{name.upper()}": value for name, value in settings.items()}
    return [{name: str(value) for name, value in (job | {"RANK": rank}).items()} for rank in range(size)]


def _be_rank(body, environment, results):
    os.environ.update(environment)
    try:
        results.send((True, body(int(environment["RANK"]))))
    except BaseException:  # noqa: BLE001
        results.send((False, traceback.format_exc()))
        sys.exit(1)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def first_life(body):
    """Runs `body` in a child, which must die of SIGKILL. This process can then stand for its restart."""
    child = multiprocessing.get_context("fork").Process(target=body)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL


def run(body, size=2, victim=None, **settings):
    """Returns what `body(rank)` returns on each rank. The victim, or each of a tuple, must die of SIGKILL."""
    victims = victim if isinstance(victim, tuple) else (victim,)
    fork = multiprocessing.get_context("fork")
    ranks = []
    for environment in environments(size, **settings):
        reader, writer = fork.Pipe(duplex=False)
        process = fork.Process(target=_be_rank, args=(body, environment, writer))
        process.start()
        writer.close()
        ranks.append((process, reader))
    deadline, values, problems = time.monotonic() + LIMIT, [], []
    try:
        for rank, (process, reader) in enumerate(ranks):
            try:
                is_ok, value = (
                    reader.recv() if reader.poll(max(0, deadline - time.monotonic())) else (False, "it hangs")
                )
            except EOFError:
                process.join()
                is_ok, value = (
                    rank in victims and process.exitcode == -signal.SIGKILL,
                    f"it ended with {process.exitcode}",
                )
            values.append(value)
            if not is_ok:
                problems.append(f"rank {rank}: {value}")
                deadline = min(deadline, time.monotonic() + 5)
    finally:
        for process, _ in ranks:
            process.kill()
            process.join()
    assert not problems, "\n".join(problems)
    return values


@pytest.fixture(params=["shm", "tcp"])
def link(request):
    return request.param
