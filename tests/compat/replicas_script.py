"""A script for torch_xla that test_torch_xla.py runs on three replicas. In the end one of them raises."""

import copy
import functools
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_backend
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from torch_xla.distributed import fsdp
from torch_xla.distributed.fsdp.wrap import size_based_auto_wrap_policy


def data(of):
    return torch.arange(6.0).view(2, 3) + 10 * of


def check(found, expected):
    torch.testing.assert_close(found, expected, check_device=False)


def collectives(index, mine):
    everyone, total = [data(each) for each in range(3)], data(1) * 3
    check(xm.all_reduce(xm.REDUCE_SUM, mine, scale=0.5), total / 2)
    listed = [mine.clone(), torch.tensor(index).to(mine.device)]
    xm.all_reduce(xm.REDUCE_MAX, listed)
    check([*listed, mine], [data(2), torch.tensor(2), data(index)])
    check(xm.all_reduce("sum", mine, groups=[[2, 0], [1]]), data(1) if index == 1 else data(0) + data(2))
    check(xm.all_gather(mine, 1), torch.cat(everyone, 1))
    check(xm.all_gather(mine, groups=[[2, 0], [1]]), data(1) if index == 1 else torch.cat([data(2), data(0)]))
    check(xm.reduce_scatter("sum", mine, 2.0, 1, 3), 2 * total[:, index, None])
    several = [mine, mine[:1].long(), mine * 2]
    check(xm.reduce_scatter_bucketized("sum", several, 1.0, 1, 3), xm.reduce_scatter("sum", several, 1.0, 1, 3))
    check(xm.all_to_all(mine, 1, 0, 3), torch.cat([each[:, index, None] for each in everyone]))
    check(xm.collective_permute(mine, [[0, 1], [1, 2]]), data(index - 1) if index else torch.zeros(2, 3))
    xm.collective_broadcast([mine], 2)
    check(mine, data(2))
    with torch_xla.compile(full_graph=True):
        doubled = xm.all_reduce("sum", mine * 2)
    check(doubled, data(2) * 6)


def fully_sharded(index, folder):
    torch.manual_seed(0)
    host = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))
    policy = functools.partial(size_based_auto_wrap_policy, min_num_params=10)
    model = fsdp.XlaFullyShardedDataParallel(copy.deepcopy(host), auto_wrap_policy=policy, flatten_parameters=True)
    assert model[0].module.weight.to_local().shape == ([2, 2, 1][index], 3)
    model(data(index).to("xla") / 30).square().mean().backward()
    host(torch.cat([data(each) for each in range(3)]) / 30).square().mean().backward()
    check(model.clip_grad_norm_(0.1), torch.nn.utils.clip_grad_norm_(host.parameters(), 0.1))
    for each in (model, host):
        torch.optim.SGD(each.parameters(), lr=1).step()

    state = {"model": model.state_dict(), "shard_metadata": model.get_shard_metadata()}
    xm.save(state, f"{folder}/rank-{index}.pth", master_only=False)
    xm.rendezvous("saved")
    if index == 0:
        _, path = fsdp.consolidate_sharded_model_checkpoints(f"{folder}/rank")
        check(torch.load(path)["model"], dict(host.state_dict()))
        with pytest.raises(ValueError, match=r"found those of \[0, 2\]"):
            fsdp.consolidate_sharded_model_checkpoints(f"{folder}/rank", "-[02].pth")


def main(index, greeting, wrapped, folder):
    assert (greeting, xr.global_ordinal(), xr.local_ordinal(), xr.world_size()) == ("hello", index, index, 3)
    assert (torch_xla.device_count(), xr.global_device_count(), xr.local_device_count()) == (1, 3, 3)
    assert xm.is_master_ordinal() == (index == 0)
    weight = wrapped.to(torch_xla.device()).weight
    assert weight.is_xla
    check(xm.all_gather(weight), weight.repeat(3, 1))  # as it was drawn only once
    collectives(index, data(index).to(torch_xla.device()))
    assert xm.rendezvous("here", b"x" * 99 * index) == [b"x" * 99 * each for each in range(3)]
    assert xm.mesh_reduce("sum", torch.tensor(index).to("xla"), sum) == 3
    with pytest.raises(RuntimeError, match="different rendezvous"):
        xm.rendezvous(str(index))

    dist.init_process_group("xla", init_method="xla://")
    summed = data(dist.get_rank()).to("xla")
    dist.all_reduce(summed)
    check(summed, data(1) * 3)
    fully_sharded(index, folder)
    xm.master_print("checked", flush=True)
    xm.rendezvous("the end")
    if index == 1:
        raise ZeroDivisionError("on purpose")
    dist.barrier()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch_xla.launch(main, args=("hello", xmp.MpModelWrapper(torch.nn.Linear(3, 2)), folder))
