import random

import pytest
import torch
import torch.nn.functional as F
from support import ON_CPU_PLATFORM, assert_matches_cpu, late

import torch_pjrt


def random_subscript(rng, shape):
    """Mostly valid. Tensors are paired with whether they go to the device."""
    parts, dim, count = [], 0, rng.randint(0, 3)
    while dim < len(shape) and (not parts or rng.random() < 0.8):
        size, kind = shape[dim], rng.choice(["slice", "int", "new", "positions", "positions", "mask", "mask"])
        width = rng.randint(1, len(shape) - dim) if kind == "mask" else int(kind != "new")
        if kind == "mask":
            mask = torch.zeros(shape[dim : dim + width], dtype=torch.bool)
            mask.view(-1)[torch.randperm(mask.numel())[: rng.choice([count, count, count, 1, 2])]] = True
            parts.append((mask, rng.random() < 0.8))
        elif kind == "positions":
            reach = max(1, size + (rng.random() < 0.15))
            positions = torch.randint(-reach, reach, rng.choice([(count,), (count,), (1,), (2, 1)]))
            parts.append((positions.to(rng.choice([torch.int64, torch.int32])), rng.random() < 0.8))
        else:
            plain = {"slice": slice(rng.randint(0, 1), None, rng.randint(1, 2)), "int": -1, "new": None}
            parts.append((plain[kind], False))
        dim += width
    return parts


def repeats_a_place(x, parts):
    try:
        places = torch.arange(x.numel()).view(x.shape)[tuple(part for part, _ in parts)]
    except IndexError:
        return False
    return len(places.unique()) < places.numel()


def random_case(seed):
    """A function of the device, which reads, assigns or accumulates at a random subscript."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    x = torch.randn([rng.choice([1, 2, 3, 4, 4]) for _ in range(rng.randint(1, 4))]).transpose(0, -1)
    parts = random_subscript(rng, x.shape)
    action = rng.choice(["read", "fill", "assign", "assign", "gradient"])
    try:
        selected = x[tuple(part for part, _ in parts)].shape
    except IndexError:
        selected = ()
    sizes = [rng.choice([size] * 12 + [1, 1, size + 1]) for size in selected][rng.randint(0, 1) :]
    values = torch.randn(sizes)
    if action == "assign" and not ON_CPU_PLATFORM and repeats_a_place(x, parts):
        action = "fill"  # which of the writes wins is undefined

    def run(device):
        y = x.to(device, copy=True)
        subscript = tuple(part.to(device) if moves else part for part, moves in parts)
        if action == "read":
            return y[subscript].cpu()
        if action == "gradient":
            return torch.autograd.grad(y.requires_grad_()[subscript].square().sum(), y)[0].cpu()
        y[subscript] = 7.0 if action == "fill" else values.to(device)
        return y.cpu()

    return run


def assert_same_outcome(run):
    try:
        wanted = run("cpu")
    except (IndexError, RuntimeError):
        with pytest.raises((IndexError, RuntimeError), match=r"shape|size|bounds"):
            run("xla")
    else:
        torch.testing.assert_close(run("xla"), wanted)


@pytest.mark.parametrize("seed", range(40))
def test_random_subscripts_match_the_cpu(seed):
    assert_same_outcome(random_case(seed))
    assert not torch_pjrt.metrics().fallbacks


def test_assignment_under_masks_does_not_cut():
    def assign(x, rows, columns, three):
        x = x.clone()
        x[x < 0] = 0
        x[rows] = x[0] + 1
        x[:, columns] = three
        x[rows, columns] = 5.0
        x.index_put_((rows,), three.T, accumulate=True)
        x.masked_scatter_(x > 4, torch.arange(16.0, device=x.device))
        assert torch_pjrt.metrics().executions == 0
        return x

    rows, columns = torch.tensor([True, False, True, True]), torch.tensor([True, True, False, True])
    assert_matches_cpu(assign, torch.randn(4, 4), rows, columns, torch.randn(4, 3))
    assert torch_pjrt.metrics().executions == 1


def test_a_mask_is_never_taken_for_positions():
    def assign(x, mask):
        return torch.ops.aten.index_put.out(x, [mask], x[0], out=torch.empty_like(x))

    assert_matches_cpu(assign, torch.randn(3), torch.tensor([False, False, True]), native=False)


def test_too_few_values_for_a_mask_raise_and_write_nothing():
    x = torch.arange(5.0).to("xla")
    x[x > 1] = torch.ones(2, device="xla")
    with pytest.raises(RuntimeError, match="the 3 elements that the mask selects"):
        x.cpu()
    assert x.tolist() == [0, 1, 2, 3, 4]


OUT_OF_RANGE = {
    "index": lambda x, i: x[i],
    "index_put": lambda x, i: x.index_put((i,), x[0]),
    "index_put beside a mask": lambda x, i: x.index_put((i, x[0] > 0), x[0, 0]),
    "index_select": lambda x, i: x.index_select(0, i),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "index_fill": lambda x, i: x.index_fill(0, i, 1),
    "index_reduce": lambda x, i: x.index_reduce(0, i, x[:2], "amax"),
    "take": lambda x, i: x[:, 0].take(i),
    "put": lambda x, i: x[:, 0].put(i, x[0, :2]),
    "gather": lambda x, i: x.gather(0, i[None]),
    "scatter": lambda x, i: x.scatter(0, i[None], 1),
    "scatter_add": lambda x, i: x.scatter_add(0, i[None], x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i[None], x, "mean"),
    "embedding": lambda x, i: F.embedding(i, x),
    "one_hot": lambda x, i: F.one_hot(i, 4),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_an_index_out_of_range_raises_by_the_next_read(name):
    x, function = torch.arange(12.0).view(4, 3), OUT_OF_RANGE[name]
    for index in (4, -5, 2**32 + 1):
        with pytest.raises((IndexError, RuntimeError), match=f"index {index} is out of bounds for size 4"):
            function(x.to("xla"), late([1, index])).cpu()
    assert_matches_cpu(function, x, torch.tensor([1, 3]))
