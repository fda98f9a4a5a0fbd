"""Random programs of views, writes, dtype changes, reads and syncs do on the device what they do on the CPU."""

import itertools
import random

import pytest
import torch

import torch_pjrt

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


@pytest.mark.parametrize("seed", range(40))
def test_compiled(seed):
    assert run(seed, "xla") == run(seed, "cpu")
    assert not torch_pjrt.metrics().fallbacks


@pytest.mark.parametrize("seed", range(100, 140))
def test_replayed(seed, auto_mode, state):
    state.history.reason_to_replay = lambda graph: "the test says so"
    assert run(seed, "xla") == run(seed, "cpu")
    assert torch_pjrt.metrics().replays
