"""torch.optim's foreach and fused forms give the CPU's weights, with no fallback."""

import pytest
import torch
from support import assert_matches_cpu

FOREACH = ["Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]
FUSED = [
    ("Adam", {"weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {"maximize": True}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "dampening": 0.5}),
    ("SGD", {}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1}),
]


def assert_trains_as_on_cpu(name, **options):
    def train(*weights):
        optimizer = getattr(torch.optim, name)(weights, lr=0.1, **options)
        for _ in range(3):
            for weight in weights:
                weight.grad = weight.cos()
            optimizer.step()
        return weights

    assert_matches_cpu(train, torch.randn(3, 4), torch.randn(5))


@pytest.mark.slow
@pytest.mark.parametrize("name", FOREACH)
def test_foreach(name):
    assert_trains_as_on_cpu(name, foreach=True)


@pytest.mark.parametrize(("name", "options"), FUSED)
def test_fused(name, options):
    assert_trains_as_on_cpu(name, fused=True, **options)


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_skips_the_step_that_overflowed(fused):
    def train(weight):
        optimizer = torch.optim.AdamW([weight.requires_grad_()], lr=0.1, fused=fused)
        scaler = torch.amp.GradScaler(weight.device.type, init_scale=4.0, growth_interval=2)
        for factor in (1.0, float("inf"), 1.0, 1.0):
            optimizer.zero_grad()
            scaler.scale((weight * weight * factor).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return weight, scaler.get_scale()

    assert_matches_cpu(train, torch.randn(4))
