import pytest
import torch

from torch_pjrt import spmd


def test_copies_between_devices_are_independent():
    values = torch.randn(3, 5)
    first = values.to("xla:0")
    third = first.T.to("xla:2")
    first.add_(1)
    third.mul_(2)
    assert third.device == torch.device("xla:2")
    assert str(spmd.layout(third)).endswith("on device 2")
    assert torch.equal(first.cpu(), values + 1)
    assert torch.equal(third.cpu(), values.T * 2)


def test_gradients_cross_devices():
    leaf = torch.arange(3.0, device="xla:1", requires_grad=True)
    (leaf * 2).to("xla:3").square().sum().backward()
    assert leaf.grad.device == leaf.device
    assert leaf.grad.tolist() == [0, 8, 16]


def test_set_device_decides_what_xla_means():
    assert torch.xla.device_count() == 4
    torch.xla.set_device(2)
    try:
        assert torch.ones(1, device="xla").device == torch.ones(1).to("xla").device == torch.device("xla:2")
    finally:
        torch.xla.set_device(0)


def test_each_device_has_its_own_generator():
    before = torch.xla.get_rng_state(1)
    first = torch.rand(4, device="xla:0")
    assert torch.equal(torch.xla.get_rng_state(1), before)
    assert torch.equal(torch.rand(4, device="xla:1").cpu(), first.cpu())


def test_mixing_devices_raises():
    with pytest.raises(RuntimeError, match=r"same device.*xla:1 and xla:0"):
        torch.ones(2, device="xla:0") + torch.ones(2, device="xla:1")


@pytest.mark.parametrize(
    "use", [lambda: torch.ones(1, device="xla:4"), lambda: torch.ones(1).to("xla:4"), lambda: torch.xla.set_device(4)]
)
def test_a_device_that_does_not_exist_raises(use):
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        use()
