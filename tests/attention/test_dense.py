"""scaled_dot_product_attention, as one tile, as a loop over tiles, and replayed."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_cpu
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_pjrt

pytestmark = pytest.mark.usefixtures("small_tiles")
attention = F.scaled_dot_product_attention


def in_plain_xla(*tensors, **options):
    """The CPU's reference is its composite."""
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION if tensors[0].is_xla else SDPBackend.MATH):
        return attention(*tensors, **options)


def qkv(queries, keys, heads=4, key_heads=4, value_width=6, **options):
    shapes = [(2, heads, queries, 6), (2, key_heads, keys, 6), (2, key_heads, keys, value_width)]
    return [torch.randn(shape, **options) for shape in shapes]


def with_hidden_rows(mask, hidden):
    mask[..., 1, :] = hidden
    mask[..., 8:16] = hidden
    return mask


CASES = {
    "more queries": lambda n, m: (qkv(m, n, value_width=3), {"scale": 0.7, "is_causal": True}),
    "causal": lambda n, m: (qkv(n, m, key_heads=2), {"is_causal": True, "enable_gqa": True}),
    "boolean": lambda n, m: ([*qkv(n, m), with_hidden_rows(torch.rand(2, 1, n, m) < 0.6, False)], {}),
    "additive": lambda n, m: ([*qkv(n, m), with_hidden_rows(torch.randn(4, n, m), -torch.inf)], {}),
    "lowest": lambda n, m: ([*qkv(n, m), with_hidden_rows(torch.zeros(n, m), torch.finfo().min)], {}),
    "by key": lambda n, m: ([*qkv(n, m, dtype=torch.float64), torch.randn(2, 1, 1, m).double()], {}),
}


@pytest.mark.parametrize("case", CASES)
def test_tiles(case):
    tensors, options = CASES[case](19, 29)
    assert_matches_cpu(functools.partial(in_plain_xla, **options), *tensors, grad=True)


@pytest.mark.cpu_platform
@pytest.mark.parametrize("case", CASES)
def test_replay(case, replayed, monkeypatch):
    monkeypatch.setattr("torch_pjrt._device.attention.in_torch._ROWS", 4)
    tensors, options = CASES[case](9, 11)
    assert_matches_cpu(functools.partial(in_plain_xla, **options), *tensors, grad=True)

    def by_any_kernel(*x):  # the CPU's fused one has wrong gradients under the lowest float
        return (attention if x[0].is_xla else in_plain_xla)(*x[:3], *(mask.detach() for mask in x[3:]), **options)

    assert_matches_cpu(by_any_kernel, *tensors, grad=True)
    assert torch_pjrt.metrics().compiles == 0


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(3, 4), (5, 4), (5, 2), (5,)], {}),
        ([(2, 3, 4), (1, 5, 4), (5, 2), (2, 1, 5)], {}),
        ([(1, 3, 4), (2, 1, 5, 4), (2, 3, 5, 2)], {}),
        ([(2, 3, 4, 3, 4), (2, 1, 2, 5, 4), (2, 3, 1, 5, 4), (3, 1, 3, 5)], {"enable_gqa": True}),
        ([(2, 2, 0, 4), (2, 2, 5, 4), (2, 2, 5, 4)], {}),
    ],
)
def test_other_ranks_and_broadcasting(shapes, options):
    assert_matches_cpu(functools.partial(attention, **options), *map(torch.randn, shapes), grad=True)


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ([*qkv(3, 4)[:2], torch.ones(2, 4, 4, 6).double()], {}),
        (qkv(3, 4, key_heads=2), {}),
        (qkv(3, 4, key_heads=3), {"enable_gqa": True}),
        ([*qkv(3, 4), torch.ones(3, 4, dtype=torch.int32)], {}),
        ([*qkv(3, 4, value_width=2), torch.ones(3, 5)], {}),
        (qkv(3, 4), {"dropout_p": 1.5}),
    ],
)
def test_errors_are_the_cpus(arguments, options):
    with pytest.raises(RuntimeError) as expected:
        attention(*arguments, **options)
    with pytest.raises(RuntimeError) as found:
        attention(*(x.to("xla") for x in arguments), **options)
    assert str(found.value).splitlines()[0] == str(expected.value).splitlines()[0]


def kept_weights(queries, keys, p=0.25):
    torch.manual_seed(1)
    zeros = [torch.zeros(2, 4, length, 1, device="xla") for length in (queries, keys)]
    return attention(*zeros, torch.eye(keys, device="xla"), dropout_p=p).cpu() != 0


def test_dropout_depends_on_positions_alone():
    kept = kept_weights(61, 67)
    assert torch.equal(kept[:, :, :6, :9], kept_weights(6, 9))
    assert not kept_weights(6, 9, p=1.0).any()
    centered = kept.float() - 0.75
    assert centered.mean().abs() < 0.01
    assert all((centered * centered.roll(1, axis)).mean().abs() < 0.005 for axis in range(4))


@pytest.mark.parametrize("mode", ["state", pytest.param("replayed", marks=pytest.mark.cpu_platform)])
def test_the_backward_pass_drops_the_same_weights(mode, request):
    kept = kept_weights(61, 67)[:, :, :18, :21]
    request.getfixturevalue(mode)

    def attend(query, key, value):
        if not query.is_xla:
            return ((query @ key.mT).softmax(3) * kept / 0.75) @ value
        torch.manual_seed(1)
        return checkpoint(attention, query, key, value, dropout_p=0.25, scale=1.0, use_reentrant=False)

    assert_matches_cpu(attend, *qkv(18, 21), grad=True)


@pytest.mark.slow
def test_dropout_draws_anew_and_nothing_else_draws():
    tensors, before = qkv(5, 7, device="xla"), torch.xla.get_rng_state()
    attention(*tensors)
    assert torch.equal(torch.xla.get_rng_state(), before)
    assert not torch.equal(attention(*tensors, dropout_p=0.5), attention(*tensors, dropout_p=0.5))


def test_transforms():
    def transformed(query, key, value):
        def attend(query):
            return attention(query, key, value, is_causal=True)

        (grad,) = torch.autograd.grad(attend(query).square().sum(), query, create_graph=True)
        (batched,) = torch.autograd.grad(attend(query), query, torch.stack([query, -query]), is_grads_batched=True)
        return grad, batched, torch.vmap(attend)(torch.stack([query, grad])), torch.func.jvp(attend, (query,), (grad,))

    def run(*tensors):
        with sdpa_kernel([SDPBackend.MATH, *[SDPBackend.FLASH_ATTENTION] * tensors[0].is_xla]):
            return transformed(*tensors)

    assert_matches_cpu(run, *qkv(3, 4, dtype=torch.float64), grad=True)


def test_autocast():
    def attend(*tensors):
        with torch.autocast(tensors[0].device.type, torch.bfloat16):
            return in_plain_xla(*tensors, is_causal=True)

    assert_matches_cpu(attend, *qkv(17, 17), grad=True, rtol=2e-2, atol=2e-2)


@pytest.mark.slow
def test_one_node_each_way_unless_math_is_asked_for():
    def recorded():
        tensors = qkv(5, 7, device="xla", requires_grad=True)
        torch_pjrt.sync()
        with FlopCounterMode(display=False) as counter:
            attention(*tensors).backward(tensors[0].detach())
        return {str(op): flops // (2 * 2 * 4 * 5 * 7 * 6) for op, flops in counter.get_flop_counts()["Global"].items()}

    assert recorded() == {"pjrt.attention": 2, "pjrt.attention_backward": 5}
    with sdpa_kernel(SDPBackend.MATH):
        assert recorded() == {"aten.bmm": 6}
    with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=True):
        assert recorded() == {"aten.bmm": 6}


@pytest.mark.parametrize("dynamic", [False, True])
def test_under_torch_compile(dynamic):
    def attend(*tensors):
        return attention(*(x.transpose(1, 2) for x in tensors[:3]), tensors[3]).transpose(1, 2).reshape(2, -1)

    compiled = torch.compile(attend, backend="pjrt", fullgraph=True, dynamic=dynamic)
    tensors = *torch.randn(3, 2, 7, 4, 6), torch.randn(7, 7)
    assert_matches_cpu(lambda *x: (compiled if x[0].is_xla else attend)(*x), *tensors, grad=True)


def test_memory_is_linear_in_the_length(monkeypatch):
    monkeypatch.undo()  # tiles of their real size
    tensors = [torch.ones(1, 1, 4096, 8, device="xla", requires_grad=True) for _ in range(3)]
    mask = torch.ones(4096, dtype=torch.bool, device="xla").expand(4096, -1)
    torch.xla.synchronize()
    torch.xla.reset_peak_memory_stats()
    before = torch.xla.memory_allocated()
    attention(*tensors, mask, dropout_p=0.1).sum().backward()
    assert tensors[2].grad.mean().item() == pytest.approx(1, abs=0.01)
    assert torch.xla.max_memory_allocated() - before < 4096 * 4096 * 4 / 2


@pytest.mark.parametrize("batches", [[(), ()], [(2, 1), (2, 1)], [(), (2,)], [(2,), (1,)], [(2,), (2,)]])
def test_a_transposed_query_gives_the_cpus_strides_at_any_rank(batches):
    def strides(device):
        query, key = (torch.randn(*batch, 3, 4, 8).to(device).transpose(-3, -2) for batch in batches)
        return torch.nn.functional.scaled_dot_product_attention(query, key, key).stride()

    assert strides("xla") == strides("cpu")


@pytest.mark.parametrize("hidden", [-1e4, -1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize(("length", "is_replayed"), [(12, False), (300, False), (300, True)])
def test_gradients_where_a_finite_mask_hides_a_whole_row(length, is_replayed, hidden, request):
    request.getfixturevalue("replayed") if is_replayed else None
    is_real = torch.arange(length) < torch.tensor([[length], [length - 5]])
    mask = ~(is_real[:, :, None] & is_real[:, None, :]) * torch.tensor(hidden)

    def attend(*operands):  # the CPU is exact only if it holds all the scores
        with contextlib.nullcontext() if operands[0].is_xla else sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(*operands, mask.to(operands[0].device))

    assert_matches_cpu(attend, *torch.randn(3, 2, length, 32), grad=True, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("hides", [None, False, -torch.inf])
def test_one_query_on_a_long_cache(dtype, hides):
    query, key, value = (torch.randn(2, heads, length, 40).to(dtype) for heads, length in [(6, 1), (2, 301), (2, 301)])
    mask = None if hides is None else torch.rand(2, 1, 1, 301) < torch.tensor([0.5, 0]).view(2, 1, 1, 1)
    mask = torch.where(mask, torch.randn(301), hides).to(dtype) if hides else mask
    expected = F.scaled_dot_product_attention(
        *(x.double() if x is not None and x.dtype == dtype else x for x in (query, key, value, mask)), enable_gqa=True
    )
    result = F.scaled_dot_product_attention(
        *(x if x is None else x.to("xla") for x in (query, key, value, mask)), enable_gqa=True
    )
    torch.testing.assert_close(result.cpu().double(), expected, rtol=0, atol=2 * torch.finfo(dtype).eps + 1e-6)
