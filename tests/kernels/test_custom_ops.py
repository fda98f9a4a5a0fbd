import os
import shlex
import subprocess

import jax.numpy as jnp
import pytest
import torch
from jax import Array
from torch.library import opcheck
from torch.testing._internal.optests import OpCheckError

import torch_pjrt

ALL_TESTS = [
    "test_schema",
    "test_autograd_registration",
    "test_faketensor",
    "test_aot_dispatch_static",
    "test_aot_dispatch_dynamic",
]


def sample(device="xla"):
    return (torch.randn(2, 3).to(device).requires_grad_(),)


@pytest.fixture
def library():
    with torch.library._scoped_library("test_custom", "FRAGMENT") as library:
        library.define("op(Tensor x) -> Tensor")
        yield library


def cube_op(name, **options):
    @torch.library.custom_op(f"test_custom::{name}", mutates_args=(), **options)
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x**3

    cube.register_fake(torch.empty_like)
    cube.register_autograd(
        lambda ctx, grad: 3 * ctx.saved_tensors[0] ** 2 * grad,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return cube


@pytest.mark.parametrize(("device_types", "fallbacks"), [(None, 0), ("xla", 0), ("cpu", 1)])
def test_ordinary_custom_ops(device_types, fallbacks):
    cube = cube_op(f"cube_{device_types}", device_types=device_types)
    x = torch.tensor([1.0, 2.0], device="xla", requires_grad=True)
    result = cube(x)
    assert (result.tolist(), torch.autograd.grad(result.sum(), x)[0].tolist()) == ([1, 8], [3, 12])
    assert result.is_xla and sum(torch_pjrt.metrics().fallbacks.values()) == fallbacks


@pytest.mark.slow
def test_an_extension_with_only_a_cpu_kernel_takes_the_counted_fallback(tmp_path):
    source, built = tmp_path / "extension.cpp", tmp_path / "extension.so"
    source.write_text("""
        #include <ATen/core/Tensor.h>
        #include <torch/library.h>
        void count_up(const at::Tensor& x) {
          for (int64_t i = 0; i < x.size(0); i++) x.data_ptr<float>()[i * x.stride(0)] += i;
        }
        TORCH_LIBRARY(test_extension, m) { m.def("count_up(Tensor(a!) x) -> ()"); }
        TORCH_LIBRARY_IMPL(test_extension, CPU, m) { m.impl("count_up", count_up); }
    """)
    root, compiler = os.path.dirname(torch.__file__), shlex.split(os.environ.get("CXX", "c++"))
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
    subprocess.run([*compiler, source, "-o", built, *flags], check=True)
    torch.ops.load_library(built)
    x = torch.ones(6, device="xla")
    torch.ops.test_extension.count_up(x[::2])
    assert x.tolist() == [1, 1, 2, 1, 3, 1]
    assert torch_pjrt.metrics().fallbacks == {"test_extension::count_up": 1}


@pytest.mark.slow
def test_opcheck_passes_correct_ops():
    @torch_pjrt.jax_op("test_custom::row_norms")
    def row_norms(x: Array) -> Array:
        return jnp.linalg.norm(x, axis=1)

    for op in (cube_op("checked"), row_norms):
        assert opcheck(op, sample(), test_utils=ALL_TESTS) == dict.fromkeys(ALL_TESTS, "SUCCESS")


def test_opcheck_passes_an_op_that_has_no_gradient(library):
    library.impl("op", lambda x: x.detach() > 0, "XLA")
    assert opcheck(torch.ops.test_custom.op, sample(), test_utils=ALL_TESTS[1]) == {ALL_TESTS[1]: "SUCCESS"}


@pytest.mark.parametrize("device", ["xla", "cpu"])
def test_opcheck_catches_autograd_on_a_backend_key(library, device):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad * 2)

    library.impl("op", Double.apply, device.upper())
    with pytest.raises(OpCheckError, match="does not have an autograd kernel"):
        opcheck(torch.ops.test_custom.op, sample(device), test_utils="test_autograd_registration")


@pytest.mark.parametrize(
    ("kernel", "fake", "message"),
    [
        (lambda x: x.add_(1).clone(), torch.empty_like, "test_schema.*not defined as mutable but was mutated"),
        (lambda x: x.view_as(x), torch.empty_like, "test_schema.*not defined to alias output but was aliasing"),
        (torch.clone, lambda x: x.new_empty(3), "test_faketensor"),
        (torch.clone, lambda x: torch.empty_like(x).double(), "test_faketensor"),
    ],
)
def test_opcheck_catches_a_broken_contract(library, kernel, fake, message):
    library.impl("op", kernel, "XLA")
    torch.library.register_fake("test_custom::op", fake, lib=library)
    with pytest.raises(OpCheckError, match=message):
        opcheck(torch.ops.test_custom.op, (torch.randn(2, 3).to("xla"),))
