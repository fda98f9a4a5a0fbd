"""Random programs of views, writes, dtype changes, reads and syncs do on the device what they do on the CPU."""

import itertools
import random

import forced_padding
import pytest
import torch
from support import late

import torch_pjrt
from torch_pjrt._execute import values
from torch_pjrt._passes import parts
from torch_pjrt._schedule import blocks
from torch_pjrt._shapes.rules import arrays

DTYPES = [torch.float32, torch.float64, torch.int64, torch.int32, torch.int16, torch.uint8, torch.bool]


def any_dim(r, x):
    return r.randrange(max(1, x.ndim))


def sliced(r, x, _):
    return x[tuple(slice(r.randrange(size // 2 + 1), None, r.choice([1, 1, 2, 3])) for size in x.shape)]


def strided(r, x, _):
    return x.as_strided([r.randint(1, 3), r.randint(1, 3)], [r.randint(0, 5), r.randint(0, 3)], r.randint(0, 3))


def like(x, y):
    """Values from `y`, in the shape of `x`."""
    return y.flatten().repeat(x.numel())[: x.numel()].view(x.shape).to(x.dtype)


def bitcast(r, x, _):
    """Between integers only: other bit patterns can be denormal or not valid."""
    return x.view(r.choice(DTYPES[2:6])) if x.dtype in DTYPES[2:6] else x


def writable(x):
    """The CPU's result of a write is undefined where a tensor overlaps itself."""
    places = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride(), x.storage_offset())
    return x if places.unique().numel() == x.numel() else x.clone()


STEPS = [
    sliced,
    sliced,
    strided,
    bitcast,
    lambda r, x, y: x.permute(r.sample(range(x.ndim), x.ndim)),
    lambda r, x, y: x.select(any_dim(r, x), r.choice([0, -1])),
    lambda r, x, y: x.reshape(-1, r.choice([1, 2, 3])),
    lambda r, x, y: x.diagonal(r.randint(-1, 1)),
    lambda r, x, y: x.unfold(any_dim(r, x), 2, r.randint(1, 3)),
    lambda r, x, y: x.expand(2, *x.shape),
    lambda r, x, y: x.detach().transpose_(0, -1),
    lambda r, x, y: x.contiguous(),
    lambda r, x, y: x.clone(),
    lambda r, x, y: x.clamp(0, 100).to(r.choice(DTYPES)),
    lambda r, x, y: x + like(x, y.clamp(0, 100)),
    lambda r, x, y: x.flip(any_dim(r, x)),
    lambda r, x, y: writable(x).add_(r.randint(1, 3)),
    lambda r, x, y: writable(x).fill_(r.randint(0, 9)),
    lambda r, x, y: writable(x).copy_(like(x, y.clamp(0, 100))),
    lambda r, x, y: writable(x).copy_(like(x, y.clamp(0, 100)).cpu()),
    lambda r, x, y: writable(x).masked_fill_(like(x, y > 5).bool(), 1),
    lambda r, x, y: torch.maximum(x.clone(), like(x, y.clamp(0, 100)), out=writable(x)),
    lambda r, x, y: x.cpu().clone().to(x.device),
    lambda r, x, y: torch_pjrt.sync() or x,
]


def run(seed, device):
    r = random.Random(seed)
    tensors = [
        torch.arange(n).view(shape).to(device, r.choice(DTYPES[:5])) for n, shape in ((24, (2, 3, 4)), (30, (5, 6)))
    ]
    errors = []
    for _ in range(25):
        step, x, y = r.choice(STEPS), r.choice(tensors[-4:] + tensors[:2]), r.choice(tensors)
        try:
            result = step(r, x, y)
        except (RuntimeError, IndexError) as error:
            errors.append((len(tensors), type(error)))
        else:
            tensors += [result] if 0 < result.numel() <= 200 else []
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return {
        "errors": errors,
        "layouts": [(t.dtype, t.shape, t.stride(), t.storage_offset()) for t in tensors],
        "aliasing": [a == b for a, b in itertools.combinations(storages, 2)],
        "values": [tensor.tolist() for tensor in tensors],
    }


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_compiled(seed):
    assert run(seed, "xla") == run(seed, "cpu")
    assert not torch_pjrt.metrics().fallbacks


@pytest.mark.cpu_platform
@pytest.mark.parametrize("seed", range(100, 140))
def test_replayed(seed, replayed):
    assert run(seed, "xla") == run(seed, "cpu")
    assert torch_pjrt.metrics().replays


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(300, 308))
def test_with_every_size_padded(seed, state, monkeypatch):
    forced_padding.install(monkeypatch.setattr)
    assert run(seed, "xla") == run(seed, "cpu")
    assert torch_pjrt.metrics().padded_runs


# These do the same whatever the sizes of their two matrices are, so that their graphs are a family.
STEPS_FOR_ANY_SIZE = [
    lambda x, y: x.T,
    lambda x, y: x[1:] if len(x) > 4 else torch.cat([x, x]),
    lambda x, y: x.flip(0),
    lambda x, y: x.cumsum(1) % 7,
    lambda x, y: x.sort(0).values,
    lambda x, y: x - x.amax(0),
    lambda x, y: x + y.sum() % 5,
    lambda x, y: x @ x.T % 11,
    lambda x, y: x.flatten().flip(0).view(x.shape),
    lambda x, y: x[y[:, 0].long() % 2],
    lambda x, y: torch.cat([x, x[:, -1:]], 1),
    lambda x, y: x.tril().roll(1, 1),
    lambda x, y: torch.nn.functional.pad(x, (1, 2), value=3),
    lambda x, y: (x[:, ::2].add_(1), x)[1],
    lambda x, y: (x[-1].zero_(), x)[1],
    lambda x, y: x + x.argmax(1, keepdim=True),
    lambda x, y: torch_pjrt.sync() or x,
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_with_sizes_that_change(seed, state, monkeypatch):
    monkeypatch.setattr(values, "blank", forced_padding.poisoned)
    monkeypatch.setattr(arrays, "unused", forced_padding.poison)

    def program(start):
        r, tensors = random.Random(seed), [start]
        for _ in range(7):
            tensors.append(r.choice(STEPS_FOR_ANY_SIZE)(tensors[-1], r.choice(tensors)))
        return [(tensor.stride(), tensor.tolist()) for tensor in tensors]

    r = random.Random(seed)
    for _ in range(6):
        start = torch.randint(9, (r.randint(12, 24), r.randint(12, 24))).float()
        assert program(start.to("xla")) == program(start)
    assert torch_pjrt.metrics().padded_runs


@pytest.fixture
def random_blocks(state, monkeypatch):
    def into_blocks(graph, _policy, _turns_vary):
        steps = parts.without_dead(list(parts.by_element(list(graph.statements()))), graph.outputs)
        if len(steps) < 5:
            return None
        edges = sorted(random.Random(graph.digest).sample(range(1, len(steps)), 2))
        return [steps[start:end] for start, end in itertools.pairwise([0, *edges, len(steps)])]

    monkeypatch.setattr(blocks, "into_blocks", into_blocks)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(200, 212))
def test_in_blocks(seed, random_blocks):
    assert run(seed, "xla") == run(seed, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("in_blocks", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_a_failure_loses_no_old_tensor_and_never_reaches_a_value(seed, in_blocks, request):
    """Each turn adds a bit of its own to a total, by way of a lookup. One lookup is bad, and later ones may use it."""
    r = random.Random(seed)
    request.getfixturevalue("random_blocks") if in_blocks else None
    table, totals = torch.tensor([0, 0]).to("xla"), [torch.tensor([0]).to("xla") for _ in range(2)]
    bad_turn, bad_lookup, rows, errors = r.randrange(8), None, [], 0
    required, forbidden = [0, 0], 0
    for turn in range(12):
        row, is_bad = table[late([5 if turn == bad_turn else 1])], turn == bad_turn
        bad_lookup = row if is_bad else bad_lookup
        if rows and r.random() < 0.4:
            earlier, was_bad = r.choice(rows)
            row, is_bad = earlier.clone().add_(row), is_bad or was_bad
        rows.append((row, is_bad))
        which = r.randrange(2)
        totals[which].add_(row + (1 << turn))
        required[which] |= (turn < bad_turn) << turn
        forbidden |= is_bad << turn
        try:
            r.choice([torch_pjrt.sync, torch_pjrt.sync, totals[0].cpu, *[int] * 4])()
        except IndexError:
            errors += 1
    try:
        torch.xla.synchronize()
    except IndexError:
        errors += 1
    assert errors
    for total, bits in zip(totals, required):
        assert (total.item() & bits, total.item() & forbidden) == (bits, 0)
    with pytest.raises(IndexError):
        bad_lookup.item()
    assert all(row.item() == 0 for row, _ in rows[:bad_turn])
