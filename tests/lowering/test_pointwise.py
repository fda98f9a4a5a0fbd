"""What OpInfo's tolerances would hide: exact rounding, signs of zero, promotion, and errors that depend on values."""

import operator
from math import inf, nan

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_matches_cpu

import torch_pjrt
from torch_pjrt._execute.state import state_of

EXACT = {"rtol": 0, "atol": 0}
DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
]
OPERATORS = [operator.add, operator.mul, operator.truediv, operator.eq, operator.lt, operator.ge]


@pytest.mark.cpu_platform
def test_division_by_a_number_is_not_a_multiplication():
    multiples = 41 * torch.arange(1000.0)
    assert_matches_cpu(lambda x: [x / 41, x // 41, x % 41, x.div(41, rounding_mode="trunc")], multiples, **EXACT)


@pytest.mark.cpu_platform
def test_a_table_of_sines_is_computed_once_for_all_its_readers():
    angles, rows = torch.randn(16, 8).to("xla"), torch.randn(3, 5, 16, 8).to("xla")
    torch_pjrt.sync()
    state_of(0).programs.clear()
    table = angles.sin()
    results = [row * table for row in rows]
    del table
    torch.testing.assert_close(torch.stack([result.cpu() for result in results]), rows.cpu() * angles.cpu().sin())
    (program,) = state_of(0).programs.values()
    assert program.executable.as_text().count(" sine(") == 1


def test_logarithms_are_exact_at_powers():
    powers = torch.arange(-30.0, 30.0)
    assert_matches_cpu(lambda x, y: [x.log2(), y.log10(), x.log2().exp2()], 2**powers, 10 ** powers[30:40], **EXACT)


def test_zeros_keep_their_signs():
    def signs(a, b):
        unary = [a.neg(), a.abs(), a.ceil(), a.floor(), a.round(), a.trunc(), a.sin(), a.tanh(), a.expm1()]
        results = [*unary, a + b, a - b, a * b, a / b, a // b, a % b, a.fmod(b), a.copysign(b), a.atan2(b), a * (b > 0)]
        return [result.signbit() & ~result.isnan() for result in results]

    values = torch.tensor([0.0, -0.0, 0.25, -0.25, 2, -2, inf, -inf])
    assert_matches_cpu(signs, *torch.cartesian_prod(values, values).T.contiguous())


@pytest.mark.slow
@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(DTYPES),
    st.sampled_from([True, 3, -1, 300, 0.1, -2.5, 1e-3, nan]),
    st.sampled_from([None, torch.float64]),
)
@pytest.mark.cpu_platform
def test_numbers_promote_and_round_as_on_the_cpu(dtype, number, wrapped_as):
    x = torch.linspace(0, 100, 64).to(dtype)
    other = number if wrapped_as is None else torch.tensor(number, dtype=wrapped_as)
    assert_matches_cpu(lambda x, other: [function(x, other) for function in OPERATORS], x, other, **EXACT)


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(-(2**63) + 1, 2**63 - 1), st.integers(-70, 70)), min_size=8, max_size=8))
def test_integers_wrap_around_as_on_the_cpu(pairs):
    def arithmetic(a, b):
        divisor = torch.where(b == 0, 1, b)
        return [a * b, a**b, a << b, a >> b, a // divisor, a % divisor, a.fmod(divisor), a.gcd(b), a.to(torch.int8)]

    assert_matches_cpu(arithmetic, *torch.tensor(pairs).T.contiguous())


@pytest.mark.parametrize("divide", [operator.floordiv, operator.mod, torch.fmod])
def test_integer_division_by_zero_raises_and_the_device_goes_on(divide):
    x = torch.arange(3, device="xla")
    assert divide(x, 2).tolist() == divide(torch.arange(3), 2).tolist()
    for zero in (0, x):
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            divide(x, zero).cpu()
    assert (x + 1).tolist() == [1, 2, 3]


def test_a_negative_integer_power_of_integers_raises_after_a_valid_one():
    x = torch.arange(3, device="xla")
    assert (x**2).tolist() == [0, 1, 4]
    with pytest.raises(RuntimeError, match="negative integer powers"):
        (x**-2).cpu()


def test_fake_quantization_and_its_gradient():
    def quantize(x, zeros):
        scales = torch.tensor([0.1, 0.02, 0.3], device=x.device)
        return [
            torch.fake_quantize_per_tensor_affine(x, 0.1, 3, -8, 7),
            torch.fake_quantize_per_tensor_affine(x, scales[:1], zeros[:1], -8, 7),
            torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, -8, 7),
            torch.fake_quantize_per_channel_affine(x, scales, zeros + 0.25, 1, -8, 7),
        ]

    halfway = torch.arange(-60, 60).view(4, 3, 10) * 0.05
    assert_matches_cpu(quantize, halfway, torch.tensor([1, 0, -2], dtype=torch.int32), grad=True)
