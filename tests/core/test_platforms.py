"""A platform is one object. The core follows it, and needs no change for a new one."""

import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_cpu

import torch_pjrt
from torch_pjrt._lowering.context import Unsupported
from torch_pjrt._runtime import client, platform


class Abacus(platform.Platform):
    def review(self, jaxpr):
        if " atan " in str(jaxpr):
            raise Unsupported("an abacus has no such bead")


@pytest.fixture
def abacus(monkeypatch, own_plans):
    torch.xla.device_count()
    own = Abacus("Abacus", forms={"cos": lambda op, x: jnp.sin(x + jnp.pi / 2)}, attention_tile_side=8)
    monkeypatch.setattr(client, "platform", lambda: own)


def test_its_form_of_an_op_is_used_in_place_too(abacus):
    for cosine in (torch.cos, torch.Tensor.cos_):
        assert_matches_cpu(cosine, torch.randn(5))
        program = torch_pjrt.stablehlo(cosine(torch.ones(5, device="xla")))
        assert "stablehlo.sine" in program and "stablehlo.cosine" not in program


def test_its_thresholds_are_followed(abacus):
    def has_loop(length):
        x = torch.randn(1, 1, length, 4)
        assert_matches_cpu(F.scaled_dot_product_attention, x, x, x)
        return "stablehlo.while" in torch_pjrt.stablehlo(F.scaled_dot_product_attention(*[x.to("xla")] * 3))

    assert [has_loop(8), has_loop(20)] == [False, True]


def test_what_it_refuses_falls_back(abacus):
    assert_matches_cpu(torch.atan, torch.randn(5), native=False)
    assert torch_pjrt.metrics().fallbacks == {"aten::atan": 1}


def test_an_unknown_plugin_gets_the_defaults():
    assert type(unknown := platform.named("metal")) is platform.Platform and unknown.name == "METAL"
