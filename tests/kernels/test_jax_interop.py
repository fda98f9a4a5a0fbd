import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal
from torch.utils.checkpoint import checkpoint

import torch_pjrt
from torch_pjrt import call_torch, from_jax, to_jax

X = np.linspace(-1, 2, 6, dtype=np.float32).reshape(2, 3)


def torch_gradient(function):
    x = torch.tensor(X, requires_grad=True)
    return torch.autograd.grad(function(x.clone()).sum(), x)[0]


def test_neither_direction_copies():
    array = jnp.arange(6.0).reshape(2, 3)
    assert to_jax(from_jax(array)).unsafe_buffer_pointer() == array.unsafe_buffer_pointer()
    tensor = from_jax(array) + 1
    assert to_jax(tensor).unsafe_buffer_pointer() == to_jax(tensor).unsafe_buffer_pointer()
    counts = torch_pjrt.metrics()
    assert (counts.executions, counts.uploads, counts.downloads) == (1, 0, 0)


def test_arrays_outlive_writes_to_their_tensors():
    imported = jnp.ones(1 << 15)
    tensors = [from_jax(imported), torch.ones(1 << 15, device="xla")]
    exported = []
    for _ in range(3):
        for tensor in tensors:
            tensor.add_(1)
        torch_pjrt.sync()
        exported.append(to_jax(tensors[1]))
    assert [float(array[0]) for array in (imported, *exported)] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "view", [lambda x: x.t(), lambda x: x[1], lambda x: x[0, 1], lambda x: x[:0], lambda x: x[:1].expand(4, 3)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64, torch.bool])
def test_views_and_dtypes_survive_the_round_trip(view, dtype):
    tensor = torch.arange(6).view(2, 3).to(dtype)
    torch.testing.assert_close(from_jax(to_jax(view(tensor.to("xla")))).cpu(), view(tensor))


@pytest.mark.cpu_platform
def test_pytrees_and_devices():
    arrays = to_jax({"a": [torch.ones(1, device="xla:2", requires_grad=True)]})
    assert arrays["a"][0].devices() == {jax.devices()[2]}
    assert from_jax(arrays)["a"][0].device == torch.device("xla:2")


def test_a_sharded_array_arrives_whole():
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    assert (from_jax(jax.device_put(jnp.arange(8), sharding)) * 2).tolist() == list(range(0, 16, 2))


def test_what_cannot_be_converted():
    with pytest.raises(TypeError, match="a tensor on cpu"):
        to_jax(torch.ones(1))
    with pytest.raises(TypeError, match="ndarray"):
        from_jax(X)
    with pytest.raises(TypeError, match="call_torch"):
        jax.jit(from_jax)(X)


def with_views_and_writes(x):
    x.mul_(2)
    y = torch.zeros(3, 3, device=x.device)
    y[1:].copy_(x.sin())
    y.t()[0].add_(x[0])
    return y.cumsum(0).softmax(1)[x.argmax(1)] * x


@pytest.mark.parametrize(
    "transform",
    [lambda f: f, jax.jit, lambda f: jax.jit(f).lower(jax.ShapeDtypeStruct(X.shape, X.dtype)).compile()],
    ids=["eager", "jit", "ahead of time"],
)
def test_views_and_writes(transform):
    function = transform(lambda x: call_torch(with_views_and_writes, x))
    for values in (X, -X):
        array = jnp.asarray(values)
        assert_allclose(function(array), with_views_and_writes(torch.tensor(values)), rtol=1e-5)
        assert_array_equal(array, values)


def test_vmap():
    batch = np.stack([X, -X, X * X], axis=1)
    found = jax.jit(jax.vmap(lambda x: call_torch(with_views_and_writes, x), 1))(batch)
    assert_allclose(found, [with_views_and_writes(torch.tensor(x)) for x in (X, -X, X * X)], rtol=1e-5)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: -3 * grad)


def partly_without_grad(x):
    with torch.no_grad():
        scale = x.exp()
    return x * scale


@pytest.mark.parametrize(
    "function", [with_views_and_writes, lambda x: x * x.detach(), partly_without_grad, Reversed.apply, torch.relu]
)
def test_gradients_are_torchs(function):
    def loss(x):
        return call_torch(function, x).sum()

    assert_allclose(jax.jit(jax.grad(loss))(X), torch_gradient(function), rtol=1e-4, atol=1e-6)


def test_transformations_compose():
    def loss(x):
        return call_torch(lambda x: (x**3 * x.detach()).sum(), x)

    assert_allclose(jax.grad(jax.jit(loss))(X), 3 * X**3, rtol=1e-5)
    assert_allclose(jax.vmap(jax.grad(loss))(X), 3 * X**3, rtol=1e-5)
    assert_allclose(jax.grad(jax.grad(loss))(2.0), 24)
    assert_array_equal(jax.grad(lambda x: call_torch(torch.Tensor.detach, x).sum())(X), 0 * X)


def test_complex_gradients_follow_jax():
    z = X + 1j * X[::-1]
    found = jax.grad(lambda z: call_torch(lambda t: t * t.sin(), z).imag.sum())(z)
    assert_allclose(found, jax.grad(lambda z: (z * jnp.sin(z)).imag.sum())(z), rtol=1e-5)


def test_pytrees_constants_and_integer_results():
    def function(inputs, power, *, name):
        return {name: inputs["x"] ** power, "best": inputs["x"].argmax(), "other": (None, "text")}

    result = call_torch(function, {"x": X}, 2, name="y")
    assert (result["other"], result["best"].dtype, int(result["best"])) == ((None, "text"), jnp.int32, 5)
    assert_allclose(jax.grad(lambda x: call_torch(function, {"x": x}, 2, name="y")["y"].sum())(X), 2 * X)
    with jax.enable_x64(True):
        assert call_torch(torch.sin, X.astype(np.float64)).dtype == jnp.float64


def test_a_module_is_read_as_it_is_now_and_left_alone():
    module = torch.nn.Linear(3, 1).to("xla")
    for _ in range(2):
        with torch.no_grad():
            module.weight += 1
        assert_allclose(jax.grad(lambda x: call_torch(module, x).sum())(X)[:1], module.weight.detach().cpu())
    assert module.weight.grad is None


def test_state_goes_in_as_arguments_and_outside_writes_are_refused():
    norm = torch.nn.BatchNorm1d(3).to("xla")

    def forward(buffers, x):
        return torch.func.functional_call(norm, buffers, x).square().sum(), buffers

    step = jax.jit(jax.grad(lambda x, buffers: call_torch(forward, buffers, x), has_aux=True))
    _, buffers = step(X, to_jax(dict(norm.named_buffers())))
    assert_allclose(buffers["running_mean"], 0.1 * X.mean(0), rtol=1e-5)
    with pytest.raises(RuntimeError, match="writes to a tensor from outside"):
        call_torch(norm, X)
    assert norm.running_mean.tolist() == [0, 0, 0]


def test_a_tensor_that_escapes_cannot_be_read():
    kept = []
    jax.jit(lambda x: call_torch(lambda t: kept.extend([t, t + 1]), x))(X)
    for tensor in kept:
        with pytest.raises(RuntimeError, match="made inside call_torch"):
            (tensor * 2).cpu()


def test_reading_a_value_is_refused():
    with pytest.raises(RuntimeError, match="call_torch cannot trace this function: a value was read"):
        call_torch(lambda x: x * x.sum().item(), X)
    assert (torch.ones(1, device="xla") + 1).item() == 2


def test_an_index_out_of_range_gives_nan():
    assert np.isnan(call_torch(lambda x, index: x[index], X, np.array([5]))).all()


@pytest.mark.parametrize("dropout", [F.dropout, lambda x: checkpoint(F.dropout, x, use_reentrant=False)])
def test_random_ops_follow_the_key_in_both_passes(dropout):
    @jax.jit
    def run(key):
        result, pull = jax.vjp(lambda x: call_torch(dropout, x, rng=key), jnp.ones(64))
        return result, pull(jnp.ones(64))[0]

    state = torch.xla.get_rng_state()
    (first, gradient), (again, _), (other, _) = (run(jax.random.key(seed)) for seed in (0, 0, 1))
    assert first.tolist() == gradient.tolist() == again.tolist() != other.tolist()
    assert torch.equal(state, torch.xla.get_rng_state())


def test_without_a_key_random_ops_follow_torchs_seed_but_not_under_jit():
    def draw():
        return call_torch(torch.rand_like, X).tolist()

    first, second = draw(), draw()
    torch.manual_seed(0)
    assert draw() == first != second
    with pytest.raises(RuntimeError, match="Pass rng="):
        jax.jit(draw)()


def test_jax_in_torch_in_jax():
    def function(x):
        return torch_pjrt.call_jax(jnp.sin, x * 2).sum()

    assert_allclose(jax.jit(jax.vmap(jax.grad(lambda x: call_torch(function, x))))(X), 2 * np.cos(2 * X), rtol=1e-5)
