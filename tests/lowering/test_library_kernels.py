"""Products and convolutions by torch's libraries, on the CPU platform."""

import collections

import forced_padding
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax import lax
from support import assert_matches_cpu, run_python

import torch_pjrt
from torch_pjrt._execute import values
from torch_pjrt._lowering import sizes
from torch_pjrt._lowering.context import Context, Spec
from torch_pjrt._lowering.either import either_p
from torch_pjrt._lowering.table import lowerings
from torch_pjrt._platforms.cpu import choices, convolution, library, products
from torch_pjrt._platforms.cpu import threads as cpu_threads
from torch_pjrt._runtime import client, executables

F32, BF16 = np.dtype(np.float32), np.dtype(jnp.bfloat16)
pytestmark = [pytest.mark.cpu_platform, pytest.mark.skipif(not choices.onednn_takes(F32), reason="it needs oneDNN")]
DTYPES = [torch.float32, *[torch.bfloat16] * choices.onednn_takes(BF16)]
PRODUCT = "onednn_product" if choices.onednn_multiplies() else "mm"
FORWARD, BACKWARD = "_convolution_pointwise", "convolution_backward"


@pytest.fixture
def kernels(monkeypatch):
    """The ops that new programs call. Even small work goes to the libraries, as if on six threads of an AMD."""
    called, make = [], library.Call.__init__

    def noting(self, op, *arguments, **keywords):
        called.append(op._opname.replace("bmm", "mm"))
        make(self, op, *arguments, **keywords)

    monkeypatch.setattr(library.Call, "__init__", noting)
    monkeypatch.setattr(cpu_threads, "count", lambda: 6)
    monkeypatch.setattr(library, "LEAST_FLOPS_OF_A_PIECE", 1)
    monkeypatch.setattr(choices, "LEAST_MULTIPLICATIONS", 1)
    monkeypatch.setattr(choices, "MOST_MULTIPLICATIONS_FOR_XLA", 0)
    features = choices._processor() - {"GenuineIntel"}
    monkeypatch.setattr(choices, "_processor", lambda: features)
    return called


def whole_numbers(*shape, dtype=torch.float32):
    """Their sums are exact in float32 in any order, so results must match to the bit, if they are rounded once."""
    return torch.randint(-15, 16, shape).to(dtype)


def assert_exact(function, *operands):
    """With its gradients, against float64."""

    def run(device, dtype):
        inputs = [x.detach().to(device, dtype).requires_grad_() for x in operands]
        y = function(*inputs)
        return [y, *torch.autograd.grad(y, inputs, (torch.arange(y.numel()) % 7 - 3).view(y.shape).to(y))]

    dtype = operands[0].dtype
    expected = [each.to(dtype) for each in run("cpu", torch.float64)]
    torch.testing.assert_close(run("xla", dtype), expected, rtol=0, atol=0, check_device=False)
    assert not torch_pjrt.metrics().fallbacks


def run(function, *arrays):
    def lower():
        return jax.jit(function).lower(*arrays), None

    return executables.obtain(None, lower, lambda _: None, (), client.sharding_of(0))(*arrays)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(50, 70), (37, 70), (37,)]),
        (F.linear, [(1, 90), (100, 90)]),
        (torch.mm, [(9, 300), (300, 10)]),
        (torch.addmm, [(33, 1), (33, 20), (20, 40)]),
        (lambda c, a, b: torch.addmm(c, a.T, b.T, beta=2, alpha=4), [(21, 40), (30, 21), (40, 30)]),
        (torch.addmv, [(100,), (100, 80), (80,)]),
        (lambda a, b: a.mT @ b, [(7, 20, 30), (7, 20, 17)]),
        (torch.baddbmm, [(2, 1, 50), (2, 40, 9), (2, 9, 50)]),
    ],
)
def test_products(function, shapes, dtype, kernels):
    assert_exact(function, *(whole_numbers(*shape, dtype=dtype) for shape in shapes))
    assert kernels.count(PRODUCT) > 2


@pytest.mark.parametrize(("form", "kernel"), [("blas", "mm"), *[("onednn", PRODUCT)] * choices.onednn_multiplies()])
@pytest.mark.parametrize(
    ("left", "right", "numbers"),
    [
        ((200, 20), (200, 17), (((0,), (0,)), ((), ()))),
        ((5, 40, 6), (50, 6, 5), (((0, 2), (2, 1)), ((), ()))),
        ((30, 2, 20), (2, 40, 20), (((2,), (2,)), ((1,), (0,)))),
    ],
)
def test_any_dot_general(left, right, numbers, form, kernel, kernels, monkeypatch):
    monkeypatch.setattr(choices, "for_product", lambda *_: form)
    a, b = whole_numbers(*left).numpy(), whole_numbers(*right).numpy()
    found = run(lambda a, b: products.dot_general(a, b, numbers), a, b)
    np.testing.assert_array_equal(found, lax.dot_general(a, b, numbers))
    assert kernels.count(kernel) > 2


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("function", "shapes", "options", "expected"),
    [
        (F.conv2d, [(3, 40, 9, 8), (35, 40, 3, 3), (35,)], {"padding": 1}, {FORWARD, BACKWARD}),
        (F.conv2d, [(1, 3, 20, 21), (40, 3, 5, 3)], {"stride": 2, "dilation": (1, 2)}, {FORWARD, BACKWARD}),
        (F.conv2d, [(2, 48, 7, 7), (48, 1, 3, 3), (48,)], {"groups": 48, "padding": 2}, {FORWARD, BACKWARD}),
        (F.conv1d, [(2, 12, 30), (48, 4, 4)], {"groups": 3, "stride": 3}, {FORWARD, BACKWARD}),
        (F.conv3d, [(2, 4, 5, 6, 7), (5, 4, 2, 3, 2)], {"padding": (1, 0, 1)}, {FORWARD, BACKWARD}),
        (F.conv_transpose2d, [(2, 8, 6, 5), (8, 33, 3, 3), (33,)], {"stride": 2, "output_padding": 1}, {BACKWARD}),
        (F.conv2d, [(2, 30, 8, 7), (20, 30, 1, 1), (20,)], {"stride": 2}, {PRODUCT}),
    ],
)
def test_convolutions(function, shapes, options, expected, dtype, kernels):
    assert_exact(lambda *operands: function(*operands, **options), *(whole_numbers(*s, dtype=dtype) for s in shapes))
    assert expected <= set(kernels)


def test_a_small_map_with_many_filters_is_a_product(kernels):
    assert_exact(lambda x, w: F.conv2d(x, w, padding=1), whole_numbers(2, 16, 3, 3), whole_numbers(40, 16, 3, 3))
    assert PRODUCT in kernels and not {FORWARD, BACKWARD} & set(kernels)


def test_any_conv_general_dilated(kernels):
    x, weight = whole_numbers(2, 9, 8, 6).numpy(), whole_numbers(3, 2, 3, 10).numpy()
    for padding, is_served in [([(-1, 0), (0, 0)], False), ([(1, -2), (0, 3)], True), ([(1, 1), (2, 2)], True)]:
        options = ((2, 1), padding, None, (1, 2), ("NHWC", "HWIO", "NHWC"), 2)
        found = run(lambda x, w, options=options: convolution.conv_general_dilated(x, w, *options), x, weight)
        np.testing.assert_array_equal(found, lax.conv_general_dilated(x, weight, *options))
        assert (FORWARD in kernels) == is_served


def test_the_choice_of_a_products_form(monkeypatch):
    assert choices.for_product(F32, 1, 8, 8, 8) == choices.for_product(F32, 10_000, 3, 3, 3) == "xla"
    assert choices.for_product(np.dtype(np.float64), 1, 512, 512, 512) == "xla"
    for maker, has_avx512, single, batched in [
        ("AuthenticAMD", True, "onednn", "onednn"),
        ("GenuineIntel", True, "blas", "onednn"),
        ("AuthenticAMD", False, "blas", "blas"),
        ("GenuineIntel", False, "blas", "blas"),
    ]:
        monkeypatch.setattr(choices, "_processor", lambda maker=maker: {maker, "avx2"})
        monkeypatch.setattr(choices, "onednn_multiplies", lambda has_avx512=has_avx512: has_avx512)
        assert choices.for_product(F32, 1, 512, 512, 512) == choices.for_product(F32, 1, 1, 512, 512) == single
        assert choices.for_product(F32, 4, 64, 64, 64) == batched
    quick = [choices.is_too_quick_for_onednn(*sizes) for sizes in [(64, 64, 64), (2048, 64, 4), (20, 576, 576)]]
    assert quick == [True, False, False]


@pytest.mark.slow
def test_onednn_held_to_avx2_runs_them_even_after_a_process_that_had_more(tmp_path):
    source = """
        import torch, torch_pjrt
        for dtype in (torch.float32, torch.bfloat16):
            x, image = torch.ones(4, 64, 64, dtype=dtype).to("xla"), torch.ones(2, 16, 20, 20, dtype=dtype).to("xla")
            results = [x @ x, x[0] @ x[0], torch.conv2d(image, image[:, :, :4, :4])]
            print(*(y.unique().item() for y in results))
    """
    for instructions in ("ALL", "AVX2"):
        done = run_python(source, TORCH_PJRT_CACHE=tmp_path, ONEDNN_MAX_CPU_ISA=instructions)
        assert done.stdout.split() == ["64.0", "64.0", "256.0"] * 2


def test_infinities_and_nans_spread_as_on_the_cpu(kernels):
    a, b = torch.randn(41, 42), torch.randn(42, 43)
    a[3, 4], b[5, 6] = torch.inf, torch.nan
    assert_matches_cpu(torch.mm, a, b, atol=1e-4, rtol=0)
    assert PRODUCT in kernels


def test_sizes_that_vary_give_plain_primitives():
    n, h, w = jax.export.symbolic_shape("n, h, w", constraints=["h >= 4", "w >= 4"])
    image, features, weight = (n, 32, h, w), (n, 48, (h - 1) // 2 + 1, (w - 1) // 2 + 1), (48, 32, 3, 3)
    geometry = ([2], [1], [1], False, [0], 1)

    def primitives(name, results, shapes, *others):
        op = Context(tuple(Spec(shape, F32) for shape in results), None, lax.Precision.HIGHEST, None)
        specs = [jax.ShapeDtypeStruct(shape, F32) for shape in shapes]
        jaxpr = jax.make_jaxpr(lambda *operands: lowerings[name].function(op, *operands, *others))(*specs)
        assert [each.shape for each in jaxpr.out_avals] == results
        return {equation.primitive for equation in jaxpr.eqns}

    token = sizes.upper_bound.set(lambda size: int(eval(str(size), {"floordiv": int.__floordiv__}, bounds)))
    bounds = {"n": 4, "h": 16, "w": 16}
    assert lax.dot_general_p in primitives("addmm", [(n, 256)], [(256,), (n, 256), (256, 256)], 1, 1)
    assert lax.conv_general_dilated_p in primitives("convolution", [features], [image, weight, (48,)], *geometry)
    operands, results = [features, image, weight], [image, weight, (48,)]
    assert either_p in primitives("convolution_backward", results, operands, None, *geometry, [True] * 3)
    sizes.upper_bound.reset(token)


@pytest.mark.parametrize(
    ("function", "shapes", "kernel"),
    [
        (F.linear, [(51, 71), (38, 71), (38,)], PRODUCT),
        (lambda x, weight: F.conv2d(x, weight, None, 2, 1), [(4, 5, 18, 15), (20, 5, 3, 3)], FORWARD),
    ],
)
def test_a_padded_program_calls_them_at_its_bounds(function, shapes, kernel, kernels, monkeypatch):
    forced_padding.install(monkeypatch.setattr)
    monkeypatch.setattr(forced_padding, "outcomes", collections.Counter())
    assert_exact(function, *(whole_numbers(*shape) for shape in shapes))
    assert kernel in kernels and forced_padding.outcomes and set(forced_padding.outcomes) <= {"all", "some"}


@pytest.mark.slow
@pytest.mark.parametrize(  # a width for each, as a plan keeps the form that it was traced in
    ("form", "width"), [("blas", 72), *[("onednn", 73)] * choices.onednn_multiplies(), ("portable", 74)]
)
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, lambda batch, length, width: [(batch, length, width), (40, width)]),
        (lambda x, weight: x.T @ weight, lambda _, length, width: [(width, length), (width, 40)]),
    ],
    ids=["merged rows", "transposed"],
)
def test_a_padded_product_takes_its_true_sizes(function, shapes, form, width, kernels, state, monkeypatch):
    monkeypatch.setattr(values, "blank", forced_padding.poisoned)
    monkeypatch.setattr(choices, "LEAST_MULTIPLICATIONS_AT_ANY_SIZE", 1)
    monkeypatch.setattr(choices, "for_product", lambda *_: form)
    if form == "portable":
        monkeypatch.setattr(library, "either", lambda _, portable, operands, __: portable(*operands))
    for batch, length in [(7, 29), (6, 31), (5, 23), (4, 27), (7, 19), (3, 2), (2, 5)]:
        assert_exact(function, *(whole_numbers(*shape) for shape in shapes(batch, length, width)))
    assert torch_pjrt.metrics().padded_runs >= 4
    assert ("product_of_any_size" in kernels) == (form != "portable")


@pytest.mark.slow
def test_a_new_process_loads_such_a_program_starts_no_openmp_team_and_can_fork(tmp_path):
    source = """
        import os, torch, torch_pjrt
        from torch_pjrt._platforms.cpu import library
        lowered, run = [], library.run
        library.run = lambda *arguments: lowered.append(1) or run(*arguments)
        x = torch.ones(50, 640).to("xla")
        y = (x.T @ x).mean().item()
        if not os.fork():
            torch.set_num_threads(1)  # as a DataLoader's worker does
            os._exit(int(torch.conv2d(torch.ones(2, 1, 3, 3), torch.ones(1, 1, 3, 3)).sum()))
        print(y, len(lowered), torch_pjrt.metrics().compiles, os.waitstatus_to_exitcode(os.wait()[1]))
    """

    def outcome(switch):
        variables = {"TORCH_PJRT_CACHE": tmp_path, "TORCH_PJRT_LIBRARY_KERNELS": switch, "OMP_DISPLAY_AFFINITY": "true"}
        done = run_python(source, timeout=60, OMP_AFFINITY_FORMAT="team of %N", **variables)
        return done.stdout.split(), done.stderr.count("team of")

    assert outcome("on")[0] == ["50.0", "1", "1", "18"]
    assert outcome("on") == (["50.0", "0", "0", "18"], 0)  # with its plans on the disk, torch runs nothing else
    assert outcome("off")[0] == ["50.0", "0", "1", "18"]
