"""Elementwise arithmetic, comparisons and logic."""

import math
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.context import Op
from torch_pjrt._lowering.dtypes import convert, is_inexact, widen
from torch_pjrt._lowering.table import lowers


def pointwise(names: str, function: Callable[..., Array]) -> None:
    """An op that computes in its result's dtype, or in float32 for a half-precision result."""

    @lowers(names, runtime=["*"])
    def lower(op: Op, *arguments: Any) -> Array:
        return convert(function(*(widen(a, op.dtype) if isinstance(a, Array) else a for a in arguments)), op.dtype)


def unconverted(names: str, function: Callable[..., Array]) -> None:
    """An op that takes its operands in their own dtypes."""
    lowers(names)(lambda op, *arguments: function(*arguments))


def comparison(name: str, function: Callable[[Array, Array], Array]) -> None:
    @lowers(f"{name}.Tensor {name}.Scalar", runtime=["*"])
    def lower(op: Op, a: Array, b: Array) -> Array:
        return function(convert(a, op.promoted), convert(b, op.promoted))


def exact_divide(a: Array, b: Array) -> Array:
    """XLA would multiply by the reciprocal of a broadcast divisor, and floor(41k / 41) would be off."""
    a, b = jnp.broadcast_arrays(a, b)
    return lax.div(a, lax.optimization_barrier(b))


def _whole_numbers_stay(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x) if is_inexact(x.dtype) else x


def _sign(x: Array) -> Array:
    return x if x.dtype == bool else (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


def _lerp(start: Array, end: Array, weight: Array) -> Array:
    return jnp.where(abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


def _clamp(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    x = x if low is None else jnp.maximum(x, low)
    return x if high is None else jnp.minimum(x, high)


for _name in ["sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"]:
    pointwise(_name, getattr(lax, _name))
for _name in ["exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "erf", "erfc", "neg"]:
    pointwise(_name, getattr(lax, _name))
for _name in ["ceil", "floor", "trunc", "round"]:
    pointwise(_name, _whole_numbers_stay(getattr(jnp, _name)))
for _name in ["maximum", "minimum", "fmax", "fmin", "atan2", "log2", "log10", "reciprocal", "bitwise_not"]:
    pointwise(_name, getattr(jnp, _name))
for _name in ["bitwise_and", "bitwise_or", "bitwise_xor"]:
    pointwise(f"{_name}.Tensor", getattr(jnp, _name))
for _name in ["logical_and", "logical_or", "logical_xor", "logical_not", "isnan", "isposinf", "isneginf", "abs"]:
    unconverted(_name, getattr(jnp, _name))
for _name in ["eq", "ne", "lt", "le", "gt", "ge"]:
    comparison(_name, getattr(operator, _name))

pointwise("add.Tensor add.Scalar", lambda a, b, alpha=None: a + (b if alpha is None else alpha * b))
pointwise("sub.Tensor sub.Scalar", lambda a, b, alpha=1: a - alpha * b)
pointwise("rsub.Tensor rsub.Scalar", lambda a, b, alpha: b - alpha * a)
pointwise("mul.Tensor mul.Scalar", jnp.multiply)
pointwise("div.Tensor div.Scalar", exact_divide)
pointwise("addcmul", lambda x, a, b, value: x + value * a * b)
pointwise("addcdiv", lambda x, a, b, value: x + value * a / b)
pointwise("lerp.Scalar lerp.Tensor", _lerp)
pointwise("clamp clamp.Tensor clamp_min clamp_min.Tensor", _clamp)
pointwise("clamp_max clamp_max.Tensor", jnp.minimum)
pointwise("sign", _sign)
pointwise("exp2", lambda x: lax.pow(jnp.full_like(x, 2), x))
pointwise("bitwise_left_shift.Tensor __lshift__.Tensor __lshift__.Scalar", jnp.left_shift)
pointwise("bitwise_right_shift.Tensor __rshift__.Tensor __rshift__.Scalar", jnp.right_shift)


@lowers("sgn")
def sgn(op: Op, x: Array) -> Array:
    return lax.sign(x) if x.dtype.kind == "c" else _sign(x)


@lowers("where.self")
def where(op: Op, condition: Array, a: Array, b: Array) -> Array:
    return jnp.where(condition, convert(a, op.dtype), convert(b, op.dtype))


@lowers("masked_fill.Scalar masked_fill.Tensor", runtime=["*"])
def masked_fill(op: Op, x: Array, mask: Array, value: Array) -> Array:
    return jnp.where(mask, convert(value, op.dtype), x)


def _division_operands(op: Op, a: Any, b: Any) -> tuple[Array, Array]:
    if not is_inexact(op.dtype) and isinstance(b, Array):  # a Python zero was refused at the call
        op.require(b != 0, RuntimeError, "ZeroDivisionError")
    a, b = jnp.broadcast_arrays(widen(a, op.dtype), widen(b, op.dtype))
    return a, b


@lowers("floor_divide", constant=["other"])
def floor_divide(op: Op, a: Array, b: Any) -> Array:
    a, b = _division_operands(op, a, b)
    if not is_inexact(a.dtype):
        return jnp.floor_divide(a, b)
    rest = lax.rem(a, b)
    quotient = lax.round(exact_divide(a - rest, b)) - ((rest != 0) & ((rest < 0) != (b < 0)))
    plain = exact_divide(a, b)
    return convert(
        jnp.where(b == 0, plain, jnp.where(quotient == 0, jnp.copysign(quotient, plain), quotient)), op.dtype
    )


@lowers("div.Tensor_mode", constant=["other"])
def divide_and_round(op: Op, a: Array, b: Any, mode: str | None) -> Array:
    if mode == "floor":
        return floor_divide(op, a, b)
    a, b = _division_operands(op, a, b)
    if not is_inexact(a.dtype):
        return lax.div(a, b)
    quotient = convert(exact_divide(a, b), op.dtype)
    return quotient if mode is None else jnp.trunc(quotient)


@lowers("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", runtime=["self"], constant=["other"])
def remainder(op: Op, a: Array, b: Any) -> Array:
    return convert(jnp.remainder(*_division_operands(op, a, b)), op.dtype)


@lowers("fmod.Tensor fmod.Scalar", constant=["other"])
def fmod(op: Op, a: Array, b: Any) -> Array:
    return convert(lax.rem(*_division_operands(op, a, b)), op.dtype)


def _integer_power(base: Array, exponent: Array) -> Array:
    """By squaring. JAX's own looks at six bits of the exponent only."""
    base, exponent = jnp.broadcast_arrays(base, exponent)

    def square(bit: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        result, factor = state
        return jnp.where((exponent >> bit.astype(exponent.dtype)) & 1, result * factor, result), factor * factor

    result, _ = lax.fori_loop(0, 8 * exponent.dtype.itemsize, square, (jnp.ones_like(base), base))
    return jnp.where((exponent < 0) & (abs(base) != 1), 0, result)


@lowers("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar", runtime=["self"], constant=["exponent"])
def power(op: Op, base: Array, exponent: Any) -> Array:
    base = widen(base, op.dtype)
    if op.dtype == np.bool_:
        return base | ~convert(exponent, op.dtype)
    if isinstance(exponent, int | float) and math.isfinite(exponent):
        if exponent == int(exponent) and (abs(exponent) <= 4 or not is_inexact(op.dtype)):
            return convert(lax.integer_pow(base, int(exponent)), op.dtype)
        if abs(exponent) == 0.5:
            return convert(lax.sqrt(base) if exponent > 0 else lax.rsqrt(base), op.dtype)
    exponent = widen(exponent, op.dtype)
    return convert(jnp.power(base, exponent) if is_inexact(op.dtype) else _integer_power(base, exponent), op.dtype)
