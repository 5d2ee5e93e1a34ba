"""Process groups whose ranks change."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from conftest import die, first_life, run
from tensorverbs.torch import lost_ranks
from torch_jobs import job

IS_NEW = torch.__version__ >= (2, 16)


def total(value, group=None):
    values = torch.tensor([value])
    dist.all_reduce(values, group=group)
    return values.item()


@pytest.mark.parametrize("victim", [0, 2])
def test_the_survivors_find_who_is_lost_and_shrink_the_group(victim, tmp_path):
    def body(rank):
        # To shrink, torch connects to its store again, and by default rank 0 has that.
        dist.init_process_group("tensorverbs", f"file://{tmp_path}/store", rank=rank, world_size=3)
        if rank == victim:
            die()
        with pytest.raises(dist.DistBackendError):
            total(1)
        assert lost_ranks() == [victim]
        if not IS_NEW:
            with pytest.raises(TypeError, match="does not support shrinking"):
                dist.shrink_group([victim])
            return
        dist.shrink_group([victim], shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
        assert (dist.get_rank(), dist.get_world_size()) == (rank - (rank > victim), 2)
        assert total(rank) == 3 - victim
        assert total(1, dist.new_group([0, 1])) == 2

    run(body, 3, victim=victim)


@pytest.mark.skipif(not IS_NEW, reason="a backend in Python can shrink from torch 2.16")
def test_a_healthy_group_shrinks_without_the_rank_that_it_excludes():
    def body(rank):
        group = dist.new_group([0, 1, 2])
        if rank != 1:
            assert total(rank, dist.shrink_group([1], group)) == 2
        assert total(1) == 3

    job(body, 3)


@pytest.mark.skipif(not IS_NEW, reason="reconfiguration needs torch 2.16")
def test_a_group_is_reconfigured_without_a_rank_and_then_with_its_restart(tmp_path):
    def start(rank, life):
        store = dist.FileStore(str(tmp_path / "store"), -1)
        options = {"rank": rank, "world_size": 3, "timeout": timedelta(seconds=60), "enable_reconfigure": True}
        dist.init_process_group("tensorverbs", store=store, **options)
        assert dist._supports_reconfigure()
        store.set(life, dist._get_reconfigure_handle())
        with pytest.raises(dist.DistBackendError, match="awaits reconfiguration"):
            total(1)

        def reconfigure(uuid, lives):
            dist._reconfigure(uuid, [store.get(it).decode() for it in lives]).wait()
            assert (dist.get_rank(), dist.get_world_size()) == (lives.index(life), len(lives))
            assert total(1) == len(lives)

        return reconfigure

    def doomed():
        start(0, "a")(1, "abc")
        dist.recv(torch.zeros(1), 1), dist.recv(torch.zeros(1), 2)
        die()

    def body(rank):
        if rank == 0:
            first_life(doomed)
        reconfigure = start(rank, "dbc"[rank])
        if rank > 0:
            reconfigure(1, "abc")
            with pytest.raises(dist.DistBackendError):
                dist.send(torch.zeros(1), 0)
                total(1)
            with pytest.raises(dist.DistBackendError, match="must be among them"):
                reconfigure(2, "a")
            reconfigure(2, "cb")
        reconfigure(3, "bcd")
        dist.destroy_process_group()

    run(body, 3)
