"""What each rank checks in test_joint_steps.py: a seeded step of collectives, in which ranks differ at random.

Each rank also follows all the ranks' values on the CPU.
"""

import contextlib
import os
import random

import pytest
import torch
import torch.distributed as dist

import torch_pjrt
from torch_pjrt._distributed import pending

dist.init_process_group("xla")
rank, size = dist.get_rank(), dist.get_world_size()
store = dist.distributed_c10d._get_default_store()
# Each is a way to part the ranks into groups. Four ranks form a grid.
PARTINGS = [[list(range(size))], *([[[0, 1], [2, 3]], [[0, 2], [1, 3]]] if size == 4 else [])]
GROUPS = [dist.new_subgroups_by_enumeration(parting)[0] for parting in PARTINGS]
LENGTH, TURNS = 12 * size, 5
EVENTS = ["reads", "keeps", "computes", "has another length", "has another number", "waits", "has a bad index", "skips"]


def exchanged(kind, x, group):
    count, result = group.size(), torch.empty_like(x)
    if kind == "all_reduce":
        dist.all_reduce(result := x / count, group=group)
    elif kind == "broadcast":
        dist.broadcast(result := x.clone(), group_src=1, group=group)
    elif kind == "all_gather":
        dist.all_gather(list(result.chunk(count)), x[: LENGTH // count], group)
    elif kind == "reduce_scatter":
        dist.reduce_scatter(result[: LENGTH // count], list(x.chunk(count)), dist.ReduceOp.AVG, group)
        result[LENGTH // count :] = x[LENGTH // count :]
    else:
        dist.all_to_all_single(result, x, group=group)
    return result


def expected_of(kind, rows, place):
    part = LENGTH // len(rows)
    mine = slice(place * part, (place + 1) * part)
    return {
        "all_reduce": rows.mean(0),
        "broadcast": rows[1],
        "all_gather": rows[:, :part].flatten(),
        "reduce_scatter": torch.cat([rows.mean(0)[mine], rows[place, part:]]),
        "all_to_all": rows[:, mine].flatten(),
    }[kind]


def local_work(x, of, event):
    """It starts at a place that differs between the ranks."""
    length, start = 4 + (event == "has another length"), of + (event == "has another number")
    return (x * 3).sin() + x[start : start + length].mean()


def on_cpu(turns, rows, odd):
    for turn, (kind, parting) in enumerate(turns):
        rows = torch.stack([local_work(rows[each], each, odd.get((each, turn))) for each in range(size)])
        places = {each: (group, place) for group in PARTINGS[parting] for place, each in enumerate(group)}
        rows = torch.stack([expected_of(kind, rows[places[each][0]], places[each][1]) for each in range(size)])
    return rows


def on_device(turns, x, odd, key):
    kept = []
    for turn, (kind, parting) in enumerate(turns):
        event = odd.get((rank, turn))
        x = local_work(x, rank, event)
        if event == "has a bad index":
            x = x + x[(x[:1] * 0 + LENGTH).long()]
        x = x if event == "skips" else exchanged(kind, x, GROUPS[parting])
        if event in ("reads", "waits"):
            x.cpu()
        kept += [x] if event == "keeps" else [x.cos()] if event == "computes" else []
        if event == "waits":
            store.set(key, "")
        elif "waits" in [each for (_, when), each in odd.items() if when == turn]:
            store.wait([key])  # with its collective still pending
    return x.cpu()


def recover():
    for _ in range(2):
        with contextlib.suppress(IndexError, dist.DistBackendError):
            torch.xla.synchronize()
    for group in GROUPS:
        dist.barrier(group)


def run(seed, steps):
    chance = random.Random(seed)
    kinds = ["all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"]
    # A failure is to reach every rank.
    turns = [(kind, chance.randrange(len(GROUPS))) for kind in chance.sample(kinds, TURNS - 1)] + [("all_reduce", 0)]
    events = [None] * 3 + EVENTS + chance.choices([None, *EVENTS[:5]], k=steps)
    for step, event in enumerate(events):
        rows = torch.randn(size, LENGTH, generator=torch.Generator().manual_seed(step))
        # A rank that skips the last collective is found out by the barrier.
        odd = {(chance.randrange(size), TURNS - 1 if event == "skips" else chance.randrange(TURNS)): event}
        if event in EVENTS[:5]:
            odd[chance.randrange(size), chance.randrange(TURNS)] = chance.choice(EVENTS[:5])
        pending.PATROL_SECONDS = 0.02 if event == "waits" else 1
        if event in ("has a bad index", "skips"):
            with pytest.raises((IndexError, dist.DistBackendError), match=r"out of|ranks differ"):
                on_device(turns, rows[rank].to("xla"), odd, None)
                dist.barrier(GROUPS[0])
            recover()
        else:
            found = on_device(turns, rows[rank].to("xla"), odd, f"{seed} {step}")
            torch.testing.assert_close(found, on_cpu(turns, rows, odd)[rank], atol=1e-3, rtol=0)
    for _ in range(8):
        before = torch_pjrt.metrics().executions
        found = on_device(turns, rows[rank].to("xla"), {}, None)
    assert torch_pjrt.metrics().executions - before == 1
    torch.testing.assert_close(found, on_cpu(turns, rows, {})[rank], atol=1e-3, rtol=0)


def a_check_inside_the_one_program_fails_every_rank():
    total = torch.zeros(LENGTH).to("xla")
    for step in range(5):
        index = torch.tensor([LENGTH * (step == 3 and rank == 1)], dtype=torch.float32).to("xla").add(0.0).long()
        before = torch_pjrt.metrics().executions
        dist.all_reduce(picked := torch.ones(LENGTH, device="xla")[index].repeat(LENGTH))
        total += picked
        with (
            pytest.raises(IndexError if rank == 1 else dist.DistBackendError) if step == 3 else contextlib.nullcontext()
        ):
            picked.cpu()
        assert step < 2 or torch_pjrt.metrics().executions - before == 1
    assert total.tolist() == [4 * size] * LENGTH


a_check_inside_the_one_program_fails_every_rank()
for each in map(int, os.environ["SEEDS"].split()):
    run(each, int(os.environ["STEPS"]))
dist.destroy_process_group()
print("checked")
