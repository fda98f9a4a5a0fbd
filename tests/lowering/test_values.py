"""Values that the compiler or a lowering would change if nothing kept it from that."""

import math

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lowering.rewrites import FUSED, MERGED, NAN, data
from support import ON_CPU_PLATFORM, assert_matches_cpu, run_python

import torch_pjrt
from torch_pjrt._execute import host
from torch_pjrt._lowering import dtypes
from torch_pjrt._runtime import client, options
from torch_pjrt._schedule.policy import Policy

CASES = MERGED | FUSED


@pytest.mark.parametrize("name", CASES)
def test_compiled(name):
    function, inputs, tolerance = CASES[name]
    assert_matches_cpu(function, *inputs, rtol=tolerance, atol=0)


@pytest.mark.cpu_platform
@pytest.mark.parametrize("name", ["two divisions", "extremes", "a shift in one row"])
def test_in_the_default_mode_before_and_after_replay_ends(name, auto_mode):
    for size in range(2, 2 + Policy.one_offs_before_replay):
        [torch.sin, torch.cos, torch.tan, torch.atan][size % 4](torch.ones(size).to("xla")).cpu()
    function, inputs, tolerance = CASES[name]
    torch_pjrt.reset_metrics()
    for _ in range(Policy.most_replays + 2):
        assert_matches_cpu(function, *inputs, rtol=tolerance, atol=0)
    assert torch_pjrt.metrics().replays == Policy.most_replays and torch_pjrt.metrics().executions == 2


@pytest.mark.parametrize("name", CASES)
def test_exported_and_compiled_with_xlas_own_options(name):
    function, inputs, tolerance = CASES[name]
    module = type("Case", (torch.nn.Module,), {"forward": staticmethod(function)})()
    exported = torch_pjrt.export(module, inputs)
    with jax.enable_x64(True):
        arrays = [x.view(torch.uint8).numpy().view(dtypes.to_numpy(x.dtype)) for x in inputs]
        made = jax.tree.leaves(exported.call(*arrays))
    found = [host.bytes_of(x).view(dtypes.to_torch(x.dtype)).view(x.shape) for x in made]
    torch.testing.assert_close(found, jax.tree.leaves(function(*inputs)), rtol=tolerance, atol=0, equal_nan=True)


@pytest.mark.cpu_platform
def test_the_users_passes_are_disabled_as_well_as_ours():
    passes = options.with_defaults((("xla_disable_hlo_passes", "cse"),))["xla_disable_hlo_passes"]
    assert {"algsimp", "cse"} <= set(passes.split(","))
    function, inputs, _ = MERGED["two constants"]
    with torch_pjrt.compile(custom_compile_options={"xla_disable_hlo_passes": "cse"}):
        assert_matches_cpu(function, *inputs, rtol=0, atol=0)


def test_an_option_that_drops_a_guard_says_what_is_at_risk():
    with pytest.warns(UserWarning, match="xla_allow_excess_precision=True, fused bfloat16 ops skip"):
        torch_pjrt.compile(custom_compile_options={"xla_allow_excess_precision": True})


def test_a_guard_that_the_compiler_refuses_is_not_dropped_in_silence(monkeypatch):
    monkeypatch.setitem(options._GUARDS, "xla_no_longer_there", (False, "sums go wrong"))
    with pytest.warns(UserWarning, match="refuses the option xla_no_longer_there, without which sums go wrong"):
        kept = options._defaults.__wrapped__(client.platform())
    assert "xla_no_longer_there" not in kept and "xla_allow_excess_precision" in kept


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("count", [1, 200_000], ids=["one thread", "many threads"])
def test_subnormal_numbers_are_kept(count, dtype):
    tiny = torch.finfo(dtype).tiny
    x = torch.tensor([tiny / 4, tiny / 16, tiny * 2], dtype=dtype).repeat(count)
    assert_matches_cpu(lambda x: (x * 3, x / 4, x > 0, x.double(), x.max()), x, rtol=0, atol=0)
    assert_matches_cpu(lambda x: (x.log(), x.log2(), x.rsqrt(), x.lgamma()), x)
    assert_matches_cpu(lambda x: (x.exp(), F.softplus(x)), x.double().log().to(dtype), rtol=2e-2, atol=0)


@pytest.mark.cpu_platform
def test_subnormal_numbers_are_kept_in_a_product_and_on_a_mesh():
    x = torch.full((256, 256), 1e-20)
    assert_matches_cpu(lambda x: x @ x, x, rtol=1e-3, atol=0)
    sharded = x.to("xla")
    torch_pjrt.spmd.mark_sharding(sharded, torch_pjrt.spmd.Mesh(4, "rows"), ("rows", None))
    assert torch.equal((sharded * sharded).cpu(), x * x)


def test_the_ends_of_tanh_and_erfc():
    x = torch.linspace(4, 10, 200)
    assert_matches_cpu(
        lambda x: 1 - x.tanh().abs(), torch.cat([x, -x]), rtol=0, atol=2 ** -(22 + ON_CPU_PLATFORM)
    )  # a GPU divides less exactly
    assert_matches_cpu(lambda x: x.tanh() < 1, torch.tensor([8, 8.5, 8.9, 9.1]))
    assert_matches_cpu(torch.erfc, torch.linspace(9, 9.6, 50), rtol=1e-3, atol=0)


@pytest.mark.parametrize("value", [0.1, 1234.567, 3e37])
def test_a_constant_has_no_variance(value):
    x = torch.full((6, 100, 7), value).to("xla") * 0.3
    normalized = [F.layer_norm(x, [100, 7], eps=1e-12), F.group_norm(x, 2, eps=1e-12)]
    normalized.append(F.batch_norm(x, None, None, training=True, eps=1e-12))
    assert not any(each.any() for each in [x.var(), x.std(1), torch.var_mean(x, (0, 2))[0], *normalized])


def test_a_variance_is_not_spoiled_by_its_first_element():
    x = torch.randn(3, 5000)
    x[:, 0] = torch.tensor([1e6, math.inf, NAN])
    assert_matches_cpu(lambda x: (x.var(1), torch.var_mean(x[0])), x, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize(
    ("shape", "dims"),
    [((3_000_000,), 0), ((2, 4099), 1), ((70_000, 3), 0), ((40, 3, 50, 2), (0, 2)), ((33, 2, 5000), (0, 2))],
)
def test_long_sums_stay_accurate(shape, dims):
    x = torch.full(shape, 0.1) + torch.rand(shape) * 1e-3
    torch.testing.assert_close(x.to("xla").sum(dims).cpu(), x.double().sum(dims).float(), rtol=5e-6, atol=0)
    assert_matches_cpu(lambda x: (x.amax(dims), (-x).amax(dims), (x * 1e5).long().amin(dims)), x, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_extremes_of_long_rows_and_columns(dtype):
    x = torch.randn(6, 5000, dtype=dtype)
    x[0], x[1], x[2, 7], x[3, 9], x[4, ::2] = -x[0].abs(), -torch.inf, torch.nan, -torch.nan, torch.inf
    x[5] = x[5].abs() * torch.finfo(dtype).tiny / 64
    assert_matches_cpu(lambda x: (x.amax(1), x.amin(1), x.amax(0), x.amin(0), x[:2].max()), x, rtol=0, atol=0)


def test_a_long_dot_product_stays_accurate():
    x = (torch.randn(2, 1, 500_000) * 30).round()
    exact, on_device = (x.double() @ x.double().mT).float(), x.to("xla")
    torch.testing.assert_close((on_device @ on_device.mT).cpu(), exact, rtol=1e-5, atol=0)
    torch.testing.assert_close((on_device[0, 0] @ on_device[0, 0]).cpu(), exact[0, 0, 0], rtol=1e-5, atol=0)


def test_a_product_with_a_factor_of_zero_is_left_out():
    def run(bias, a):
        return [torch.addmm(bias, a, bias, alpha=alpha) for alpha in (0, 1, 0)], torch.addmv(
            bias[0], a, bias[0], alpha=0
        )

    assert_matches_cpu(run, data(4, 4), torch.full((4, 4), NAN))


def test_each_form_of_kaisers_window():
    for arguments in [(9,), (9, False), (9, True, 3.0), (1,)]:
        torch.testing.assert_close(torch.kaiser_window(*arguments, device="xla").cpu(), torch.kaiser_window(*arguments))


def test_argmax_of_a_float8_that_has_no_infinity():
    assert_matches_cpu(lambda x: x.argmax(0), torch.tensor([-3.0]).to(torch.float8_e4m3fn))


@pytest.mark.slow
@pytest.mark.cpu_platform
def test_a_small_jax_program_still_flushes():
    run_python("""
        import jax, numpy as np, torch, torch_pjrt
        assert (torch.full((3,), 1e-39).to("xla") * 2).cpu().all()
        assert not np.asarray(jax.jit(lambda x: x * 2)(np.full(3, 1e-39, np.float32))).any()
        assert (torch.full((3,), 1e-39) * 2).all()
    """)


def test_the_seal_passes_gradients_and_batches_in_jax():
    def function(x):
        return torch_pjrt.call_torch(lambda x: (x * x).sqrt() / 2, x).sum()

    np.testing.assert_allclose(jax.vmap(jax.grad(function))(np.array([[3.0], [-2.0]], np.float32)), [[0.5], [-0.5]])


@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_product_over_an_empty_axis(batch):
    """An expert that gets no token has one in its backward pass."""
    a, b = torch.randn(*batch, 64, 0), torch.randn(*batch, 0, 96)
    add = torch.baddbmm if batch else torch.addmm
    assert_matches_cpu(lambda a, b, c: (a @ b, add(c, a, b), add(c, a, b, beta=2)), a, b, torch.randn(96))
