"""The forms that a GPU gets, run on whichever platform is at hand."""

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_cpu

import torch_pjrt
from torch_pjrt._lowering.elementwise.division import exact_divide
from torch_pjrt._runtime import client, platform


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    torch.xla.device_count()  # the device starts under its real name
    monkeypatch.setattr(client, "platform", lambda: platform.named("gpu"))


def test_division_through_float64_rounds_correctly():
    random, edges = np.random.default_rng(0), np.float32([0, -0.0, np.inf, -np.inf, np.nan, 3e38, 41])
    sizes = random.standard_normal((2, 50_000)) * 10 ** random.uniform(-15, 15, (2, 50_000))
    a, b = np.hstack([sizes, np.reshape(np.meshgrid(edges, edges), (2, -1))]).astype(np.float32)
    with client.numerics(), np.errstate(all="ignore"):
        divide = jax.jit(exact_divide).lower(a, b).compile()
        assert "f64" in divide.as_text()
        np.testing.assert_array_equal(divide(a, b), a / b, strict=True)


def test_a_convolution_of_integers_falls_back_and_is_counted():
    assert_matches_cpu(F.conv1d, torch.randint(9, (3, 5, 11)), torch.randint(9, (2, 5, 4)), native=False)
    assert torch_pjrt.metrics().fallbacks == {"aten::convolution": 1}
