"""Numbers that repeat from layer to layer share a place, until their values part."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_pjrt
from torch_pjrt._execute.state import state_of


def one_by_one(tensors, factors):
    return [tensor * factor for tensor, factor in zip(tensors, factors)]


def check(scale, factors):
    tensors = list(torch.arange(1.0, 5.0).view(4, 1))
    found = torch.cat(scale([tensor.to("xla") for tensor in tensors], factors)).cpu()
    expected = torch.cat(scale(tensors, factors))
    assert list(map(repr, found.tolist())) == list(map(repr, expected.tolist()))  # with the sign of zero


@pytest.mark.parametrize("scale", [one_by_one, torch._foreach_mul])
def test_numbers_that_part_cost_one_compile(scale):
    state_of(0).programs.clear()
    check(scale, [0.5] * 4)
    check(scale, [0.25] * 4)
    (program,) = state_of(0).programs.values()
    assert (len(program.numbers.shared), torch_pjrt.metrics().compiles) == (3, 1)
    with torch_pjrt.explain() as explanation:
        check(scale, [0.5, 0.5, 0.5, 0.75])
    assert "were equal are now 0.5 and 0.75" in str(explanation)
    check(scale, [0.1, 0.2, 0.3, 0.4])
    assert torch_pjrt.metrics().compiles == 2


@pytest.mark.slow
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(st.sampled_from([one_by_one, torch._foreach_mul]), st.sampled_from([0.0, -0.0, math.nan]), st.integers(0, 3))
def test_shared_numbers_are_compared_bit_for_bit(scale, first, place):
    state_of(0).programs.clear()
    check(scale, [first] * 4)
    check(scale, [-first if index == place else first for index in range(4)])


def test_groups_that_warm_up_from_zero_to_their_own_rates_compile_once():
    weights = [torch.ones(7, 3).to("xla").requires_grad_() for _ in range(6)]
    optimizer = torch.optim.AdamW([{"params": weights[:3], "lr": 0.1}, {"params": weights[3:], "lr": 0.3}])
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    for _ in range(4):
        torch.stack(weights).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    assert torch_pjrt.metrics().compiles == 1
