"""Casts to and from the 8-bit floats give the CPU's bits."""

from math import inf, nan

import pytest
import torch
from support import ON_CPU_PLATFORM, assert_matches_cpu

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz, torch.float8_e8m0fnu]
each_type = pytest.mark.parametrize("dtype", FLOAT8, ids=str)
BYTES = torch.arange(256).to(torch.uint8)


@each_type
def test_rounding_overflow_and_nan(dtype):
    halves = torch.arange(1 << 16).short()
    # Each tie of each type is a bfloat16. These are all of them, and the float32 on either side.
    singles = ((halves.int() << 16)[:, None] + torch.tensor([0, 1, 0xFFFF], dtype=torch.int32)).view(torch.float32)
    normal = singles[~(singles.abs() < torch.finfo().tiny)]
    sources = [singles, normal.double() * (1 + 2**-40), halves.view(torch.float16), halves.view(torch.bfloat16)]
    sources += [torch.arange(-70000, 70000), BYTES > 7, *map(BYTES.view, FLOAT8)]

    def bytes_of(x):
        rounded = x.to(dtype)
        # A GPU's casts drop the sign of a NaN.
        return (
            rounded.view(torch.uint8)
            if ON_CPU_PLATFORM
            else rounded.view(torch.uint8).masked_fill(rounded.float().isnan(), 1)
        )

    assert_matches_cpu(lambda *xs: list(map(bytes_of, xs)), *sources)


@each_type
def test_every_value_widens_exactly(dtype):
    wider = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool]
    assert_matches_cpu(lambda x: [x.view(dtype).to(each) for each in wider], BYTES, rtol=0, atol=0)


@each_type
def test_fills_and_copies(dtype):
    def write(values):
        blank = torch.zeros(len(values), dtype=dtype, device=values.device)
        results = [blank, blank.clone().zero_(), blank.clone().copy_(values)]
        results += [blank.clone().fill_(value) for value in values]
        results += [torch.full_like(blank, number) for number in (1e-3, 0.3, 3, 200.0, nan)]
        return [result.view(torch.uint8) for result in results]

    assert_matches_cpu(write, torch.tensor([0.0, -0.0, -3, 241, 470, -6e4, 1e9, inf, nan, 1e-3]))


@each_type
def test_moving_elements_keeps_their_values(dtype):
    def move(x, order):
        x = x.view(dtype)
        target = torch.zeros_like(x)
        target[1::2] = x[:128]
        results = [x.view(16, 16).T.contiguous(), torch.cat([x, x[3:]]), x[order], x.where(order > 9, target), target]
        return [result.float() for result in results]

    assert_matches_cpu(move, BYTES, torch.randperm(256), rtol=0, atol=0)
