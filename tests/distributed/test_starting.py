"""Launchers and machines that are not at hand, by the variables and the answers that they would give."""

import socket
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from torch_pjrt._distributed import cluster
from torch_pjrt._runtime import client


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([("a", None), ("b", None), ("a", None), ("b", None)], [[0], [0], [1], [1]]),
        ([("a", "0,1"), ("a", "0,1"), ("b", "0,1")], [[0], [1], None]),
        ([("a", "0"), ("a", "1")], [None, None]),
        ([("a", "0"), ("a", "0")], [None, None]),
        ([("a", "0,1"), ("a", "2,3")], [None, None]),
    ],
    ids=["srun in turns", "uneven hosts", "a GPU for each task", "each in a cgroup", "two GPUs for each task"],
)
def test_ranks_that_see_the_same_gpus_take_one_each(monkeypatch, ranks, expected):
    store = dist.HashStore()
    for rank, (host, visible) in enumerate(ranks):
        store.set(f"gpus-{rank}", f"{host} {visible}")

    def choice(rank, host, visible):
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return cluster._own_gpus(store, rank, len(ranks))

    assert [choice(rank, *seen) for rank, seen in enumerate(ranks)] == expected


@pytest.mark.slow
@pytest.mark.parametrize(("openmp_threads", "is_bound"), [(3, True), (4, False)])
def test_ranks_on_the_same_cores_share_them(run_ranks, openmp_threads, is_bound):
    run_ranks(
        f"""
        import os, torch, torch.distributed as dist, torch_pjrt
        from torch_pjrt._platforms.cpu import threads
        bound = {{}}
        os.sched_getaffinity, os.sched_setaffinity = lambda _: set(range(7)), bound.__setitem__
        torch.get_num_threads = lambda: {openmp_threads}
        dist.init_process_group("xla")
        assert threads.count() == 3 and "PJRT_NPROC" not in os.environ
        assert bound.get(os.getpid()) == ([[0, 1, 2], [3, 4, 5]][dist.get_rank()] if {is_bound} else None)
        """
    )


@pytest.mark.slow
def test_under_srun_a_rank_sets_its_device_before_and_after_the_group_starts(run_ranks):
    run_ranks(
        """
        import os, jax, torch, torch.distributed as dist, torch_pjrt
        local = os.environ["SLURM_LOCALID"] = os.environ.pop("LOCAL_RANK")
        del os.environ["LOCAL_WORLD_SIZE"]
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        torch.xla.set_device(int(local))
        dist.init_process_group("xla")
        torch.xla.set_device(torch.device("xla", int(local)))
        total = torch.ones((), device="xla")
        dist.all_reduce(total)
        assert (total.item(), total.device.index) == (2, 0)
        assert jax.config.values["jax_cuda_visible_devices"] == local
        """
    )


@pytest.mark.parametrize(
    ("variables", "before", "after"),
    [
        ({"PJRT_DEVICE": "CPU"}, "tpu,cpu", "cpu"),
        ({"PJRT_DEVICE": "CPU"}, None, "cpu"),
        ({"PJRT_DEVICE": "CPU", "JAX_PLATFORMS": "tpu,cpu"}, "tpu,cpu", "tpu,cpu"),
        ({"PJRT_DEVICE": "CPU"}, "cuda", "cuda"),
        ({}, "tpu,cpu", "tpu,cpu"),
    ],
)
def test_pjrt_device_cpu_wins_unless_the_user_has_told_jax(monkeypatch, variables, before, after):
    values = {"jax_platforms": before}
    config = SimpleNamespace(values=values, update=values.__setitem__)
    monkeypatch.setattr(client, "os", SimpleNamespace(environ=variables))
    monkeypatch.setattr(client, "jax", SimpleNamespace(config=config, local_devices=lambda: [values["jax_platforms"]]))
    found = client.devices.__wrapped__()
    monkeypatch.undo()
    assert found == (after,)
