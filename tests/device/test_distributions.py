"""Seeded tests of fit. At these sizes a wrong parameter gives a p-value near zero."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats

N, LEAST_P = 20_000, 1e-4


def full(value, dtype=torch.float32):
    return torch.full((N,), value, dtype=dtype, device="xla")


CONTINUOUS = {
    "uniform": (lambda: full(0).uniform_(-2, 3), stats.uniform(-2, 5)),
    "uniform64": (lambda: full(0, torch.float64).uniform_(), stats.uniform()),
    "normal": (lambda: full(0).normal_(1, 2), stats.norm(1, 2)),
    "normal64": (lambda: full(0, torch.float64).normal_(), stats.norm()),
    "normal of tensors": (lambda: torch.normal(full(1), full(3)), stats.norm(1, 3)),
    "complex normal": (lambda: full(0, torch.complex64).normal_().imag, stats.norm(0, 0.5**0.5)),
    "exponential": (lambda: full(0).exponential_(4), stats.expon(scale=0.25)),
    "cauchy": (lambda: full(0).cauchy_(1, 2), stats.cauchy(1, 2)),
    "log_normal": (lambda: full(0).log_normal_(0.5, 0.7), stats.lognorm(0.7, scale=np.exp(0.5))),
    "gamma": (lambda: torch.distributions.Gamma(full(0.4), 2.0).sample(), stats.gamma(0.4, scale=0.5)),
    "beta": (lambda: torch.distributions.Beta(full(2), full(5)).sample(), stats.beta(2, 5)),
}
WEIGHTS = [0.1, 0.0, 0.5, 0.4]
WEIGHTED = stats.rv_discrete(values=(range(4), WEIGHTS))
DISCRETE = {
    "randint": (lambda: torch.randint(-3, 4, (N,), device="xla"), stats.randint(-3, 4)),
    "bernoulli": (lambda: full(0).bernoulli_(0.3), stats.bernoulli(0.3)),
    "bernoulli of tensor": (lambda: torch.bernoulli(full(0.8)), stats.bernoulli(0.8)),
    "dropout": (lambda: F.dropout(full(1), 0.1) != 0, stats.bernoulli(0.9)),
    "geometric": (lambda: full(0).geometric_(0.3), stats.geom(0.3)),
    "poisson": (lambda: torch.poisson(full(3.5)), stats.poisson(3.5)),
    "large poisson": (lambda: torch.poisson(full(1e5)), stats.poisson(1e5)),
    "binomial": (lambda: torch.binomial(full(20), full(0.3)), stats.binom(20, 0.3)),
    "multinomial": (lambda: torch.tensor(WEIGHTS, device="xla").multinomial(N, True), WEIGHTED),
    "first of multinomial": (lambda: torch.tensor(WEIGHTS, device="xla").expand(N, 4).multinomial(2)[:, 0], WEIGHTED),
    "randperm": (lambda: (torch.randperm(N, device="xla") - torch.arange(N, device="xla")) % 7, stats.randint(0, 7)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous(name):
    draw, distribution = CONTINUOUS[name]
    assert stats.kstest(draw().cpu().double().numpy(), distribution.cdf).pvalue > LEAST_P


@pytest.mark.slow
@pytest.mark.parametrize("name", DISCRETE)
def test_discrete(name):
    draw, distribution = DISCRETE[name]
    sample = draw().cpu().double().numpy()
    assert (distribution.pmf(sample) > 0).all()
    # Spreading each value over its own step of the distribution function makes the sample uniform.
    spread = distribution.cdf(sample) - np.random.default_rng(0).random(N) * distribution.pmf(sample)
    assert stats.kstest(spread, "uniform").pvalue > LEAST_P


def test_neighbouring_seeds_offsets_and_elements_are_uncorrelated():
    generators = [torch.Generator("xla").manual_seed(seed) for seed in (0, 1, 2**32)]
    rows = [torch.rand(N + 1, device="xla", generator=g).cpu() for g in generators for _ in range(2)]
    correlations = torch.stack([*(row[:-1] for row in rows), rows[0][1:]]).corrcoef() - torch.eye(7)
    assert correlations.abs().max() < 4.5 / N**0.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_uniform_stays_below_one(dtype):
    sample = torch.rand(N, dtype=dtype, device="xla")
    assert sample.min() >= 0
    assert sample.max() < 1
