"""Calls that libraries make because CUDA takes them. The CPU refuses most, so the answers are worked out by hand."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_cpu
from torch.utils import _pytree as pytree

import torch_pjrt

E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu


def on_device(function, *arguments, **keywords):
    arguments, keywords = pytree.tree_map_only(torch.Tensor, lambda x: x.to("xla"), (arguments, keywords))
    result = pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, function(*arguments, **keywords))
    assert torch_pjrt.metrics().fallbacks == {}
    return result


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_histc_of_integers(dtype):
    x = torch.randint(-20 * dtype.is_signed, 120, (90,)).to(dtype)
    for options in [(8, 0, 7), (7, 3, 100), (5, 0, 0)]:
        assert torch.equal(on_device(torch.histc, x, *options), x.double().histc(*options).to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_products_of_halves_keep_float32_sums(dtype):
    a, b, bias = torch.randn(2, 3, 64).to(dtype), torch.randn(2, 64, 5).to(dtype), torch.randn(5)
    exact, wide = a.float() @ b.float(), {"out_dtype": torch.float32}
    assert_close(on_device(torch.bmm, a, b, **wide), exact)
    assert_close(on_device(torch.mm, a[0], b[0], **wide, out=torch.empty(3, 5)), exact[0])
    assert_close(on_device(torch.addmm, bias, a[0], b[0], **wide, alpha=2), bias + 2 * exact[0])
    assert_close(on_device(torch.baddbmm, bias.to(dtype), a, b, **wide, beta=2), 2 * bias.to(dtype) + exact)


def test_products_of_bytes():
    a, b = torch.randint(-128, 128, (2, 32, 64), dtype=torch.int8)
    assert_matches_cpu(lambda a, b: torch._int_mm(a, b.T), a, b)
    assert_matches_cpu(torch._weight_int8pack_mm, torch.randn(3, 64), b, torch.rand(32), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("shapes", [((), ()), ((16, 1), (1, 48))], ids=["tensor", "row"])
def test_float8_products(shapes):
    a, b, bias = torch.randn(16, 32).to(E5M2), torch.randn(48, 32).to(E4M3).T, torch.randn(48).bfloat16()
    for_a, for_b = map(torch.rand, shapes)
    exact, recipe = (a.float() * for_a) @ (b.float() * for_b), F.ScalingType(len(shapes[0]) // 2)
    assert_close(on_device(torch._scaled_mm, a, b, for_a, for_b, bias, out_dtype=torch.float32), exact + bias)
    assert_close(on_device(F.scaled_mm, a, b, for_a, recipe, for_b, recipe, output_dtype=torch.float32), exact)
    written = on_device(torch._scaled_mm, a, b, for_a, for_b, out_dtype=torch.float32, out=torch.empty(16, 48))
    assert_close(written, exact)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        on_device(torch._scaled_mm, a, b[:16], for_a, for_b)


@pytest.mark.parametrize("heights", [(1, 1), (1, 128), (128, 1)])
def test_float8_products_with_a_scale_for_each_block(heights):
    matrices = torch.randn(2, 256, 384).to(E4M3)
    a, b = matrices
    scales = [torch.rand(256 // height, 3) for height in heights]
    left, right = (x.float() * s.kron(torch.ones(h, 128)) for x, s, h in zip(matrices, scales, heights))
    assert_close(on_device(torch._scaled_mm, a, b.T, scales[0], scales[1].T, out_dtype=torch.float32), left @ right.T)
    by_recipe = [
        (s.T.contiguous().T, F.ScalingType.BlockWise1x128) if h == 1 else (F.pad(s, (0, 1)).T, F.ScalingType(5))
        for s, h in zip(scales, heights)
    ]
    assert_close(
        on_device(F.scaled_mm, a, b.T, *by_recipe[0], *by_recipe[1], output_dtype=torch.float32), left @ right.T
    )


def test_float8_products_with_swizzled_powers_of_two():
    from torch.testing._internal.common_quantized import to_blocked

    matrices = [torch.randn(rows, 160).to(E4M3) for rows in (144, 16)]
    scales = [(2.0 ** torch.randint(-3, 2, (len(x), 5))).to(E8M0) for x in matrices]
    left, right = (x.float() * s.float().repeat_interleave(32, 1) for x, s in zip(matrices, scales))
    (a, b), (for_a, for_b) = matrices, map(to_blocked, scales)
    assert_close(on_device(torch._scaled_mm, a, b.T, for_a, for_b, out_dtype=torch.float32), left @ right.T)
    recipe, swizzles = F.ScalingType.BlockWise1x32, [F.SwizzleType.SWIZZLE_32_4_4] * 2
    found = on_device(F.scaled_mm, a, b.T, for_a, recipe, for_b, recipe, *swizzles, output_dtype=torch.float32)
    assert_close(found, left @ right.T)


GROUPED = [((32, 16), (3, 48, 16)), ((3, 48, 16), (32, 16)), ((16, 32), (48, 32))]


@pytest.mark.slow
@pytest.mark.parametrize("shapes", GROUPED, ids=["rows", "columns", "contraction"])
def test_one_program_serves_groups_of_any_size(shapes):
    a, b = map(torch.randn, shapes)
    for ends in ([10, 20, 32], [0, 31, 32], [32, 32, 32], [0, 0, 32], [11, 22, 32]):
        offs = torch.tensor(ends, dtype=torch.int32)
        assert_matches_cpu(lambda a, b, offs: torch._grouped_mm(a, b.mT, offs), a, b, offs, grad=True)
    assert torch_pjrt.metrics().compiles == 2  # the backward pass waits for the check of the offsets
    with pytest.raises(RuntimeError, match="offs must rise"):
        on_device(torch._grouped_mm, a, b.mT, offs.flip(0))


@pytest.mark.parametrize("shapes", [*GROUPED, ((3, 16, 32), (3, 48, 32))])
def test_scaled_groups(shapes):
    a, b = (torch.randn(shape).to(E4M3) for shape in shapes)
    offs = None if a.ndim == b.ndim == 3 else torch.tensor([16, 16, 32], dtype=torch.int32)
    if a.ndim == b.ndim == 2:
        for_a, for_b = torch.rand(3 * len(a)), torch.rand(3 * len(b))
        exact = torch._grouped_mm(a.float(), b.float().T, offs) * for_a.view(3, -1, 1) * for_b.view(3, 1, -1)
    else:
        for_a, for_b = torch.rand(a.shape[:-1]), torch.rand(b.shape[:-1])
        exact = torch._grouped_mm(a.float() * for_a[..., None], (b.float() * for_b[..., None]).mT, offs)
    torch.testing.assert_close(on_device(torch._scaled_grouped_mm, a, b.mT, for_a, for_b, offs), exact.bfloat16())


@pytest.mark.parametrize("use_gelu", [False, True])
def test_a_product_with_its_activation(use_gelu):
    operands = torch.randn(5), torch.randn(3, 4), torch.randn(4, 5)
    assert_matches_cpu(lambda *xs: torch._addmm_activation(*xs, beta=2, use_gelu=use_gelu), *operands)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_large_groups_may_have_any_float_type(dtype):
    rows, experts = torch.ones(5, 1024, dtype=dtype), torch.arange(5, dtype=dtype).view(5, 1, 1).repeat(1, 1024, 1024)
    found = on_device(torch._grouped_mm, rows, experts, torch.tensor([1, 1, 3, 4, 5], dtype=torch.int32))
    assert found[:, 0].tolist() == [0, 2048, 2048, 3072, 4096]
