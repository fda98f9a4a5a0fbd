"""TORCH_PJRT_CHECK reports a wrong value with its ops and line, and is silent about rounding."""

import sys

import jax
import pytest
import torch
import torch.nn.functional as F
from support import run_python
from torch import nn

import torch_pjrt
from torch_pjrt._execute import checking, rounding
from torch_pjrt._programs import strided
from torch_pjrt._runtime import settings

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def checks(monkeypatch, state):
    monkeypatch.setattr(settings, "checks", True)


def test_the_first_wrong_value_is_reported_with_its_ops_and_line(monkeypatch):
    real = strided.read

    def misread(view, *rest):
        return real(view, *rest).at[2].add(0.01) if view.sizes == (7,) else real(view, *rest)

    monkeypatch.setattr(strided, "read", misread)
    x = torch.ones(7).to("xla")
    unrelated, wrong, line = x[:3] + 1, x.exp() * 2, sys._getframe().f_lineno
    with pytest.warns(checking.Mismatch) as caught:
        wrong.cpu()
    message = str(caught[0].message)
    assert "1 of 7 values differ" in message and "aten::add" not in message
    assert f"aten::exp(f32[7]), at {__file__}:{line}" in message and "aten::mul" in message
    assert (x.sin() + unrelated[0]).cpu().shape == (7,)  # with no second report


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_with_changing_sizes_random_numbers_and_jax_is_not_reported(dtype, monkeypatch):
    compared = []
    monkeypatch.setattr(rounding, "outliers", lambda *a, real=rounding.outliers: compared.append(1) or real(*a))
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, activation="gelu", batch_first=True)
    model = nn.Sequential(nn.Embedding(10, 16), layer, nn.Linear(16, 10)).to("xla", dtype)
    optimizer = torch.optim.AdamW(model.parameters())
    for length in (5, 6, 7, 9):
        tokens = torch.randint(10, (2, length)).to("xla")
        F.cross_entropy(model(tokens).mT, tokens).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch_pjrt.call_jax(jax.numpy.sin, model[2].bias.detach()).exp().cpu()
    assert settings.checks and torch_pjrt.metrics().padded_runs and len(compared) >= 5


def test_rounding_explains_a_cancellation_and_a_step_but_not_a_wrong_element():
    x = torch.randn(3, 1000)

    def compute():
        return [(x.exp() + 1000) - 1000, (x.exp().log() / x).floor(), x + 1]

    exact = [x.double().exp().float(), torch.ones_like(x), x + 1]
    exact[0] = (exact[0] + 1000) - 1000
    assert not any(wrong.any() for wrong in rounding.outliers(exact, compute))
    exact[0][1, 5] += 0.01
    exact[1][0, 0] = torch.nan
    exact[2][2, 2] = exact[2][2, 2].nextafter(torch.tensor(9.0))
    assert [wrong.nonzero().tolist() for wrong in rounding.outliers(exact, compute)] == [[[1, 5]], [[0, 0]], [[2, 2]]]


def test_an_op_on_integers_gets_every_trial():
    x = torch.full((7000,), 4)
    (wrong,) = rounding.outliers([x.tanh().square() - 2.0**-22], lambda: [x.tanh().square()])
    assert not wrong.any()


@pytest.mark.parametrize(("scale", "may_overflow"), [(1e30, False), (3e38, True)])
def test_only_a_sum_that_may_overflow_may_be_anything(scale, may_overflow):
    x = torch.tensor([1.0, 1, -1, -0.5]) * scale
    (wrong,) = rounding.outliers([torch.tensor(7.0)], lambda: [x.sum()])
    assert wrong.item() != may_overflow


@pytest.mark.slow
@pytest.mark.cpu_platform
def test_the_variable_finds_what_an_option_of_the_users_brings_back():
    source = """
        import torch, torch_pjrt
        torch_pjrt.set_custom_compile_options({"xla_cpu_ftz": True, "xla_cpu_enable_fast_min_max": True})
        torch.tensor([1.0, torch.nan] * 50).to("xla").max().item()
    """
    assert "TORCH_PJRT_CHECK: 1 of 1 values differ" in run_python(source, TORCH_PJRT_CHECK=1).stderr
