"""Elementwise arithmetic, comparisons and logic."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering import steering
from torch_pjrt._lowering.context import Context, Unsupported
from torch_pjrt._lowering.dtypes import convert, is_inexact, widen
from torch_pjrt._lowering.elementwise import extremes
from torch_pjrt._lowering.elementwise.division import divide, exact_divide
from torch_pjrt._lowering.sealing import rounded, sealed
from torch_pjrt._lowering.table import lowers
from torch_pjrt._runtime.forms import replaceable


def pointwise(names: str, function: Callable[..., Array], runtime: Sequence[str] = ()) -> None:
    """Register an op that computes in its result's dtype, or in float32 for a half-precision result."""

    @lowers(names, runtime=["*", *runtime])
    def lower(op: Context, *arguments: Any) -> Array:
        return convert(function(*(widen(a, op.dtype) if isinstance(a, Array) else a for a in arguments)), op.dtype)


def arithmetic(names: str, function: Callable[..., Array]) -> None:
    """Register a pointwise op that compilers have rules for, by which they would merge it with the next."""
    pointwise(names, lambda *arguments: sealed(function(*arguments)))


def of_sealed(function: Callable[..., Array]) -> Callable[..., Array]:
    """Wrap a function that compilers would merge with whatever made its operands."""
    return lambda *operands: function(*map(sealed, operands))


def unconverted(names: str, function: Callable[..., Array]) -> None:
    """Register an op that takes its operands in their own dtypes."""
    lowers(names)(lambda op, *arguments: function(*arguments))


def comparison(name: str, function: Callable[[Array, Array], Array]) -> None:
    @lowers(f"{name}.Tensor {name}.Scalar", runtime=["*"])
    def lower(op: Context, a: Array, b: Array) -> Array:
        return of_sealed(function)(convert(a, op.promoted), convert(b, op.promoted))


@replaceable
def at_least(a: Array, b: Array) -> Array:
    return jnp.greater_equal(a, b)


def _whole_numbers_stay(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x) if is_inexact(x.dtype) else x


def _sign(x: Array) -> Array:
    return x if x.dtype == bool else (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


def _lerp(start: Array, end: Array, weight: Array) -> Array:
    return jnp.where(abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


def _clamp(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    x = x if low is None else jnp.maximum(x, low)
    return x if high is None else jnp.minimum(x, high)


def _log2(x: Array) -> Array:
    """Exact at powers of two, as code that takes its floor or ceiling expects."""
    if x.dtype.kind == "c":
        return jnp.log2(x)
    mantissa, exponent = jnp.frexp(x)
    return jnp.where(mantissa == 0.5, convert(exponent - 1, x.dtype), extremes.log(x) / math.log(2))


def _log10(x: Array) -> Array:
    rough = extremes.log(x) / math.log(10)
    return rough if x.dtype.kind == "c" else jnp.where(x == 10 ** jnp.round(rough), jnp.round(rough), rough)


def _gcd(a: Array, b: Array) -> Array:
    def step(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        a, b = pair
        return jnp.where(a == 0, 0, lax.rem(b, a)), jnp.where(a == 0, b, a)

    a, b = jnp.broadcast_arrays(abs(a), abs(b))
    return lax.while_loop(lambda pair: pair[0].any(), step, (a, b))[1]  # jnp.gcd never ends on the lowest integer


def _never_repeated(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: steering.never_repeated(function(x))


for _name in ["sin", "cos", "tan"]:
    pointwise(_name, _never_repeated(getattr(lax, _name)))
for _name in ["asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"]:
    pointwise(_name, getattr(lax, _name))
for _name in ["expm1", "log1p", "erf", "neg"]:
    pointwise(_name, getattr(lax, _name))
for _name in ["tanh", "erfc"]:
    pointwise(_name, getattr(extremes, _name))
for _name in ["ceil", "floor", "trunc", "round"]:
    pointwise(_name, _whole_numbers_stay(getattr(jnp, _name)))
for _name in ["maximum", "minimum", "fmax", "fmin", "atan2", "hypot", "bitwise_not"]:
    pointwise(_name, getattr(jnp, _name))
for _name in ["bitwise_and", "bitwise_or", "bitwise_xor"]:
    pointwise(f"{_name}.Tensor", getattr(jnp, _name))
for _name in ["logical_and", "logical_or", "logical_xor", "logical_not", "isnan", "isinf", "abs"]:
    unconverted(_name, getattr(jnp, _name))
for _name in ["eq", "ne", "lt", "gt"]:
    comparison(_name, getattr(operator, _name))
comparison("ge", at_least)
comparison("le", lambda a, b: at_least(b, a))

arithmetic("add.Tensor add.Scalar", lambda a, b, alpha=None: a + (b if alpha is None else alpha * b))
arithmetic("sub.Tensor sub.Scalar", lambda a, b, alpha=1: a - alpha * b)
arithmetic("rsub.Tensor rsub.Scalar", lambda a, b, alpha: b - alpha * a)
pointwise("mul.Tensor mul.Scalar", lambda a, b: rounded(a * b))
arithmetic("div.Tensor div.Scalar", divide)
arithmetic("reciprocal", jnp.reciprocal)
arithmetic("exp", extremes.exp)
arithmetic("exp2", lambda x: lax.pow(jnp.full_like(x, 2), x))
arithmetic("sqrt", of_sealed(lax.sqrt))
arithmetic("rsqrt", of_sealed(extremes.rsqrt))
pointwise("log", of_sealed(extremes.log))
pointwise("addcmul", lambda x, a, b, value: x + value * a * b)
pointwise("addcdiv", lambda x, a, b, value: x + value * a / b)
pointwise("lerp.Scalar lerp.Tensor", _lerp)
pointwise("clamp clamp.Tensor clamp_min clamp_min.Tensor", _clamp)
pointwise("clamp_max clamp_max.Tensor", jnp.minimum)
pointwise("_add_relu.Tensor _add_relu.Scalar", lambda a, b, alpha: jnp.maximum(a + alpha * b, 0))
pointwise("sign", _sign)
pointwise("copysign.Tensor copysign.Scalar", jnp.copysign)
pointwise("frac", lambda x: x - jnp.trunc(x))
pointwise("log2", _log2)
pointwise("log10", _log10)
pointwise("gcd", _gcd)
pointwise("conj_physical _conj_physical", jnp.conj)
unconverted("complex", lambda real, imaginary: lax.complex(*jnp.broadcast_arrays(real, imaginary)))
unconverted("signbit", jnp.signbit)
pointwise("bitwise_left_shift.Tensor __lshift__.Tensor __lshift__.Scalar", jnp.left_shift)
pointwise("bitwise_right_shift.Tensor __rshift__.Tensor __rshift__.Scalar", jnp.right_shift)


@lowers("round.decimals", runtime=["decimals"])
def round_to(op: Context, x: Array, decimals: Array) -> Array:
    if not is_inexact(x.dtype):
        return x
    x, powers_of_ten = widen(x), jnp.asarray([float(f"1e{n}") for n in range(310)], np.float64)
    scale = convert(powers_of_ten.at[abs(decimals)].get(mode="clip"), x.dtype)
    finer, coarser = exact_divide(jnp.round(x * scale), scale), jnp.round(exact_divide(x, scale)) * scale
    return convert(jnp.where(decimals >= 0, finer, coarser), op.dtype)


@lowers("sgn")
def sgn(op: Context, x: Array) -> Array:
    return lax.sign(x) if x.dtype.kind == "c" else _sign(x)


@lowers("angle")
def angle(op: Context, x: Array) -> Array:
    if x.dtype.kind == "c":
        return lax.atan2(x.imag, x.real)
    x = convert(x, op.dtype)
    return jnp.where(jnp.isnan(x), x, convert(x < 0, op.dtype) * math.pi)


@lowers("nextafter")
def nextafter(op: Context, a: Array, b: Array) -> Array:
    return jnp.nextafter(convert(a, op.dtype), convert(b, op.dtype))


@lowers("frexp.Tensor")
def frexp(op: Context, x: Array) -> tuple[Array, Array]:
    mantissa, exponent = jnp.frexp(widen(x))
    return convert(mantissa, op.dtype), exponent


@lowers("ldexp.Tensor")
def ldexp(op: Context, x: Array, exponent: Array) -> Array:
    x, exponent = widen(x, op.dtype), widen(exponent, op.dtype) if is_inexact(exponent.dtype) else exponent
    two = jnp.asarray(2, x.dtype)
    if is_inexact(exponent.dtype) or x.dtype.kind == "c":
        return convert(x * two ** convert(exponent, x.dtype), op.dtype)
    # In three steps, as the power of two alone can overflow where the product does not.
    limit = 3 * (jnp.finfo(x.dtype).maxexp - 3)
    exponent = jnp.clip(convert(exponent, np.dtype(np.int64)), -limit, limit)
    for part in (exponent // 3, (exponent + 1) // 3, (exponent + 2) // 3):
        x = x * two ** convert(part, x.dtype)
    return convert(x, op.dtype)


@lowers("nan_to_num", runtime=["nan", "posinf", "neginf"])
def nan_to_num(op: Context, x: Array, *replacements: Array | None) -> Array:
    if x.dtype.kind == "c":
        return lax.complex(nan_to_num(op, x.real, *replacements), nan_to_num(op, x.imag, *replacements))
    if not is_inexact(x.dtype):
        return x
    defaults = (0, jnp.finfo(x.dtype).max, jnp.finfo(x.dtype).min)
    values = [convert(default if given is None else given, x.dtype) for given, default in zip(replacements, defaults)]
    return jnp.where(jnp.isnan(x), values[0], jnp.where(x == np.inf, values[1], jnp.where(x == -np.inf, values[2], x)))


@lowers("where.self")
def where(op: Context, condition: Array, a: Array, b: Array) -> Array:
    return jnp.where(condition, convert(a, op.dtype), convert(b, op.dtype))


@lowers("masked_fill.Scalar masked_fill.Tensor", runtime=["*"])
def masked_fill(op: Context, x: Array, mask: Array, value: Array) -> Array:
    if value.dtype.kind == "c" and op.dtype.kind != "c":
        raise Unsupported("a complex value fits a real tensor only if its imaginary part is zero")
    return jnp.where(mask, convert(value, op.dtype), x)


def _division_operands(op: Context, a: Any, b: Any) -> tuple[Array, Array]:
    if not is_inexact(op.dtype) and isinstance(b, Array):  # a Python zero was refused at the call
        op.require(b != 0, RuntimeError, "ZeroDivisionError")
    a, b = jnp.broadcast_arrays(widen(a, op.dtype), widen(b, op.dtype))
    return a, b


@lowers("floor_divide", constant=["other"])
def floor_divide(op: Context, a: Array, b: Any) -> Array:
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
def divide_and_round(op: Context, a: Array, b: Any, mode: str | None) -> Array:
    if mode == "floor":
        return floor_divide(op, a, b)
    a, b = _division_operands(op, a, b)
    if not is_inexact(a.dtype):
        return lax.div(a, b)
    return convert(sealed(divide(a, b)), op.dtype) if mode is None else jnp.trunc(convert(exact_divide(a, b), op.dtype))


@lowers("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", runtime=["self"], constant=["other"])
def remainder(op: Context, a: Array, b: Any) -> Array:
    return convert(jnp.remainder(*_division_operands(op, a, b)), op.dtype)


@lowers("fmod.Tensor fmod.Scalar", constant=["other"])
def fmod(op: Context, a: Array, b: Any) -> Array:
    return convert(lax.rem(*_division_operands(op, a, b)), op.dtype)


def _integer_power(base: Array, exponent: Array) -> Array:
    """Raise to a power by squaring. JAX's own looks at six bits of the exponent only."""
    base, exponent = jnp.broadcast_arrays(base, exponent)

    def square(bit: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        result, factor = state
        return jnp.where((exponent >> bit.astype(exponent.dtype)) & 1, result * factor, result), factor * factor

    result, _ = lax.fori_loop(0, 8 * exponent.dtype.itemsize, square, (jnp.ones_like(base), base))
    return jnp.where((exponent < 0) & (abs(base) != 1), 0, result)


@lowers("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar", runtime=["self"], constant=["exponent"])
def power(op: Context, base: Array, exponent: Any) -> Array:
    if op.dtype == np.bool_:
        return widen(base, op.dtype) | ~convert(exponent, op.dtype)
    return convert(rounded(_power(op, sealed(widen(base, op.dtype)), exponent)), op.dtype)


def _power(op: Context, base: Array, exponent: Any) -> Array:
    if isinstance(exponent, int | float) and math.isfinite(exponent):
        if exponent == int(exponent) and (abs(exponent) <= 4 or not is_inexact(op.dtype)):
            return lax.integer_pow(base, int(exponent))
        if abs(exponent) == 0.5:
            return lax.sqrt(base) if exponent > 0 else extremes.rsqrt(base)
    exponent = widen(exponent, op.dtype)
    return jnp.power(base, exponent) if is_inexact(op.dtype) else _integer_power(base, exponent)
