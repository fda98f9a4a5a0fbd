"""What each rank checks in test_joint_steps.py: training is one program a step, also after the ranks have differed."""

import contextlib
import copy
import os
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torch_pjrt

dist.init_process_group("xla")
rank, size = dist.get_rank(), dist.get_world_size()
EVENTS = ["reads in the forward pass", "reads in the backward pass", "logs", "saves", "has a short batch"]


class Training:
    def __init__(self, kind):
        splits = 2 if "tensor" in kind else 1
        mesh = init_device_mesh("xla", (size // splits, splits), mesh_dim_names=("data", "model"))
        torch.manual_seed(0)
        self.host = nn.Sequential(*(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)) for _ in range(2)))
        self.layers = self.model = copy.deepcopy(self.host).to("xla")
        for block in self.layers if "tensor" in kind else ():
            parallelize_module(block, mesh["model"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        for part in (*self.layers, self.layers) if "shard" in kind else ():
            fully_shard(part, mesh=mesh["data"])
        if "ddp" in kind:
            self.model = nn.parallel.DistributedDataParallel(
                self.layers, bucket_cap_mb=25 if "compiled" in kind else 0.001
            )
        if "compiled" in kind:
            self.model = torch.compile(self.model)
        self.optimizers = [torch.optim.SGD(each.parameters(), 0.05, 0.5) for each in (self.model, self.host)]
        self.data, self.splits = mesh["data"], splits

    def step(self, event=None, odd=0):
        """Return how many programs it was."""
        before, is_odd = torch_pjrt.metrics().executions, rank == odd
        is_short = [event == "has a short batch" and each == odd // self.splits for each in range(self.data.size())]
        lengths = torch.randint(7, 40, [len(is_short)]) if event == "has other lengths" else [6 - n for n in is_short]
        batches = [torch.randn(int(length), 8) for length in lengths]
        (sum(self.host(batch).square().mean() for batch in batches) / len(batches)).backward()
        output = self.model(batches[self.data.get_local_rank()].to("xla"))
        if is_odd and event == "reads in the forward pass":
            output.sum().item()
        if is_odd and event == "reads in the backward pass":
            output.register_hook(lambda gradient: gradient.cpu().to("xla"))
        (loss := output.square().mean()).backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if is_odd and event == "logs":
            (loss * 2).item()
        if is_odd and event == "saves":
            [(each.to_local() if isinstance(each, DTensor) else each).cpu() for each in self.model.parameters()]
        return torch_pjrt.metrics().executions - before

    def check(self):
        found = [each.full_tensor() if isinstance(each, DTensor) else each for each in self.model.parameters()]
        torch.testing.assert_close(found, list(self.host.parameters()), check_device=False, rtol=1e-4, atol=1e-5)


def ranks_differ_at_random(kind, chance):
    training = Training(kind)
    assert [training.step() for _ in range(8)][-1] == 1
    events = [] if "compiled" in kind else [*EVENTS, *chance.choices([None, *EVENTS], k=int(os.environ["STEPS"]))]
    for event in chance.sample(events, len(events)):
        training.step(event, chance.randrange(size))
    for _ in range(int(os.environ["STEPS"]) * bool(events)):
        training.step("has other lengths")
    assert [training.step() for _ in range(2)][-1] == 1
    training.check()
    return training


def a_rank_misses_a_backward_pass(training):
    """No weight changes, and DDP's buckets can be used again."""
    with pytest.raises(dist.DistBackendError, match="The ranks differ"):
        if rank == 1:
            dist.barrier()
        training.model(torch.ones(6, 8).to("xla")).sum().backward()
        training.optimizers[0].step()
        torch.xla.synchronize()
    with contextlib.suppress(dist.DistBackendError):
        torch.xla.synchronize()
    dist.barrier()
    training.optimizers[0].zero_grad()
    assert [training.step() for _ in range(2)][-1] == 1
    training.check()


def ranks_that_differ_only_at_the_ends_of_a_step_share_the_rest():
    """The shards are uneven, and one rank alone reads the mean loss."""
    torch.manual_seed(0)
    host = nn.Sequential(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 3))
    model = copy.deepcopy(host).to("xla")
    for part in (model[0], model[2], model):
        fully_shard(part)
    optimizers = [torch.optim.SGD(each.parameters(), 0.05) for each in (model, host)]
    for _ in range(6):
        before, batch = torch_pjrt.metrics().executions, torch.randn(size, 4, 8)
        losses = [model(batch[rank].to("xla")).square().mean(), host(batch).square().mean()]
        for loss, optimizer in zip(losses, optimizers):
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if loss.is_xla:
                programs = torch_pjrt.metrics().executions - before
        dist.all_reduce(mean := losses[0].detach())
        mean /= size
        assert rank or mean.item() == pytest.approx(losses[1].item(), rel=1e-5)
    assert programs == (3 if rank else 2)


ranks_that_differ_only_at_the_ends_of_a_step_share_the_rest()
for kind in os.environ["KINDS"].split(","):
    training = ranks_differ_at_random(kind, random.Random(f"{kind} {os.environ['SEEDS']}"))
    if kind == "ddp":
        a_rank_misses_a_backward_pass(training)
assert not torch_pjrt.metrics().fallbacks
dist.destroy_process_group()
print("checked")
