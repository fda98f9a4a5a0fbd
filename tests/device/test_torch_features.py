"""Parts of torch that work on any real device."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import ON_CPU_PLATFORM, assert_matches_cpu
from torch import nn

import torch_pjrt


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_follows_cudas_policy(dtype):
    x, weight = torch.randn(4, 8, device="xla"), torch.randn(8, 8, device="xla", requires_grad=True)
    with torch.autocast("xla", dtype):
        low = F.linear(x, weight)
        results = [low, low.relu(), low.softmax(-1), low.sum(), F.layer_norm(low, [8]), x.double() @ weight.double()]
        on_cpu = torch.ones(2, 2) @ torch.ones(2, 2)
    assert [r.dtype for r in results] == [dtype, dtype, torch.float32, torch.float32, torch.float32, torch.float64]
    assert on_cpu.dtype == torch.float32
    results[3].backward()
    torch.testing.assert_close(weight.grad, x.to(dtype).sum(0).float().expand(8, 8))


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_skips_a_step_that_overflows(fused):
    weight = nn.Parameter(torch.ones(2, device="xla"))
    optimizer, scaler = torch.optim.SGD([weight], lr=0.5, fused=fused), torch.amp.GradScaler("xla", init_scale=8.0)
    for slope in (float("nan"), 1.0):
        optimizer.zero_grad()
        scaler.scale((weight * slope).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight.tolist(), scaler.get_scale()) == ([0.5, 0.5], 4.0)


def test_fused_bfloat16_ops_round_as_separate_ones_do():
    a, b, c = torch.randn(3, 1000).bfloat16()
    assert_matches_cpu(lambda a, b, c: a * b * c + a, a, b, c, rtol=0, atol=0)


def test_division_by_a_number_is_a_true_division():
    assert_matches_cpu(lambda x: (x / 41).floor(), torch.arange(1000.0) * 41, rtol=0, atol=0)


@pytest.mark.parametrize(("setting", "precision"), [("highest", "HIGHEST"), ("high", "HIGH,"), ("medium", "DEFAULT")])
def test_matmul_precision_reaches_xla(setting, precision):
    x = torch.ones(4, 4).to("xla")
    torch.set_float32_matmul_precision(setting)
    try:
        assert precision in torch_pjrt.stablehlo(x @ x)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_channels_last_is_kept():
    def block(x, weight):
        y = F.max_pool2d(F.batch_norm(F.conv2d(x, weight), None, None, training=True).relu(), 2)
        assert y.is_contiguous(memory_format=torch.channels_last)
        return y

    x = torch.randn(2, 3, 8, 8).contiguous(memory_format=torch.channels_last)
    assert_matches_cpu(block, x, torch.randn(4, 3, 3, 3), grad=True, rtol=1e-4, atol=1e-4)


def test_inference_mode():
    @torch.inference_mode()
    def infer(x):
        y = F.layer_norm(x, [3]).t()
        y[0] = 1
        return y, F.scaled_dot_product_attention(x[None], x[None], x[None])

    assert_matches_cpu(infer, torch.randn(4, 3))


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.grad,
        torch.func.hessian,
        torch.func.jacfwd,
        torch.func.functionalize,
        lambda f: torch.func.vmap(torch.func.grad(f)),
    ],
)
def test_torch_func(transform):
    assert_matches_cpu(transform(lambda x: (x.sin() @ x.t()).mul_(2).sum()), torch.randn(3, 2))


def test_double_backward():
    def penalty(x, weight):
        (slope,) = torch.autograd.grad(F.gelu(F.conv1d(x, weight)).sum(), x, create_graph=True)
        return slope.square().sum()

    assert_matches_cpu(penalty, torch.randn(2, 2, 6), torch.randn(3, 2, 3), grad=True, rtol=1e-4, atol=1e-4)


def test_dlpack_exports_a_snapshot():
    x = torch.arange(6.0, device="xla").view(2, 3).t()
    exported = np.from_dlpack(x) if ON_CPU_PLATFORM else torch.from_dlpack(x)
    x.zero_()
    torch_pjrt.sync(wait=True)
    assert exported.tolist() == [[0, 3], [1, 4], [2, 5]]
    assert torch.from_dlpack(x).tolist() == [[0, 0]] * 3


def test_printing():
    assert repr(torch.tensor([1.5, 2.0]).to("xla") * 2) == "tensor([3., 4.], device='xla:0')"
    assert f"{torch.ones((), device='xla'):.2f}" == "1.00"
    assert "..." in str(torch.arange(5000, device="xla"))


def test_numpy_needs_a_copy_on_the_host():
    with pytest.raises(TypeError, match=r"Use Tensor\.cpu\(\)"):
        torch.ones(2, device="xla").numpy()
    assert torch.ones(2, device="xla").numpy(force=True).tolist() == [1, 1]


def test_the_host_and_the_device_never_share_memory():
    source = torch.zeros(100_000)
    on_device = source.to("xla")
    source += 1
    on_device.cpu().add_(1)
    assert on_device.sum().item() == 0


def test_empty_tensors():
    assert_matches_cpu(
        lambda x, w: (F.linear(x, w).sum(), torch.cat([x, w])), torch.ones(0, 3), torch.ones(2, 3), grad=True
    )


def test_default_device_and_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("xla"):
            y = nn.Linear(2, 2)(torch.arange(2) / 3)
        assert (y.device.type, y.cpu().dtype) == ("xla", torch.float64)
    finally:
        torch.set_default_dtype(torch.float32)


def test_moving_a_module_keeps_ties_and_its_optimizer():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), model[0].weight.tolist()
    model.to("xla")(torch.ones(2, device="xla")).sum().backward()
    optimizer.step()
    assert model[1].weight is model[0].weight
    assert model[0].weight.tolist() != before


def test_storages():
    storage = torch.UntypedStorage([1, 2, 3], device="xla")
    assert storage.resize_(2).tolist() == [1, 2]
    with pytest.raises(NotImplementedError, match="byteswap"):
        storage.byteswap(torch.int16)


def test_foreach_is_the_default_of_optimizers():
    weights = [nn.Parameter(torch.ones(2, device="xla")) for _ in range(3)]
    sum(weights).sum().backward()
    with torch.profiler.profile() as profile:
        torch.optim.SGD(weights).step()
    assert "aten::_foreach_add_" in {event.name for event in profile.events()}
