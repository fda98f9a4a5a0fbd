import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from support import run_python

from torch_pjrt._distributed import collectives

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def test_collectives_objects_and_subgroups(run_ranks):
    source = Path(__file__).with_name("collectives_on_each_rank.py").read_text()
    assert all("checked" in rank.stdout for rank in run_ranks(source, size=3, GLOO_SOCKET_IFNAME=LOOPBACK))


@pytest.mark.parametrize(
    ("collective", "option"), [("broadcast", 0), ("all_reduce", "SUM"), ("all_gather", None), ("reduce_scatter", "MAX")]
)
def test_no_collective_takes_64_bit_integers(collective, option):
    """DDP starts by sending some, and a TPU refuses such collectives."""
    devices = tuple(jax.devices())
    program = collectives.program(getattr(collectives, collective), option, ((1,),), devices, (4,), np.dtype(np.int64))
    results = re.findall(r"= (.*) (?:all-reduce|all-gather|all-to-all|reduce-scatter)\(", program.as_text())
    assert set(re.findall(r"(\w+)\[", " ".join(results))) == {"u32"}


@pytest.mark.slow
def test_the_kinds_of_parallelism_that_torch_has(run_ranks, tmp_path):
    source = Path(__file__).with_name("parallelism_on_each_rank.py").read_text()
    assert all("checked" in rank.stdout for rank in run_ranks(source, size=4, FOLDER=str(tmp_path)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fate", "device", "message"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "xla", "Rank 1 has exited, died or given up"),
        ("raise KeyError", "cpu", "Rank 1 has exited, died or given up"),
        ("sys.exit(3)", "xla", "Rank 1 has exited, died or given up"),
        ("signal.pause()", "xla", "in group 0 within 3 seconds"),
    ],
    ids=["killed", "raises", "exits", "hangs"],
)
def test_a_rank_that_drops_out_fails_the_other(run_ranks, fate, device, message):
    survivor, _ = run_ranks(
        f"""
        import os, signal, sys, torch, torch.distributed as dist, torch_pjrt
        from torch_pjrt._runtime import watchdog
        watchdog.PATROL_SECONDS = 0.2
        dist.init_process_group("xla")
        def step():
            dist.all_reduce(tensor := torch.ones(32, device={device!r}).sin())
            return tensor.cpu()

        for _ in range(3):
            step()
        dist.barrier()
        if dist.get_rank() == 1:
            {fate}
        watchdog.patience_seconds = 3 if "pause" in {fate!r} else 60
        print("survived", step())
        """,
        check=False,
    )
    assert survivor.returncode == 1
    assert message in survivor.stderr
    assert "survived" not in survivor.stdout


@pytest.mark.slow
def test_a_mesh_over_processes(run_ranks, tmp_path):
    run_ranks(
        f"""
        import pathlib, time, pytest, torch, torch.distributed as dist
        from torch_pjrt import spmd
        from torch_pjrt._runtime import peers, watchdog
        dist.init_process_group("xla")
        rank, mesh = dist.get_rank(), spmd.Mesh((2, 2), ("data", "model"))
        whole = torch.arange(16).view(4, 4) + 2**40
        fed = spmd.from_local(whole.chunk(2)[rank], mesh, ("data", None))
        marked = spmd.mark_sharding(whole.to("xla"), mesh, ("model", "data"))
        assert torch.equal((fed + marked).cpu(), 2 * whole)
        assert torch.equal(spmd.mark_sharding(fed, mesh, (None, "data")).cpu(), whole)

        total = fed.sum()
        assert total.item() == whole.sum().item()
        if rank == 0:  # what is replicated needs no other process
            assert (total * 2).item() == 2 * whole.sum().item()

        # A mesh leaves collectives asynchronous, and its programs do not overtake them.
        ones, marker = torch.ones(3).to("xla"), pathlib.Path({str(tmp_path)!r}) / "went on"
        dist.all_reduce(ones)
        dist.barrier()
        while rank == 1 and not marker.exists():
            time.sleep(0.01)
        dist.all_reduce(ones)
        marker.touch()
        assert (fed.sum().item(), ones.tolist()) == (whole.sum().item(), [4] * 3)
        dist.all_reduce(ones)
        assert torch.equal(marked.cpu(), whole)

        with pytest.raises(RuntimeError, match="The ranks differ"):
            (fed.sum() if rank else fed.amax()).item()
        dist.barrier()

        peers._broken.clear()
        if rank == 0:
            watchdog.patience_seconds = 0.5
            with pytest.raises(RuntimeError, match="did not join in .* within 0.5 seconds"):
                marked.cpu()
            marker.unlink()
        while marker.exists():
            time.sleep(0.01)
        """,
        devices=2,
    )


@pytest.mark.slow
def test_other_backends_are_chosen_as_before_and_a_late_start_is_explained():
    run_python(
        """
        import sys, warnings, pytest, torch, torch.distributed as dist
        before = dict(dist.Backend.default_device_backend_map)
        import torch_pjrt
        assert dist.Backend.default_device_backend_map == {**before, "xla": "xla"}
        for backend in (None, "cpu:gloo"):
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            assert dist.group.WORLD.name() == "gloo"
            dist.destroy_process_group()
        assert "jax" not in sys.modules

        tensor = torch.ones(2, device="xla")
        with pytest.raises(RuntimeError, match="before the first use"):
            dist.init_process_group("xla", store=dist.HashStore(), rank=0, world_size=2)
        dist.init_process_group("xla", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(tensor)
        assert tensor.tolist() == [1, 1]
        """,
        GLOO_SOCKET_IFNAME=LOOPBACK,
    )
