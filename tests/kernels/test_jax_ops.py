import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import Array
from jax.experimental import pallas as pl
from torch.testing import assert_close

import torch_pjrt
from torch_pjrt import call_jax, jax_op


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype).to("xla").requires_grad_()


@jax_op("test_jax::wave")
def wave(x: Array, y: Array | None = None, power: int = 1, *, scale: float = 1.0) -> Array:
    return scale * jnp.sin(x if y is None else x * y) ** power


@jax_op("test_jax::best")
def best(rows: list[Array], picks: torch.Tensor) -> tuple[Array, Array]:
    stacked = jnp.stack(rows)[picks]
    return stacked.max(0), stacked.argmax(0)


def pallas_square(x: Array) -> Array:
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] ** 2

    block = pl.BlockSpec((2,), lambda i: (i,))
    return pl.pallas_call(kernel, x, grid=(len(x) // 2,), in_specs=[block], out_specs=block, interpret=True)(x)


square = jax_op("test_jax::square", backward=lambda grad, x: 2 * x * grad)(pallas_square)


def assert_same_with_gradients(found, wanted, inputs):
    assert_close(found, wanted)
    grad = torch.randn(wanted.shape, dtype=wanted.dtype).to(wanted.device)
    assert_close(torch.autograd.grad(found, inputs, grad), torch.autograd.grad(wanted, inputs, grad))


def test_the_schema_comes_from_the_annotations():
    schema = "test_jax::wave(Tensor x, Tensor? y=None, SymInt power=1, *, float scale=1.) -> Tensor"
    assert str(torch.ops.test_jax.wave.default._schema) == schema


def test_shapes_and_gradients_come_from_jax():
    x, y = leaf(3, 1), leaf(4, 2)[1:, 0]
    assert_same_with_gradients(wave(x, y, 2, scale=3.0), 3 * (x * y).sin() ** 2, [x, y])
    assert_same_with_gradients(wave(x), x.sin(), [x])
    assert wave(x.to("meta"), y.to("meta")).shape == (3, 3)


def test_lists_integers_and_several_results():
    rows, picks = [leaf(4) for _ in range(3)], torch.tensor([2, 0], device="xla")
    found, wanted = best(rows, picks), torch.stack(rows)[picks].max(0)
    assert_close(found[1], wanted[1])
    assert_same_with_gradients(found[0], wanted[0], rows)


def test_second_derivatives():
    x = leaf(3)
    (slope,) = torch.autograd.grad(wave(x).sum(), x, create_graph=True)
    assert_close(torch.autograd.grad(slope.sum(), x)[0], -x.sin())


def test_complex_gradients_follow_torch():
    z = leaf(3, dtype=torch.complex64)
    assert_same_with_gradients(wave(z), z.sin(), [z])


@pytest.mark.cpu_platform
def test_cpu_tensors_come_back_on_the_cpu_and_devices_do_not_mix():
    x, number = torch.randn(3, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    assert_same_with_gradients(wave(x), x.sin(), [x])
    y = leaf(3)
    assert_same_with_gradients(wave(y, number), (y * number.to("xla")).sin(), [y, number])
    assert wave(x.to("xla:1")).device == torch.device("xla:1")
    with pytest.raises(RuntimeError, match="test_jax::wave: Expected all tensors to be on the same device"):
        wave(x, y)


def test_a_training_step_is_one_program_compiled_once():
    x = leaf(4)
    for _ in range(3):
        x.grad = None
        (square(wave(x * 2)) + 1).sum().backward()
        torch_pjrt.sync()
    counts = torch_pjrt.metrics()
    assert (counts.compiles, counts.executions, counts.fallbacks) == (1, 3, {})
    assert_close(x.grad, 2 * (4 * x).sin())


@pytest.mark.parametrize("dynamic", [False, True])
def test_under_torch_compile(dynamic):
    function = torch.compile(lambda x: square(wave(x, scale=2.0)) + 1, backend="pjrt", fullgraph=True, dynamic=dynamic)
    for x in (leaf(4), leaf(6)):
        assert_same_with_gradients(function(x), 4 * x.sin() ** 2 + 1, [x])


def test_backward_replaces_jaxs_gradient_and_may_ask_for_the_output():
    @jax_op("test_jax::grow", backward=lambda grad, x, rate, y, *, output: (grad * output * 100, None))
    def grow(x: Array, rate: float, y: Array) -> Array:
        return jnp.exp(x * rate) + y

    x, y = leaf(3), leaf(3)
    result = grow(x, 2.0, y)
    result.sum().backward()
    assert_close(x.grad, result * 100)
    assert y.grad is None


@pytest.mark.parametrize(
    ("backward", "message"),
    [(lambda grad, x: (grad, grad), "for each of its 1 array"), (lambda grad, x: grad[1:], r"of shape \(3,\)")],
)
def test_a_wrong_backward_is_named(backward, message):
    op = jax_op("test_jax::wrong", backward=backward)(pallas_square)
    with pytest.raises(ValueError, match=f"backward of test_jax::wrong .*{message}"):
        op(leaf(4)).sum().backward()


def test_pallas_without_backward_says_what_to_do():
    op = jax_op("test_jax::forward_only")(pallas_square)
    x = leaf(4)
    assert_close(op(x), x * x)
    with pytest.raises(RuntimeError, match=r"test_jax::forward_only.*backward=.*Pallas"):
        op(x).sum().backward()


def test_bad_definitions():
    with pytest.raises(ValueError, match="namespace::name"):
        jax_op(pallas_square)
    with pytest.raises(ValueError, match="type annotation"):
        jax_op("test_jax::bare")(lambda x: x)


def test_call_jax_takes_and_gives_pytrees():
    def function(weights, x, *, mode):
        return {"y": jax.nn.relu(x @ weights["w"]) + weights["b"][0], "rest": (None, x.sum() * len(mode))}

    w, b, x = leaf(3, 2), leaf(2), leaf(4, 3)
    result = call_jax(function, {"w": w, "b": [b]}, x, mode="ab")
    assert_close(result["rest"], (None, x.sum() * 2))
    assert_same_with_gradients(result["y"], (x @ w).relu() + b, [w, b, x])


def test_call_jax_takes_arrays_and_keys_and_needs_no_tensor():
    key = jax.random.key(3)
    found = call_jax(lambda key, a, b: jax.random.normal(key, (2,)) + a * b, key, jnp.ones(2), np.full(2, 3.0))
    np.testing.assert_allclose(found.cpu(), jax.random.normal(key, (2,)) + 3, rtol=1e-6)
    assert_close(call_jax(jnp.eye, 2), torch.eye(2, device="xla"))


def test_a_new_lambda_compiles_only_if_it_computes_something_else():
    x = torch.ones(2).to("xla")
    for values in ([1, 2], [1, 2], [1, 3]):
        table = jnp.array(values)
        assert call_jax(lambda a, table=table: jax.nn.relu(a) * table, x).tolist() == values
    assert torch_pjrt.metrics().compiles == 2


def test_constants_that_python_calls_equal_are_told_apart():
    x = torch.ones(1, dtype=torch.int32, device="xla")
    assert [call_jax(jnp.multiply, x, n).dtype for n in (1, 1.0)] == [torch.int32, torch.float32]
    assert [call_jax(jnp.divide, x, zero).item() for zero in (0.0, -0.0)] == [np.inf, -np.inf]


def test_jax_code_has_64_bit_types_only_if_it_needs_them():
    def function(x):
        return x + jnp.cumsum(jnp.ones(1)).astype(int), jnp.argsort(x)

    assert [y.dtype for y in call_jax(function, leaf(1))] == [torch.float32, torch.int32]
    assert call_jax(function, torch.tensor([2**40], device="xla"))[0].item() == 2**40 + 1
    with jax.enable_x64(True):
        assert call_jax(function, leaf(1))[1].dtype == torch.int64


def test_custom_vjp_gives_a_pallas_kernel_its_gradient():
    function = jax.custom_vjp(pallas_square)
    function.defvjp(lambda x: (pallas_square(x), x), lambda x, grad: (2 * x * grad,))
    x = leaf(4)
    assert_same_with_gradients(call_jax(function, x), x * x, [x])


def test_call_jax_under_torch_func_and_torch_compile():
    def function(x):
        return call_jax(jnp.sin, x * 2).sum()

    x = leaf(3, 2)
    assert_close(torch.func.vmap(torch.func.grad(function))(x), 2 * (2 * x).cos())
    assert_same_with_gradients(torch.compile(function, backend="pjrt")(x), (2 * x).sin().sum(), [x])


def test_an_error_in_jax_code_is_raised_at_the_call():
    x = leaf(3)
    with pytest.raises(TypeError, match="reshape"):
        call_jax(lambda a: a.reshape(2), x)
    assert_close(call_jax(jnp.negative, x), -x)
