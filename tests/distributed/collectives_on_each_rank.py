"""What each of three ranks checks in test_process_group.py."""

import math
import os
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.nn.parallel import DistributedDataParallel

import torch_pjrt
from torch_pjrt._runtime import client

dist.init_process_group("xla")
rank, ranks = dist.get_rank(), range(3)


def data(of, dtype=torch.float32):
    return (torch.arange(6).view(3, 2) + 10 * of + 1).to(dtype)


def check(found, expected):
    torch.testing.assert_close(found, expected, check_device=False, rtol=0, atol=0, equal_nan=True)


def reductions(device):
    everyone = torch.stack([data(each) for each in ranks])
    for op, fold in [
        (ReduceOp.SUM, torch.sum),
        (ReduceOp.AVG, torch.mean),
        (ReduceOp.MAX, torch.amax),
        (ReduceOp.PRODUCT, torch.prod),
    ]:
        whole, part = data(rank).to(device), torch.empty(1, 2, device=device)
        dist.reduce_scatter_tensor(part, whole, op)
        dist.all_reduce(whole, op)
        check([whole, part[0]], [fold(everyone, 0), fold(everyone, 0)[rank]])
    part, at_root = torch.empty(2, device=device), data(rank).to(device)
    dist.reduce_scatter(part, list(at_root))
    dist.reduce(at_root, 1)
    check([part, at_root], [everyone.sum(0)[rank], everyone.sum(0) if rank == 1 else data(rank)])


def movements(device):
    mine = data(rank).to(device)
    listed, joined = [torch.empty_like(mine) for _ in ranks], mine.new_empty(9, 2)
    dist.all_gather(listed, mine)
    dist.all_gather_into_tensor(joined, mine)
    check([listed, joined], [[data(each) for each in ranks], torch.cat([data(each) for each in ranks])])
    swapped = torch.empty_like(mine)
    dist.all_to_all_single(swapped, mine)
    check(swapped, torch.stack([data(each)[rank] for each in ranks]))
    uneven = mine.new_empty(3 * rank)
    dist.all_to_all_single(uneven, mine[:, 0], [rank] * 3, [0, 1, 2])
    check(uneven, torch.cat([data(each)[:, 0].split([0, 1, 2])[rank] for each in ranks]))
    dist.all_to_all(listed, [mine + each for each in ranks])
    check(listed, [data(each) + rank for each in ranks])
    dist.broadcast(mine, 2)
    check(mine, data(2))


def dtypes_and_layouts():
    for dtype in (torch.bool, torch.int64, torch.bfloat16, torch.float64, torch.complex64):
        summed, sent = data(rank, dtype).to("xla"), data(rank, dtype).to("xla")
        dist.all_reduce(summed)
        dist.broadcast(sent, 1)
        dist.scatter(row := sent.new_empty(2), list(sent) if rank == 2 else None, 2)
        check(row, data(1, dtype)[rank])
        check([summed, sent], [data(0, dtype) + data(1, dtype) + data(2, dtype), data(1, dtype)])
    base = data(rank).to("xla")
    dist.all_reduce(base[:, 1])
    check(base, torch.stack([data(rank)[:, 0], data(1)[:, 1] * 3], 1))
    unlike_strides = (data(rank).T.contiguous().T if rank else data(rank)).to("xla")
    dist.all_reduce(unlike_strides, async_op=True).wait()
    check(unlike_strides, data(1) * 3)
    large, zero = torch.tensor(2**60 + rank).to("xla"), torch.tensor(-0.0).to("xla")
    extreme = torch.tensor([math.nan if rank == 1 else rank, rank], dtype=torch.float32).to("xla")
    dist.all_reduce(large)
    dist.broadcast(zero, 0)
    dist.all_reduce(extreme, ReduceOp.MIN)
    dist.all_reduce(torch.empty(0, device="xla"))
    check([large.item(), zero.cpu().signbit().item(), extreme], [3 * 2**60 + 3, True, torch.tensor([math.nan, 0])])


def objects():
    everyone, at_root, sent, mine = [None] * 3, [None] * 3, [{"from": rank}], [None]
    dist.all_gather_object(everyone, "x" * rank)
    dist.gather_object(rank, at_root if rank == 1 else None, 1)
    dist.broadcast_object_list(sent, 2)
    dist.scatter_object_list(mine, ["a", "bb", "ccc"], 0)
    assert (everyone, sent, mine) == (["", "x", "xx"], [{"from": 2}], [["a", "bb", "ccc"][rank]])
    assert rank != 1 or at_root == [0, 1, 2]


def subgroups():
    for members in ([0, 2], [1], [1, 2]):
        group = dist.new_group(members)
        if rank in members:
            summed, sent = data(rank).to("xla"), data(rank).to("xla")
            dist.all_reduce(summed, group=group)
            dist.broadcast(sent, members[-1], group=group)
            check([summed, sent], [sum(map(data, members)), data(members[-1])])
    dist.barrier()


def gloo_refuses_the_device():
    group, tensor = dist.new_group(backend="gloo"), data(rank).to("xla")
    for call in (dist.all_reduce, lambda t, group: dist.broadcast(t, 0, group)):
        with pytest.raises(RuntimeError, match="xla"):
            call(tensor, group=group)


def bad_calls_leave_the_group_working():
    mine = data(rank).to("xla")
    with pytest.raises(ValueError, match=r"3 outputs of 6 elements each, got sizes \[6, 6\]"):
        dist.all_gather([mine, mine], mine)
    with pytest.raises(TypeError, match="BAND"):
        dist.all_reduce(mine, ReduceOp.BAND)
    with pytest.raises(ValueError, match="but expect"):
        dist.all_to_all_single(torch.empty_like(mine), mine, [1, 1, 1], [0, 1, 2])
    dist.barrier()


def between_two_ranks(device):
    after, before = (rank + 1) % 3, (rank - 1) % 3
    mine, whole, base = data(rank).to(device), data(0).to(device), data(0).to(device)
    requests = [dist.P2POp(dist.irecv, whole, before), dist.P2POp(dist.isend, mine, after)]
    for work in dist.batch_isend_irecv(requests):
        work.wait()
    sent = [dist.isend(mine[:, 0], after, tag=1), dist.isend(mine[:, 1], after, tag=2)]
    mine.zero_()  # what is sent is the value at the call
    dist.recv(base[:, 0], before, tag=2)
    assert dist.recv(base[:, 1], tag=1) == before
    assert all(work.wait() for work in sent)
    check([whole, base], [data(before), data(before).flip(1)])


def the_host_goes_on():
    store, mine = dist.distributed_c10d._get_default_store(), data(rank).to("xla")
    if rank:
        store.wait(["went on"])
    work = dist.all_reduce(mine, async_op=True)
    assert rank or not work.is_completed()
    work.wait()
    dist.all_reduce(mine)
    doubled = mine * 2
    store.set("went on", "")
    check(doubled, data(1) * 18)


def the_host_goes_on_until_it_has_waited():
    """Also in a loop, where the step would become one program."""
    for step in range(4):
        if rank == 1:
            dist.recv(torch.empty(1), 0)
        work = dist.all_reduce(many := data(rank).to("xla").repeat(4, 1), async_op=True)
        assert torch.ones(1, device="xla").item() == 1
        if rank == 0:
            dist.send(torch.ones(1), 1)
        assert work.wait(timedelta(minutes=5) if step else None)
        check(many, data(1).repeat(4, 1) * 3)


def threads_keep_one_order():
    first, second = (data(rank).to("xla").repeat(count, 1) for count in (4, 5))
    dist.all_reduce(first)
    if rank:
        dist.all_reduce(second)
    else:
        (thread := threading.Thread(target=dist.all_reduce, args=[second])).start()
        thread.join()
    check([second, first], [data(1).repeat(count, 1) * 3 for count in (5, 4)])


def results_that_are_dropped_or_index():
    dist.all_reduce(indices := torch.full([20], 1).to("xla"))
    with pytest.raises(IndexError):  # the host knew them only as they were
        data(0).to("xla")[indices].cpu()
    dist.all_reduce(kept := torch.ones(20, device="xla"))
    if rank:
        del kept
    torch.xla.synchronize()


def ranks_that_differ_all_get_an_error():
    for odd_call in (
        lambda x: dist.all_reduce(x[:1]),
        lambda x: dist.all_reduce(x.view(torch.int32)),
        lambda x: dist.all_reduce(x, ReduceOp.MAX),
        lambda x: dist.broadcast(x, 0),
    ):
        (odd_call if rank == 2 else dist.all_reduce)(mine := data(rank).to("xla"))
        with pytest.raises(dist.DistBackendError, match="The ranks differ"):
            mine.cpu()
        dist.barrier()
    if client.platform().is_host:  # where the CPU only stands in for another platform, it flushes them
        dist.all_reduce(tiny := torch.full((3,), 1e-40).to("xla"))
        assert torch.equal(tiny.cpu(), torch.full((3,), 1e-40) * dist.get_world_size())
    picked = data(rank).to("xla")[(torch.ones(1).to("xla") * (9 if rank == 1 else 0)).long()]
    dist.all_reduce(picked)
    with pytest.raises(IndexError if rank == 1 else dist.DistBackendError, match="out of"):
        picked.cpu()
    if rank == 0:
        dist.send(data(0).to("xla"), 1)
    if rank == 1:
        dist.recv(short := torch.empty(5, device="xla"), 0)
        with pytest.raises(dist.DistBackendError, match="rank 0 sent 6 elements"):
            short.cpu()
    dist.all_reduce(mine := data(rank).to("xla"))
    check(mine, data(1) * 3)


def ddp_options():
    for options in ({"gradient_as_bucket_view": True}, {"find_unused_parameters": True, "device_ids": [rank]}):
        torch.manual_seed(rank)
        layers = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.Identity()).to("xla")
        layers.register_buffer("origin", torch.tensor(rank).to("xla"))
        model = DistributedDataParallel(layers, **options)
        for _ in range(3):
            model.zero_grad()
            with model.no_sync():
                model(data(rank).to("xla")).sum().backward()
            model(data(rank).to("xla")).sum().backward()
            torch.testing.assert_close(layers[0].weight.grad.cpu(), 2 * data(1).sum(0).expand(2, 2))
        assert layers.origin.item() == 0


def listening_addresses():
    links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    for table in ("tcp", "tcp6"):
        if os.path.exists(path := f"/proc/self/net/{table}"):
            with open(path) as rows:
                for row in map(str.split, rows):
                    if row[3] == "0A" and any(link.endswith(f"socket:[{row[9]}]") for link in links):
                        yield row[1].partition(":")[0]


if os.path.exists("/proc/self/net"):
    listening = list(listening_addresses())
    assert len(listening) >= (2 if rank == 0 else 1)
    assert all(address.endswith("0100007F") for address in listening), listening
for where in ("xla", "cpu"):
    reductions(where)
    movements(where)
    between_two_ranks(where)
dtypes_and_layouts()
objects()
subgroups()
gloo_refuses_the_device()
bad_calls_leave_the_group_working()
the_host_goes_on()
the_host_goes_on_until_it_has_waited()
threads_keep_one_order()
results_that_are_dropped_or_index()
ranks_that_differ_all_get_an_error()
ddp_options()
assert not torch_pjrt.metrics().fallbacks, torch_pjrt.metrics().fallbacks
dist.destroy_process_group()
print("checked")
