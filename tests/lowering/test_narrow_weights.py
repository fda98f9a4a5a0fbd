"""Products that read a weight at its stored width."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import ON_CPU_PLATFORM, assert_matches_cpu

import torch_pjrt

BF16, F32 = torch.bfloat16, torch.float32
ROWS, LENGTH = 520, 384


def integers(dtype=torch.int8, shape=(ROWS, LENGTH)):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, dtype=dtype)


def scales(*shape, dtype=BF16):
    return (torch.rand(shape) / 64).to(dtype)


def in_groups(q, zeros, factors, dtype):
    return ((q.view(*zeros.shape[:2], -1).to(dtype) - zeros.to(dtype)) * factors).to(dtype).view(q.shape)


def halves(packed, factors, shifts, dtype):
    numbers = torch.cat([(packed & 15) >> 0, (packed & 240) >> 4])
    return (factors.to(dtype) * numbers).sub_(shifts.to(dtype)).view(ROWS, LENGTH)


GROUPS = (ROWS, LENGTH // 32, 1)
# How a weight is widened to a dtype, and what it is stored as.
ENCODINGS = {
    "int8": (lambda q, dtype: q.to(dtype), lambda: [integers()]),
    "a scale for all": (lambda q, s, dtype: q.to(dtype) * s, lambda: [integers(), scales()]),
    "a scale for each row": (
        lambda q, s, dtype: (s * q).to(dtype),
        lambda: [integers(torch.uint8), scales(ROWS, 1, dtype=F32)],
    ),
    "groups": (in_groups, lambda: [integers(), integers(shape=GROUPS), scales(*GROUPS, dtype=F32)]),
    "e4m3": (
        lambda q, s, dtype: q.to(dtype) * s,
        lambda: [torch.randn(ROWS, LENGTH).to(torch.float8_e4m3fn), scales(ROWS, 1)],
    ),
    "e5m2": (lambda q, dtype: q.to(dtype), lambda: [torch.randn(ROWS, LENGTH).to(torch.float8_e5m2)]),
    "float16": (lambda w, dtype: w.float(), lambda: [torch.randn(ROWS, LENGTH).half()]),
    "two to a byte": (
        halves,
        lambda: [integers(torch.uint8, (ROWS * 3, 64)), scales(ROWS * 6, 1), scales(ROWS * 6, 1)],
    ),
}


def assert_is_product(result, x, weight):
    """It is as near to the exact product as one rounding and a sum in float32 allow."""
    exact, sizes = x.double() @ weight.double().T, x.double().abs() @ weight.double().abs().T
    assert ((result.cpu().double() - exact).abs() <= torch.finfo(result.dtype).eps * exact.abs() + 1e-6 * sizes).all()


def assert_no_wide_copy(state):
    if ON_CPU_PLATFORM:
        assert max(program.needs.temporary for program in state.programs.values()) < ROWS * LENGTH


@pytest.mark.parametrize("name", ENCODINGS)
@pytest.mark.parametrize(("rows", "dtype"), [(1, BF16), (7, F32), (40, BF16)])
def test_a_widened_weight_is_not_written_out(name, rows, dtype, state):
    widen, make = ENCODINGS[name]
    parts = make()
    x = torch.randn(rows, LENGTH).to((weight := widen(*parts, dtype)).dtype)
    assert_is_product(F.linear(x.to("xla"), widen(*(part.to("xla") for part in parts), dtype)), x, weight)
    assert_no_wide_copy(state)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_nor_is_it_when_the_rows_change_or_the_function_is_compiled(dtype, state):
    parts = ENCODINGS["groups"][1]()
    moved, weight = [part.to("xla") for part in parts], in_groups(*parts, dtype)

    def layer(x):
        return F.linear(x, in_groups(*moved, dtype))

    for function, rows in [(layer, 20), (layer, 23), (layer, 21), (layer, 22), (torch.compile(layer), 2)]:
        x = torch.randn(rows, LENGTH).to(dtype)
        assert_is_product(function(x.to("xla")), x, weight)
    assert torch_pjrt.metrics().padded_runs
    assert (
        all(
            "torch_pjrt_" in (text := p.executable.as_text()) and f"[{ROWS},12,32]" not in text
            for p in state.programs.values()
        )
        or not ON_CPU_PLATFORM
    )


LOOKALIKES = {
    "a scale for each column": lambda q, z, s: q.to(BF16) * s.flatten()[:LENGTH].clone(),
    "a difference that wraps": lambda q, z, s: (q.view(ROWS, -1, 32) - z).to(BF16).mul(s).view(q.shape),
    "a scaled zero": lambda q, z, s: q.view(ROWS, -1, 32).to(BF16).sub(z.to(BF16), alpha=3).mul(s).view(q.shape),
    "a fractional zero": lambda q, z, s: (q.view(ROWS, -1, 32).to(BF16) - s * 77).mul(s).view(q.shape),
    "a later write": lambda q, z, s: in_groups(q, z, s, BF16).index_fill_(0, torch.tensor([3], device=q.device), 9),
    "other bytes": lambda q, z, s: in_groups(q.view(torch.uint8), z, s, F32).to(BF16),
    "another order": lambda q, z, s: in_groups(q, z, s, BF16).view(LENGTH, ROWS).T,
    "a reversed difference": lambda q, z, s: (z.to(BF16) - q.view(ROWS, -1, 32).to(BF16)).mul(s).view(q.shape),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_ops_that_only_look_alike_keep_their_meaning(name):
    parts, x = [integers(), integers(shape=GROUPS), scales(*GROUPS)], torch.randn(2, LENGTH).to(BF16)
    result = F.linear(x.to("xla"), LOOKALIKES[name](*(part.to("xla") for part in parts)))
    assert_is_product(result, x, LOOKALIKES[name](*parts))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_stored_number_is_read_exactly(dtype):
    weight = torch.zeros(1 << 16, 16, dtype=torch.int16 if dtype.itemsize == 2 else torch.int8)
    weight[:, 5] = torch.arange(1 << 16)
    assert_matches_cpu(lambda x, w: x @ w.view(dtype).float().T, torch.ones(1, 16), weight, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(12))
def test_few_rows_of_any_size(seed):
    r = random.Random(seed)
    rows, inner, columns = r.randint(1, 16), 8 * r.randint(16, 70), r.randint(130, 300)
    x, weight = (
        torch.randn(count, inner).to(r.choice([F32, BF16, torch.float16]) if count == rows else F32)
        for count in (rows, columns)
    )
    weight = (weight if seed % 2 else weight.T.contiguous().T).to(x.dtype)
    assert_is_product(x.to("xla") @ weight.to("xla").T, x, weight)


@pytest.mark.parametrize(("rows", "tiles", "group", "dtype"), [(1, 2, 32, BF16), (3, 8, 128, BF16), (40, 4, 64, F32)])
def test_packed_four_bit_weights(rows, tiles, group, dtype, state):
    numbers, x = torch.randint(16, (ROWS, LENGTH), dtype=torch.uint8), torch.randn(rows, LENGTH).to(dtype)
    both = scales(LENGTH // group, ROWS, 2, dtype=dtype)
    factors, offsets = both.float().repeat_interleave(group, 0).permute(2, 1, 0)
    pairs = numbers[:, ::2] << 4 | numbers[:, 1::2]
    packed = torch._convert_weight_to_int4pack(pairs.to("xla"), tiles)
    if torch.cuda.is_available():
        assert torch.equal(packed.cpu(), torch._convert_weight_to_int4pack(pairs.cuda(), tiles).cpu())
    assert int(packed[0, 0, 0, 0]) % 2**32 == sum(
        int(numbers[0, k]) << 4 * i for i, k in enumerate([0, 8, 16, 24, 1, 9, 17, 25])
    )
    state.programs.clear()
    result = torch._weight_int4pack_mm(x.to("xla"), packed, group, both.to("xla"))
    assert_is_product(result, x, ((numbers - 8.0) * factors + offsets).to(dtype))
    assert_no_wide_copy(state)
    assert not torch_pjrt.metrics().fallbacks


def test_packed_weights_of_the_wrong_shape_raise():
    pairs, x = torch.zeros(8, 32, dtype=torch.uint8).to("xla"), torch.zeros(1, 64).to("xla")
    with pytest.raises(RuntimeError, match="a multiple of 8 rows and of 64 columns"):
        torch._convert_weight_to_int4pack(pairs, 8)
    with pytest.raises(RuntimeError, match=r"qScaleAndZeros to be torch.float32 \[2, 8, 2\]"):
        torch._weight_int4pack_mm(x, torch._convert_weight_to_int4pack(pairs, 2), 32, x)


@pytest.mark.parametrize("rows", [1, 40])
def test_int8_products(rows, state):
    a, weight = integers(shape=(rows, LENGTH)), integers()
    assert_matches_cpu(lambda a, w: [torch._int_mm(a, w.T), torch._int_mm(a, w.view(LENGTH, ROWS))], a, weight)
    state.programs.clear()
    factors, x = scales(ROWS, dtype=F32), a.float()
    assert_is_product(
        torch._weight_int8pack_mm(x.to("xla"), weight.to("xla"), factors.to("xla")),
        x,
        weight * factors.double()[:, None],
    )
    assert_no_wide_copy(state)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_small_writes_into_a_cache_of_half_precision(dtype):
    def write(cache, new, places):
        cache[:, :, 7:9] = new
        cache.index_copy_(2, places, new * 2)
        cache[1:, :, places + 5] = new[1:] * 3
        cache.view(-1, 16)[places] = new[0, 0] * 4
        return cache

    assert_matches_cpu(
        write, torch.randn(2, 3, 60, 16).to(dtype), torch.randn(2, 3, 2, 16).to(dtype), torch.tensor([41, 3])
    )


def test_the_first_extreme_of_a_long_row():
    x = torch.randn(4, 5000).round()
    x[1, [77, 4000]], x[2], x[3, 4999] = torch.nan, -torch.inf, torch.inf
    assert_matches_cpu(lambda x: [x.argmax(1), x.argmin(1), (x * 3 + 1).max(1).indices], x)
