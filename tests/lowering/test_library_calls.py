"""The way from a program on the CPU platform to torch's kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from torch_pjrt._lowering.context import Spec
from torch_pjrt._platforms.cpu import allocator, library
from torch_pjrt._runtime import client, executables, settings

pytestmark = pytest.mark.cpu_platform
aten = torch.ops.aten
X = np.arange(24, dtype=np.float32).reshape(4, 6)


def compiled(function, *arrays, where=None):
    """As one of the device's own programs."""
    where = where or client.sharding_of(0)

    def lower():
        return jax.jit(function, out_shardings=where).lower(*arrays), None

    return executables.obtain(None, lower, lambda _: None, (), where)


def run(pieces, x, shape):
    return compiled(lambda x: library.run(pieces, [x], [Spec(shape, x.dtype)])[0], x)(x)


def squares(x):
    def pieces(x, out):
        return [library.Call(aten.mul.out, x[rows], x[rows], out=out[rows]) for rows in library.cut(x.shape[0], 3)]

    results = [Spec(x.shape, x.dtype)]
    return library.either(lambda x: library.run(pieces, [x], results), lambda x: [x * x], [x], results)[0]


def test_views_numbers_strings_lists_and_calls_reach_the_kernel():
    def pieces(x, out):
        yield library.Call(aten.add.out, x[1:, ::2].permute(1, 0), x[0, :3].expand(3, 3), alpha=0.5, out=out[:3])
        yield library.Call(aten.gelu.default, x[0, :3], approximate="tanh", into=[out[3]])
        yield library.Call(aten.sum.dim_IntList, library.Call(aten.neg.default, x[:, 3:]), [0], True, into=[out[4:]])

    x = torch.from_numpy(X)
    gelu = torch.nn.functional.gelu(x[0, :3], approximate="tanh")
    expected = torch.vstack([x[1:, ::2].T + 0.5 * x[0, :3], gelu, -x[:, 3:].sum(0)])
    np.testing.assert_array_equal(run(pieces, X, (5, 3)), expected)


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int8, np.int16, np.int32, np.float16, jnp.bfloat16])
def test_a_view_has_its_arrays_dtype(dtype):
    x = (X - 3).astype(np.int32).astype(dtype)
    results = [Spec(x.shape, X.dtype)]
    convert = compiled(lambda x: library.run(lambda x, y: [library.Call(aten.copy_.default, y, x)], [x], results)[0], x)
    np.testing.assert_array_equal(convert(x), x.astype(np.float32))


def test_a_kernels_exception_is_the_programs_error():
    def pieces(x, out):
        return [library.Call(aten.mm.default, x, x), library.Call(aten.neg.out, x, out=out)]

    with pytest.raises(jax.errors.JaxRuntimeError, match=r"kernel for aten::mm failed: .*cannot be multiplied"):
        run(pieces, X, X.shape).block_until_ready()
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"returned sizes \[6\] in place of \[4, 6\]"):
        run(lambda x, out: [library.Call(aten.neg.default, x[0], into=[out])], X, X.shape).block_until_ready()
    np.testing.assert_array_equal(compiled(squares, X)(X), X * X)


def test_the_callers_thread_keeps_its_modes_and_threads_to_itself():
    x = X / 7

    def pieces(x, out):
        return [library.Call(aten.mm.default, x, x.permute(1, 0), into=[out])]

    program = compiled(lambda x: library.run(pieces, [x], [Spec((4, 4), x.dtype)])[0], x)
    before = torch.__config__.parallel_info()
    with torch.autocast("cpu", torch.bfloat16):
        np.testing.assert_allclose(allocator.on_this_thread(lambda: program(x)), x @ x.T, rtol=1e-6)
    assert torch.__config__.parallel_info() == before


def test_only_the_devices_own_programs_on_one_device_call_the_library(monkeypatch):
    assert library.CALL in compiled(squares, X).as_text()
    over_mesh = NamedSharding(Mesh(np.array(jax.devices()), "devices"), PartitionSpec("devices"))
    assert library.CALL not in compiled(squares, X, where=over_mesh).as_text()
    assert library.CALL not in jax.jit(squares).lower(X).as_text()
    assert library.CALL not in jax.export.export(jax.jit(squares))(X).mlir_module()
    monkeypatch.setattr(settings, "calls_libraries", False)
    assert library.CALL not in compiled(lambda x: squares(x), X).as_text()


def test_jax_transforms_the_portable_form():
    np.testing.assert_array_equal(squares(jnp.asarray(X)), X * X)
    np.testing.assert_array_equal(jax.vmap(squares, 1)(X), X.T * X.T)
    np.testing.assert_array_equal(jax.grad(lambda x: squares(x).sum())(X), 2 * X)

    def shift(x):
        return library.either(None, lambda x: [jnp.roll(x, 1, 0)], [x], [Spec(x.shape, x.dtype)])[0]

    np.testing.assert_array_equal(jax.linear_transpose(shift, X)(X)[0], np.roll(X, -1, 0))


def test_parts_cover_an_axis():
    assert library.cut(100, 3, 16) == [slice(0, 32), slice(32, 64), slice(64, 100)]
    assert library.cut(2, 5) == [slice(0, 1), slice(1, 2)]
    assert list(library.grids(4, 2)) == [(4, 1), (2, 2), (1, 4)]
