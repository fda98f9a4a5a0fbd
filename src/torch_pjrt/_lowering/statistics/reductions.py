"""Reductions and scans."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering import sizes
from torch_pjrt._lowering.axes import along, axes_of
from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.dtypes import convert, is_inexact, opmath, widen
from torch_pjrt._lowering.elementwise.division import divide
from torch_pjrt._lowering.elementwise.special import log_add_exp
from torch_pjrt._lowering.numbers import Number, by_value
from torch_pjrt._lowering.sealing import rounded, sealed
from torch_pjrt._lowering.table import lowers
from torch_pjrt._runtime.forms import replaceable

Dims = int | Sequence[int] | None
Axes = tuple[int, ...]


def reduction(whole: str, by_dim: str, function: Callable[[Array, Axes], Array]) -> None:
    """Ops that reduce in the result's dtype: over everything, or over the dimensions that follow the tensor."""

    def lower(op: Context, x: Array, dims: Dims, *_: Any) -> Array:
        return convert(function(widen(convert(x, op.dtype)), axes_of(x, dims)), op.dtype).reshape(op.shape)

    lowers(by_dim)(lower)
    lowers(whole)(lambda op, x, *_: lower(op, x, None))


def count_of(x: Array, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _sum(x: Array, axes: Axes) -> Array:
    return x.any(axes) if x.dtype == bool else x.sum(axes, dtype=x.dtype)


def _product(x: Array, axes: Axes) -> Array:
    return x.all(axes) if x.dtype == bool else x.prod(axes, dtype=x.dtype)


def _mean(x: Array, axes: Axes) -> Array:
    return sealed(divide(x.sum(axes), jnp.asarray(count_of(x, axes), x.dtype)))


def _log_sum_exp(x: Array, axes: Axes) -> Array:
    x = rounded(x)
    largest = x.real.max(axes, keepdims=True, initial=-np.inf)
    shift = jnp.where(jnp.isinf(largest), 0, largest)
    return lax.log(lax.exp(x - shift).sum(axes, keepdims=True)) + shift


reduction("", "logsumexp", _log_sum_exp)
reduction("sum", "sum.dim_IntList", _sum)
reduction("prod", "prod.dim_int", _product)
reduction("mean", "mean.dim", _mean)
reduction("max", "amax", jnp.max)
reduction("min", "amin", jnp.min)


@lowers("count_nonzero.dim_IntList count_nonzero")
def count_nonzero(op: Context, x: Array, dims: Dims) -> Array:
    return (x != 0).sum(axes_of(x, dims), dtype=op.dtype)


@lowers("aminmax _aminmax _aminmax.dim")
def aminmax(op: Context, x: Array, dim: int | None = None, _keepdim: bool = False) -> tuple[Array, Array]:
    return x.min(axes_of(x, dim)).reshape(op.shape), x.max(axes_of(x, dim)).reshape(op.shape)


@lowers("hash_tensor")
def hash_tensor(op: Context, x: Array, dims: Dims, *_: Any) -> Array:
    bits = lax.bitcast_convert_type(x.astype(np.float64 if is_inexact(x.dtype) else np.int64), np.uint64)
    return lax.reduce_xor(bits, axes_of(x, dims)).reshape(op.shape)


def _truth(name: str, function: Callable[[Array, Axes], Array]) -> None:
    @lowers(f"{name} {name}.dim {name}.dims")
    def lower(op: Context, x: Array, dims: Dims = None, _keepdim: bool = False) -> Array:
        return convert(function(x != 0, () if dims == [] else axes_of(x, dims)), op.dtype).reshape(op.shape)


@replaceable
def first_extreme(x: Array, axis: int, name: str) -> Array:
    """JAX's own finds the first NaN only if the reduction runs in order, which on a GPU it does not."""
    if not is_inexact(x.dtype):
        return jnp.argmax(x, axis) if name == "max" else jnp.argmin(x, axis)

    def better(one: tuple[Array, Array], other: tuple[Array, Array]) -> tuple[Array, Array]:
        (a, a_place), (b, b_place) = one, other
        is_level = (a == b) | ((a != a) & (b != b))
        a_wins = jnp.where(is_level, a_place < b_place, (a > b) | (a != a))
        return lax.select(a_wins, a, b), lax.select(a_wins, a_place, b_place)

    x = widen(x) if x.dtype.itemsize == 1 else x  # some of these have no infinity
    places = lax.broadcasted_iota(np.int64, x.shape, axis)
    start = np.array(-np.inf, x.dtype), np.int64(sizes.bound(x.shape[axis]))
    return lax.reduce((x if name == "max" else -x, places), start, better, [axis])[1]


def _extreme(name: str, value: Callable[..., Array]) -> None:
    @lowers(f"arg{name}")
    def index(op: Context, x: Array, dim: int | None, _keepdim: bool) -> Array:
        return first_extreme(*along(x.ravel() if dim is None else x, dim or 0), name).reshape(op.shape)

    @lowers(f"{name}.dim")
    def value_and_index(op: Context, x: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
        return value(*along(x, dim)).reshape(op.shape), index(op, x, dim, keepdim)


def _scan(name: str, function: Callable[[Array, int], Array]) -> None:
    @lowers(name)
    def lower(op: Context, x: Array, dim: int, _dtype: object = None) -> Array:
        return convert(function(*along(widen(convert(x, op.dtype)), dim)), op.dtype).reshape(op.shape)


def _running_extreme(name: str, function: Callable[[Array, int], Array]) -> None:
    @lowers(name)
    def lower(op: Context, x: Array, dim: int) -> tuple[Array, Array]:
        x, axis = along(x.astype(np.uint8) if x.dtype == bool else widen(x), dim)
        values = function(x, axis)
        records = jnp.where((x == values) | jnp.isnan(x), lax.broadcasted_iota(np.int64, x.shape, axis), 0)
        return convert(values, op.dtype).reshape(op.shape), lax.cummax(records, axis).reshape(op.shape)


def _running_log_sum_exp(x: Array, axis: int) -> Array:
    if x.dtype.kind != "c" or not x.size:
        return sizes.from_bounds(lax.associative_scan(log_add_exp, sizes.to_bounds(x), axis=axis), x.shape)
    rows = jnp.moveaxis(x, axis, 0)  # one by one, as the multiple of 2 pi in the phase depends on the order
    _, totals = lax.scan(lambda total, row: (log_add_exp(row, total),) * 2, jnp.full_like(rows[0], -np.inf), rows)
    return jnp.moveaxis(totals, 0, axis)


_truth("any", jnp.any)
_truth("all", jnp.all)
_extreme("max", jnp.max)
_extreme("min", jnp.min)
_scan("cumsum", lax.cumsum)
_scan("cumprod", lax.cumprod)
_scan("logcumsumexp _logcumsumexp", _running_log_sum_exp)
_running_extreme("cummax", lax.cummax)
_running_extreme("cummin", lax.cummin)


def center_of(x: Array, axes: Axes) -> Array:
    """Return the mean, with its axes kept. It is counted from the first element, so that a constant is its own."""
    if 0 in x.shape:
        return x.mean(axes, keepdims=True)
    first = lax.slice(x, [0] * x.ndim, [1 if axis in axes else size for axis, size in enumerate(x.shape)])
    first = jnp.where(jnp.isfinite(first), first, 0)
    return sealed(first + (x - first).mean(axes, keepdims=True))


def _variance(x: Array, dims: Dims, correction: Number | None) -> tuple[Array, Array]:
    x, axes = rounded(widen(x)), axes_of(x, dims)
    mean = center_of(x, axes)
    squares = ((x - mean) * jnp.conj(x - mean)).real.sum(axes)
    count = count_of(x, axes)
    given = jnp.asarray(count, squares.dtype) if sizes.varies(count) else count
    freedom = convert(given - (1 if correction is None else correction), squares.dtype)
    return sealed(divide(squares, jnp.maximum(freedom, 0))), mean


def _spread(name: str, from_variance: Callable[[Array], Array]) -> None:
    @lowers(f"{name}.correction {name}_mean.correction", constant=["correction"])
    def lower(op: Context, x: Array, dims: Dims, correction: Number | None, _keepdim: bool) -> list[Array]:
        variance, mean = _variance(x, dims, correction)
        results = zip((from_variance(variance), mean), op.results)
        return [convert(result, spec.dtype).reshape(spec.shape) for result, spec in results]


_spread("var", lambda variance: variance)
_spread("std", lambda variance: sealed(lax.sqrt(variance)))


def p_norm(size: Array, order: Number, axes: Axes, takes_root: bool = True) -> Array:
    """Return the norm of magnitudes. Without the root, it is the sum of their powers."""

    def general() -> Array:
        total = (size ** convert(order, size.dtype)).sum(axes)
        return total ** convert(1 / order, size.dtype) if takes_root else total

    special: dict[float, Callable[[], Array]] = {
        0: lambda: (size != 0).sum(axes, dtype=size.dtype),
        np.inf: lambda: size.max(axes, initial=0),
        -np.inf: lambda: size.min(axes, initial=np.inf),
        1: lambda: size.sum(axes),
    }
    if takes_root and count_of(size, axes) == 1:  # no power is taken, so that none overflows
        return by_value(order, special, special[1])
    special[2] = lambda: lax.sqrt((size * size).sum(axes)) if takes_root else (size * size).sum(axes)
    return by_value(order, special, general)


def _magnitudes(op: Context, x: Array) -> Array:
    return convert(abs(widen(x)), opmath(op.dtype))


@lowers("linalg_vector_norm", constant=["ord"])
def vector_norm(op: Context, x: Array, order: Number, dims: Dims = None, *_: Any) -> Array:
    return convert(sealed(p_norm(_magnitudes(op, x), order, axes_of(x, dims))), op.dtype).reshape(op.shape)


@lowers("linalg__powsum", constant=["ord"])
def power_sum(op: Context, x: Array, order: Number, dims: Dims = None, *_: Any) -> Array:
    return convert(p_norm(_magnitudes(op, x), order, axes_of(x, dims), takes_root=False), op.dtype).reshape(op.shape)


@lowers("norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype", constant=["p"])
def norm(op: Context, x: Array, order: Number | None, dims: Dims, *_: Any) -> Array:
    return vector_norm(op, x, 2 if order is None else order, dims)


@lowers("renorm", runtime=["maxnorm"], constant=["p"])
def renorm(op: Context, x: Array, order: Number, dim: int, limit: Array) -> Array:
    axes = tuple(axis for axis in range(x.ndim) if axis != dim % x.ndim)
    norms = jnp.expand_dims(p_norm(abs(widen(x)), order, axes), axes)
    limit = convert(limit, norms.dtype)
    return convert(widen(x) * jnp.where(norms > limit, limit / (norms + 1e-7), 1), op.dtype)
