"""The foreach and fused ops of torch.optim, gradient clipping and GradScaler. Each call is one node."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.dtypes import convert, opmath, widen
from torch_pjrt._lowering.elementwise import (
    activations,  # noqa: F401 (their ops are used)
    pointwise,  # noqa: F401 (their ops are used)
    special,  # noqa: F401 (their ops are used)
)
from torch_pjrt._lowering.movement import creation  # noqa: F401 (their ops are used)
from torch_pjrt._lowering.numbers import Number
from torch_pjrt._lowering.statistics import reductions
from torch_pjrt._lowering.table import lowers, lowers_each

for _name in ["add", "sub", "mul", "div"]:
    lowers_each(f"_foreach_{_name}.Scalar _foreach_{_name}.List _foreach_{_name}.ScalarList", f"{_name}.Tensor")
for _name in ["add", "mul", "div"]:
    lowers_each(f"_foreach_{_name}.Tensor", f"{_name}.Tensor")
for _name in ["addcmul", "addcdiv"]:
    lowers_each(f"_foreach_{_name}.Scalar _foreach_{_name}.ScalarList", _name)
for _name in ["maximum", "minimum", "clamp_min", "clamp_max"]:
    lowers_each(f"_foreach_{_name}.Scalar _foreach_{_name}.List _foreach_{_name}.ScalarList", _name)
_UNARY = """abs acos asin atan ceil cos cosh erf erfc exp expm1 floor frac lgamma log log10 log1p log2 max neg
    reciprocal round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc"""
for _name in _UNARY.split():
    lowers_each(f"_foreach_{_name}", _name)
lowers_each("_foreach_lerp.Scalar _foreach_lerp.List _foreach_lerp.ScalarList", "lerp.Scalar")
lowers_each("_foreach_pow.Scalar _foreach_pow.List _foreach_pow.ScalarList", "pow.Tensor_Scalar")
lowers_each("_foreach_zero_", "zero_")
lowers_each("_foreach_copy_", "copy_")


@lowers("_foreach_norm.Scalar", foreach=True, constant=["ord"])
def norm_of_each(op: Context, tensors: list[Array], order: Number, _dtype: object) -> Array:
    return reductions.vector_norm(op, tensors[0], order)


@lowers("_foreach_powsum.Scalar", foreach=True, constant=["ord"])
def power_sum_of_each(op: Context, tensors: list[Array], order: Number, _dtype: object) -> Array:
    return reductions.power_sum(op, tensors[0], order)


def _unscaled(grad: Array, scale: Array | None) -> Array:
    return widen(grad) if scale is None else widen(convert(widen(grad) / widen(scale, grad.dtype), grad.dtype))


def _unless_overflowed(found_inf: Array | None, old: list[Array], new: list[Array]) -> list[Array]:
    new = [convert(value, before.dtype) for before, value in zip(old, new)]
    return new if found_inf is None else [jnp.where(found_inf.reshape(()) == 1, *pair) for pair in zip(old, new)]


def _bias_correction(beta: Array, count: Array) -> Array:
    """In float32, the plain difference would lose half of its digits."""
    return 1 - beta**count if beta.dtype.itemsize == 8 else -lax.expm1(count * lax.log(beta))


def _adam(names: str, decoupled_decay: bool) -> None:
    @lowers(names, foreach=True, runtime=["lr", "beta1", "beta2", "weight_decay", "eps"])
    def step(op: Context, *arguments: Any) -> list[Array]:
        params, grads, averages, squares, largest_squares, steps = arguments[:6]
        lr, beta1, beta2, decay, eps, amsgrad, maximize, scale, found_inf = arguments[6:]
        dtype = opmath(params[0].dtype)
        param, unscaled = widen(params[0]), _unscaled(grads[0], scale)
        grad = -unscaled if maximize else unscaled
        if decoupled_decay:
            param = param * convert(1 - lr * decay, dtype)
        else:
            grad = grad + jnp.where(decay == 0, 0, param * convert(decay, dtype))
        average = widen(averages[0]) + convert(1 - beta1, dtype) * (grad - widen(averages[0]))
        square = convert(beta2, dtype) * widen(squares[0]) + convert(1 - beta2, dtype) * grad * grad
        largest = jnp.maximum(widen(largest_squares[0]), square) if amsgrad else square
        count = convert(steps[0], beta1.dtype).reshape(())
        denominator = lax.sqrt(largest) / convert(lax.sqrt(_bias_correction(beta2, count)), dtype) + convert(eps, dtype)
        param = param - convert(lr / _bias_correction(beta1, count), dtype) * average / denominator
        old = [*params, *grads, *averages, *squares, *largest_squares]
        return _unless_overflowed(found_inf, old, [param, unscaled, average, square, largest])


_adam("_fused_adam_ _fused_adam_.tensor_lr", decoupled_decay=False)
_adam("_fused_adamw_ _fused_adamw_.tensor_lr", decoupled_decay=True)


@lowers("_fused_sgd_ _fused_sgd_.tensor_lr", foreach=True, runtime=["lr", "weight_decay", "momentum", "dampening"])
def sgd(op: Context, params: list[Array], grads: list[Array], velocities: list[Array], *options: Any) -> list[Array]:
    decay, momentum, lr, dampening = (widen(option, params[0].dtype) for option in options[:4])
    nesterov, maximize, is_first_step, scale, found_inf = options[4:]
    param, unscaled = widen(params[0]), _unscaled(grads[0], scale)
    velocity = grad = (-unscaled if maximize else unscaled) + jnp.where(decay == 0, 0, param * decay)
    if velocities:
        velocity = grad if is_first_step else momentum * widen(velocities[0]) + (1 - dampening) * grad
        grad = grad + momentum * velocity if nesterov else velocity
    return _unless_overflowed(found_inf, [*params, *grads, *velocities], [param - lr * grad, unscaled, velocity])


@lowers("_fused_adagrad_ _fused_adagrad_.tensor_lr", foreach=True, runtime=["lr", "lr_decay", "weight_decay", "eps"])
def adagrad(op: Context, *arguments: Any) -> list[Array]:
    params, grads, sums, steps, lr, lr_decay, decay, eps, maximize, scale, found_inf = arguments
    dtype = opmath(params[0].dtype)
    param, unscaled = widen(params[0]), _unscaled(grads[0], scale)
    grad = (-unscaled if maximize else unscaled) + jnp.where(decay == 0, 0, param * convert(decay, dtype))
    total = widen(sums[0]) + grad * grad
    rate = convert(lr / (1 + (steps[0].reshape(()) - 1) * lr_decay), dtype)
    param = param - rate * grad / (lax.sqrt(total) + convert(eps, dtype))
    written = _unless_overflowed(found_inf, [*params, *grads, *sums], [param, unscaled, total])
    return [*written, *steps][: len(op.results)]  # one overload's schema says that it writes the steps


@lowers("_amp_foreach_non_finite_check_and_unscale_", foreach=True)
def unscale(op: Context, grads: list[Array], found_inf: Array, inverse_scale: Array) -> list[Array]:
    grad = widen(grads[0])
    unscaled = convert(grad * convert(inverse_scale, grad.dtype).reshape(()), op.dtype)
    return [unscaled, jnp.where(jnp.isfinite(grad).all(), found_inf, 1)]


@lowers("_amp_update_scale_", constant=["scale_growth_factor", "scale_backoff_factor", "growth_interval"])
def update_scale(
    op: Context, scale: Array, successes: Array, found_inf: Array, growth: Number, backoff: Number, interval: Number
) -> list[Array]:
    growth, backoff = convert(growth, scale.dtype), convert(backoff, scale.dtype)
    overflowed, due = found_inf.reshape(()) != 0, successes.reshape(()) + 1 == interval
    grown = jnp.where(due & jnp.isfinite(scale * growth), scale * growth, scale)
    return [jnp.where(overflowed, scale * backoff, grown), jnp.where(overflowed | due, 0, successes + 1)]
