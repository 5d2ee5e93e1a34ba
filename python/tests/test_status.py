"""What a job says of its ranks, when asked and at a timeout."""

import json
import os
import pickle
import time
import traceback

import numpy as np
import pytest
import tensorverbs
import torch
import torch.distributed as dist
from conftest import LIMIT, run
from torch.nn.parallel import DistributedDataParallel
from torch_jobs import batch, job, network


def eventually(attempt):
    deadline = time.monotonic() + LIMIT
    while not (value := attempt()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return value


def once(ask, states):
    """The first report in which the ranks have these states."""

    def attempt():
        status = ask()
        return [rank["state"] for rank in status.to_dict()["ranks"]] == states and status

    return eventually(attempt)


def test_a_late_rank_sees_that_it_is_late(link, tmp_path):
    def body(rank):
        assert tensorverbs.status() == []
        group = tensorverbs.join()
        group.barrier()
        if rank == 1:
            status = once(group.status, ["waiting", "late"])
            first, second = status.to_dict()["ranks"]
            assert (first["sequence"], first["call"]) == (2, "all_reduce(f64[3], sum)")
            assert (second["sequence"], second["pid"], second["links"]) == (1, os.getpid(), [link])
            assert "Rank 1 is late for call 2" in str(status)

            status.write_trace(tmp_path / "trace.json")
            events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
            assert [it["name"] for it in events if it["ph"] == "X"] == ["barrier", "all_reduce", "barrier"]
            with pytest.raises(FileNotFoundError):
                status.write_trace(tmp_path / "no" / "trace.json")
        group.all_reduce(np.ones(3))

    run(body, link=link)


def test_a_timeout_has_the_report_and_can_still_be_pickled(tmp_path):
    def body(rank):
        group = tensorverbs.join()
        if rank == 1:
            return eventually((tmp_path / "failed").exists)
        with pytest.raises(tensorverbs.TimeoutError) as raised:
            group.barrier(timeout=2)
        (tmp_path / "failed").touch()
        error = pickle.loads(pickle.dumps(raised.value))
        assert [rank["state"] for rank in error.status["ranks"]] == ["waiting", "late"]
        assert "Rank 1 is late for call 1, barrier" in "".join(traceback.format_exception(error))

    run(body)


def test_torchs_groups_are_shown():
    def body(rank):
        pair = dist.new_group([1, 2])
        if rank == 2:
            status = once(lambda: tensorverbs.status()[1], ["waiting", "late"])
            ranks = status.to_dict()["ranks"]
            assert [it["job_rank"] for it in ranks] == [1, 2]
            assert ranks[0]["call"] == "all_reduce(f32[7], sum)"
        assert len(tensorverbs.status()) == (1 if rank == 0 else 2)
        if rank > 0:
            dist.all_reduce(torch.ones(7), group=pair)
        dist.barrier()

    job(body, size=3)


def test_a_timeout_in_ddps_backward_pass_has_the_report(tmp_path):
    def body(rank):
        model = DistributedDataParallel(network())
        loss = model(batch(0, rank)).sum()
        if rank == 1:
            return eventually((tmp_path / "failed").exists)
        with pytest.raises(RuntimeError, match=r"(?s)timeout.*Rank 1 is late for call \d+, all_reduce"):
            loss.backward()
        (tmp_path / "failed").touch()

    job(body, seconds=6)
