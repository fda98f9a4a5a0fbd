"""A number that decides no shape is passed at run time once it changes, and is still checked."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_cpu

import torch_pjrt
from torch_pjrt._lowering.table import lowerings

aten = torch.ops.aten
# The arguments that are compiled in: for any op by their name, or as "op:name".
DIMENSIONS = "axis contraction_dim dim dims"
SHAPES = """C HxW N bias_sizes bins col downscale_factor group groups input_size input_sizes last_dim_size length
    normalized_shape num_samples num_weights output_size pad repeats row size sizes steps upscale_factor window_length
    eye:m eye:n randperm:n topk:k tril_indices:offset triu_indices:offset"""
WINDOWS = "dilation kernel_size output_padding padding stride scales scales_d scales_h scales_w unfold_backward:step"
MODES = """compute_mode interpolation_mode mask_type mode normalization padding_mode recipe_a recipe_b reduction
    swizzle_a swizzle_b multi_margin_loss:p multi_margin_loss_backward:p"""


def compiled_in():
    for name, lowering in lowerings.items():
        base, _, overload = name.partition(".")
        if not hasattr(aten, base):  # newer than this torch
            continue
        passed = {*lowering.runtime, *lowering.constant}
        for argument in getattr(getattr(aten, base), overload or "default")._schema.arguments:
            kind = str(argument.real_type).removeprefix("Optional[").removeprefix("List[").rstrip("]")
            is_passed = argument.name in passed or (kind == "number" and "*" in passed)
            if kind in ("int", "SymInt", "float", "complex", "number") and not is_passed:
                yield argument.name, f"{base}:{argument.name}"


def test_only_shapes_dimensions_and_modes_are_compiled_in():
    listed, found = set(f"{DIMENSIONS} {SHAPES} {WINDOWS} {MODES}".split()), list(compiled_in())
    assert [full for name, full in found if not listed & {name, full}] == []
    assert listed <= {each for pair in found for each in pair}


def labels(x):
    return torch.arange(len(x), device=x.device) % 3


def rows(x):
    return torch.tensor([[0, 1, 2], [3, 1, 1]], device=x.device)


def batch_norms(x, eps):
    mean, var = x[0].detach().clone(), x[1].detach().abs()
    evaluated = [
        F.batch_norm(x, mean, var, eps=eps),
        aten._native_batch_norm_legit(x, None, None, True, 0.1, eps)[0],
    ]
    return [*evaluated, F.batch_norm(x, mean.clone(), var.clone(), training=True, momentum=eps, eps=eps)]


def bags(x, padding):
    weights = x[:2, :3].contiguous()
    return [
        F.embedding_bag(rows(x), x, mode="mean", padding_idx=padding),
        F.embedding_bag(rows(x), x, mode="sum", per_sample_weights=weights, padding_idx=padding),
    ]


def renormed(x, p):
    return torch.embedding_renorm_(x.detach().clone(), rows(x), p / 2, p)


def scaled_loss(x, i):
    scale, successes = x.detach()[0, :1].abs(), torch.ones(1, dtype=torch.int32, device=x.device)
    return [torch._amp_update_scale_(scale, successes, torch.zeros_like(scale), 1.5 + i, 0.1 * i, i), successes]


def quantized(x, i):
    scales, zeros = torch.full_like(x[0], 0.1).detach(), torch.zeros_like(x[0], dtype=torch.int32)
    return [
        torch.fake_quantize_per_tensor_affine(x, 0.1, i - 1, -i, i),
        torch.fake_quantize_per_tensor_affine(x, scales[:1], zeros[:1], -i, i),
        torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, -i, i),
    ]


def segments(x, start):
    return torch.segment_reduce(x, "sum", lengths=torch.tensor([1, 0, 3], device=x.device), initial=start)


def histograms(x, limit):
    x = x.detach()
    return [
        *torch.histogram(x, 4, range=(-limit, limit)),
        torch.histogramdd(x[:, :2], [2, 3], range=[-1, limit] * 2)[0],
    ]


ORDERS = [3.0, 1.5, 2.0, 1.0, 0.5, inf]
CALLS = {
    "roll": (lambda x, i: [x.roll(i), x.roll((1, -i), (0, -1))], [2, 3, -7, 0, 2**40 + 1]),
    "triangles": (lambda x, k: [x.tril(k), x.triu(k)], [1, -1, 0, 3, 2**40, -(2**40)]),
    "narrow_copy": (lambda x, i: x.detach().narrow_copy(1, i, 2), [1, 2, 0, 3, -2]),
    "round": (lambda x, n: (x * 100).round(decimals=n), [1, 2, 0, -1, -2]),
    "kthvalue": (lambda x, k: x.kthvalue(k), [2, 3, 1, 5]),
    "nonzero_static": (lambda x, i: torch.nonzero_static(x > 0, size=20, fill_value=i), [-1, 3, 0, 7]),
    "addmm": (lambda x, a: torch.addmm(x[:, :4], x, x.T, beta=a, alpha=1 - a).detach(), [0.5, 2.0, 0.0, 1.0]),
    "ignored bias": (lambda x, b: torch.addmv(x.new_full([4], nan), x, x[0], beta=b), [0.5, 2.0, 0.0, 1.0]),
    "addbmm": (lambda x, a: torch.addbmm(x[:, :4], x[None], x.T[None], beta=a, alpha=-a).detach(), [2, 3, 0, 1]),
    "var": (lambda x, c: torch.std_mean(x, 1, correction=c), [1, 0, 2, 3]),
    "norms": (lambda x, p: [x.detach().norm(p, 1), *torch._foreach_norm([x.detach()], p)], [*ORDERS, 0.0, -inf, -1.0]),
    "renorm": (lambda x, p: x.detach().renorm(p, 0, 1.0), ORDERS),
    "embedding_renorm_": (renormed, [3.0, 1.5, 2.0, 1.0]),
    "distances": (lambda x, p: [aten._cdist_forward(x, x[:3] + 1, p, 2), F.pdist(x, p)], [*ORDERS, 0.0]),
    "eps": (lambda x, eps: [F.layer_norm(x, [5], eps=eps), F.group_norm(x, 1, eps=eps)], [0.1, 0.5, 1e-5, 2.0]),
    "batch_norm": (batch_norms, [0.1, 0.5, 1e-5, 0.9]),
    "ignore_index": (lambda x, i: F.cross_entropy(x, labels(x), ignore_index=i), [1, 2, 0, -100]),
    "padding_idx": (lambda x, i: [F.embedding(rows(x), x, i), *bags(x, i)], [1, 2, 0, 3]),
    "huber": (lambda x, d: [F.huber_loss(x, -x, delta=d), F.smooth_l1_loss(x, -x, beta=d)], [0.5, 2.0, 1.0, 0.1]),
    "margin": (lambda x, m: F.multi_margin_loss(x, labels(x), margin=m), [0.5, 2.0, 1.0, 0.1]),
    "rrelu": (lambda x, s: F.rrelu(x, s, 2 * s), [0.1, 0.2, 0.0, 0.4]),
    "divisor": (lambda x, n: F.avg_pool2d(x[None], 2, divisor_override=n), [2, 3, 1, -5]),
    "histc": (lambda x, limit: x.detach().histc(4, -limit, limit), [1.0, 2.0, 0.0, 0.5]),
    "histogram": (histograms, [1.0, 2.0, 0.25, 0.5]),
    "polygamma": (lambda x, n: x.detach().abs().polygamma(n), [2, 3, 0, 1, 4]),
    "mvlgamma": (lambda x, p: (x.detach().abs() + 3).mvlgamma(p), [2, 3, 1, 4]),
    "kaiser": (lambda x, beta: torch.kaiser_window(7, True, beta, device=x.device), [2.0, 3.0, 0.0, 12.0]),
    "segment_reduce": (segments, [0.5, 2.0, 0.0, -1.0]),
    "fake_quantize": (quantized, [2, 3, 1, 7]),
    "loss scale": (scaled_loss, [3, 4, 2, 1]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_changing_numbers_give_the_right_values_from_two_programs(name):
    call, numbers = CALLS[name]
    x = torch.randn(4, 5)
    has_gradient = any(y.requires_grad for y in torch.utils._pytree.tree_leaves(call(x.requires_grad_(), numbers[0])))
    for number in numbers:
        assert_matches_cpu(call, x, number, grad=has_gradient, rtol=1e-4, atol=1e-5)
    assert torch_pjrt.metrics().compiles <= 2 + (name == "fake_quantize")  # its backward pass waits for its check


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_random_ranges_change_without_compiling(dtype):
    x = torch.full([4000], -1, dtype=dtype).to("xla")
    for i in range(2, 8):
        draws = [x.clone().uniform_(-i, i), torch.randint_like(x, i), x.clone().random_(-i, 3), -F.rrelu(x, 1, i, True)]
        ranges = [(-i, i), (0, i - 1), (-i, 2), (1, i)]
        for draw, (low, high) in zip(draws, ranges):
            assert low <= draw.cpu().min() < low + 0.1
            assert high - 0.1 < draw.cpu().max() <= high
    assert torch_pjrt.metrics().compiles <= 2


@pytest.mark.filterwarnings("ignore:.*out of bounds")
def test_rounding_leaves_random_integers_in_their_range():
    sample = torch.empty(4000, dtype=torch.bfloat16, device="xla").random_(513, 528)
    assert sample.cpu().unique().tolist() == [516, 520, 524]


BAD_AFTER_GOOD = {
    "uniform_": (lambda x, a: x.uniform_(a, 5), 3, 7, "from=7"),
    "randint": (lambda x, a: torch.randint(a, 5, [3], device=x.device), 3, 7, "less than 'to'"),
    "random_": (lambda x, n: x.byte().random_(n), 256, 257, "out of bounds"),
    "rrelu": (lambda x, a: torch.rrelu(x, a, 0.5, True), 0.3, 0.7, "[Ll]ower bound"),
    "kthvalue": (lambda x, k: x.kthvalue(k)[0], 3, 7, "out of range"),
    "narrow_copy": (lambda x, i: x.narrow_copy(0, i, 2), 3, 4, "exceeds"),
    "histc": (lambda x, a: x.histc(3, a, 5), 3, 7, "max must be larger"),
    "histogram": (lambda x, a: x.histogram(3, range=(a, 5))[0], 3, 7, "should not exceed"),
    "zero_point": (lambda x, z: torch.fake_quantize_per_tensor_affine(x, 0.1, z, 0, 5), 3, 7, "zero_point"),
    "quant_min": (lambda x, a: torch.fake_quantize_per_tensor_affine(x, 0.1, 5, a, 5), 3, 7, "quant_min"),
}


@pytest.mark.parametrize("device", ["cpu", "xla"])
@pytest.mark.parametrize("name", BAD_AFTER_GOOD)
def test_a_bad_number_raises_after_a_good_one(name, device):
    call, good, bad, message = BAD_AFTER_GOOD[name]
    x = torch.arange(5.0).to(device)
    call(x, good).cpu()
    with pytest.raises((RuntimeError, IndexError), match=message):
        call(x, bad).cpu()
