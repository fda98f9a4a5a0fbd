"""What each of four ranks checks in test_process_group.py: torch's own kinds of parallelism, against the CPU."""

import copy
import gc
import os

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import pipelining, tensor
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torch_pjrt

grid = init_device_mesh("xla", (2, 2), mesh_dim_names=("data", "model"))  # it starts the process group
line = init_device_mesh("xla", (4,))
rank = dist.get_rank()
torch.manual_seed(0)
batch = torch.randn(8, 6)
RENAMED = "single" if hasattr(functional, "all_gather_single") else "tensor"  # as torch 2.11 calls them
all_gather, reduce_scatter = (getattr(functional, f"{name}_{RENAMED}") for name in ("all_gather", "reduce_scatter"))


def check(found, expected, tolerance=1e-5):
    def whole(x):
        return x.full_tensor() if isinstance(x, DTensor) else x

    found = torch.utils._pytree.tree_map(whole, found)
    torch.testing.assert_close(found, expected, check_device=False, rtol=tolerance, atol=tolerance)


def models(*layers):
    torch.manual_seed(0)
    host = nn.Sequential(*layers or (nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 6)))
    dist.broadcast_object_list(weights := [host.state_dict()])
    host.load_state_dict(weights[0])
    return host, copy.deepcopy(host).to("xla")


def train(model, optimizer, x, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).float().square().mean().backward()
        optimizer.step()


def train_without_reads(model, optimizer, x, steps=6):
    train(model, optimizer, x, 3)
    before = torch_pjrt.metrics()
    train(model, optimizer, x, steps - 3)
    after = torch_pjrt.metrics()
    for name in ("compiles", "disk_hits", "downloads", "replays"):
        assert getattr(after, name) == getattr(before, name), (name, before, after)


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def placements():
    whole = torch.arange(30.0).view(5, 6)  # no dimension divides evenly
    rows = distribute_tensor(whole + rank, line, [Shard(0)])
    check([rows, rows.redistribute(placements=[Shard(1)]), rows @ rows.T], [whole, whole, whole @ whole.T])
    summed = DTensor.from_local(whole.to("xla"), grid, [Partial(), Replicate()])
    check(summed.redistribute(placements=[Shard(1), Shard(0)]), 2 * whole)


def random_ops():
    torch.manual_seed(1)
    before = torch_pjrt.metrics().downloads
    first, second = (tensor.randn(4, 64, device_mesh=grid, placements=[Shard(0), Replicate()]) for _ in "12")
    dropped = nn.functional.dropout(torch.ones_like(first))
    assert torch_pjrt.metrics().downloads == before
    everyone = all_gather(torch.stack([first, second, dropped]).to_local()[None], 0, line).cpu()
    assert torch.equal(everyone[0], everyone[1]), "replicas draw alike"
    assert everyone[::2, :2].unique().numel() == 2 * 4 * 64, "shards and calls do not"
    assert not torch.equal(everyone[0, 2], everyone[2, 2])
    torch.manual_seed(1)
    check(torch.empty_like(first).normal_().to_local(), everyone[rank, 0])


def both_kinds_of_sharding_with_checkpoints():
    host, model = models()
    parallelize_module(model, grid["model"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=grid["data"])
    optimizer, host_optimizer = adam(model), adam(host)
    x = batch.chunk(2)[grid["data"].get_local_rank()].to("xla")
    train_without_reads(model, optimizer, x, steps=20)
    train(host, host_optimizer, batch, 20)
    check(model.state_dict(), host.state_dict(), 1e-4)

    saving = dcp.async_save(model.state_dict(), checkpoint_id=os.environ["FOLDER"])
    train(model, optimizer, x, 2)  # its collectives mingle with those of the thread that saves
    saving.result()
    other = fully_shard(models()[1], mesh=line)
    dcp.load(other.state_dict(), checkpoint_id=os.environ["FOLDER"])
    check(other.state_dict(), host.state_dict(), 1e-4)

    train(host, host_optimizer, batch, 2)
    check(model.state_dict(), host.state_dict(), 1e-4)
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states.set_model_state_dict(other, host.state_dict() if rank == 0 else {}, options=options)
    check(other.state_dict(), host.state_dict())


def mixed_precision_on_replicas_of_shards():
    host, model = models()
    fully_shard(model, mesh=grid, mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32))
    output = model(batch.chunk(4)[rank].to("xla"))
    assert output.dtype == torch.bfloat16
    output.float().square().mean().backward()
    host(batch).square().mean().backward()
    check([nn.utils.clip_grad_norm_(model.parameters(), 0.1)], [nn.utils.clip_grad_norm_(host.parameters(), 0.1)], 1e-2)
    check([p.grad for p in model.parameters()], [p.grad for p in host.parameters()], 1e-3)


def only_shards_stay_between_steps():
    """With no help from the collector of cycles, which knows nothing of the device's memory."""
    gc.collect()
    gc.disable()
    before = torch.xla.memory_allocated()
    model = fully_shard(nn.Linear(6, 1024, bias=False).to("xla"), mesh=line)
    train(model, torch.optim.SGD(model.parameters()), batch.to("xla"), 3)
    model.zero_grad()
    dist.barrier()
    assert torch.xla.memory_allocated() - before == model.weight.nbytes // 4
    gc.enable()


def batch_norm_and_a_sharded_optimizer():
    host, model = models(nn.Linear(6, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    train_without_reads(nn.parallel.DistributedDataParallel(model), optimizer, batch.chunk(4)[rank].to("xla"))
    train(host, adam(host), batch, 6)
    check(model.state_dict(), host.state_dict(), 1e-4)
    sizes = [0, 1, 3, 4]
    check(model(batch.split(sizes)[rank].to("xla")), host(batch).split(sizes)[rank], 1e-4)


def a_pipeline():
    host, model = models(*(nn.Linear(6, 6) for _ in range(4)))
    stage = pipelining.PipelineStage(model[rank], rank, 4, torch.device("xla"))
    schedule = pipelining.Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    schedule.step(*[batch.to("xla")] * (rank == 0), target=-batch.to("xla"))
    nn.functional.mse_loss(host(batch), -batch).backward()
    check(model[rank].weight.grad, host[rank].weight.grad)


def functional_collectives():
    def exchange(x):
        gathered = all_gather(functional.all_reduce(x.sin(), "sum", line) + x, 0, line)
        scattered = reduce_scatter(gathered, "avg", 0, line)
        return scattered + functional.all_to_all_single(x, None, None, line) + functional.broadcast(x, 1, line)

    rows = batch[:4, :4]
    expected = rows.sin().sum(0) + rows[rank] + rows[:, rank] + rows[1]
    for function in (exchange, torch.compile(exchange, fullgraph=True)):
        check(function(rows[rank].to("xla")), expected)

    def in_place(x):
        dist.all_reduce(y := x * 2)
        return y

    check(torch.compile(in_place, fullgraph=True)(rows[rank].to("xla")), 2 * rows.sum(0))


def a_compiled_sharded_model():
    host, model = models()
    parallelize_module(model, grid["model"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    train_without_reads(torch.compile(model, fullgraph=True), adam(model), batch.to("xla"))
    train(host, adam(host), batch, 6)
    check(model.state_dict(), host.state_dict(), 1e-4)


CHECKS = [
    placements,
    random_ops,
    both_kinds_of_sharding_with_checkpoints,
    mixed_precision_on_replicas_of_shards,
    only_shards_stay_between_steps,
    batch_norm_and_a_sharded_optimizer,
    a_pipeline,
    functional_collectives,
    a_compiled_sharded_model,
]
if __name__ == "__main__":
    for each in CHECKS:
        each()
    assert not torch_pjrt.metrics().fallbacks, torch_pjrt.metrics().fallbacks
    dist.destroy_process_group()
    print("checked")
