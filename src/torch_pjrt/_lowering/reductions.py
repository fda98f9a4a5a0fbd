"""Reductions and scans."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.axes import along, axes_of
from torch_pjrt._lowering.context import Op
from torch_pjrt._lowering.dtypes import convert, opmath, widen
from torch_pjrt._lowering.pointwise import exact_divide
from torch_pjrt._lowering.table import lowers

Dims = int | Sequence[int] | None
Axes = tuple[int, ...]


def reduction(whole: str, by_dim: str, function: Callable[[Array, Axes], Array]) -> None:
    """Ops that reduce in the result's dtype: over everything, or over the dimensions that follow the tensor."""

    def lower(op: Op, x: Array, dims: Dims, *_: Any) -> Array:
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
    return exact_divide(x.sum(axes), jnp.asarray(count_of(x, axes), x.dtype))


reduction("sum", "sum.dim_IntList", _sum)
reduction("prod", "prod.dim_int", _product)
reduction("mean", "mean.dim", _mean)
reduction("max", "amax", jnp.max)
reduction("min", "amin", jnp.min)


def _truth(name: str, function: Callable[[Array, Axes], Array]) -> None:
    @lowers(f"{name} {name}.dim {name}.dims")
    def lower(op: Op, x: Array, dims: Dims = None, _keepdim: bool = False) -> Array:
        return convert(function(x != 0, () if dims == [] else axes_of(x, dims)), op.dtype).reshape(op.shape)


def _extreme(name: str, value: Callable[..., Array], position: Callable[..., Array]) -> None:
    @lowers(f"arg{name}")
    def index(op: Op, x: Array, dim: int | None, _keepdim: bool) -> Array:
        return position(*along(x.ravel() if dim is None else x, dim or 0)).reshape(op.shape)

    @lowers(f"{name}.dim")
    def value_and_index(op: Op, x: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
        return value(*along(x, dim)).reshape(op.shape), index(op, x, dim, keepdim)


def _scan(name: str, function: Callable[[Array, int], Array]) -> None:
    @lowers(name)
    def lower(op: Op, x: Array, dim: int, _dtype: object = None) -> Array:
        return convert(function(*along(widen(convert(x, op.dtype)), dim)), op.dtype).reshape(op.shape)


_truth("any", jnp.any)
_truth("all", jnp.all)
_extreme("max", jnp.max, jnp.argmax)
_extreme("min", jnp.min, jnp.argmin)
_scan("cumsum", lax.cumsum)
_scan("cumprod", lax.cumprod)


def _variance(x: Array, dims: Dims, correction: float | None) -> tuple[Array, Array]:
    x, axes = widen(x), axes_of(x, dims)
    mean = jnp.expand_dims(_mean(x, axes), axes)
    squares = ((x - mean) * jnp.conj(x - mean)).real.sum(axes)
    freedom = max(0, count_of(x, axes) - (1 if correction is None else correction))
    return exact_divide(squares, jnp.asarray(freedom, squares.dtype)), mean


def _spread(name: str, from_variance: Callable[[Array], Array]) -> None:
    @lowers(f"{name}.correction {name}_mean.correction")
    def lower(op: Op, x: Array, dims: Dims, correction: float | None, _keepdim: bool) -> list[Array]:
        variance, mean = _variance(x, dims, correction)
        results = zip((from_variance(variance), mean), op.results)
        return [convert(result, spec.dtype).reshape(spec.shape) for result, spec in results]


_spread("var", lambda variance: variance)
_spread("std", lax.sqrt)


@lowers("linalg_vector_norm")
def vector_norm(op: Op, x: Array, order: float, dims: Dims = None, *_: Any) -> Array:
    size, axes = convert(abs(widen(x)), opmath(op.dtype)), axes_of(x, dims)
    if order == 0:
        norm = (size != 0).sum(axes)
    elif math.isinf(order):
        norm = size.max(axes, initial=0) if order > 0 else size.min(axes, initial=np.inf)
    elif order in (1, 2):
        norm = size.sum(axes) if order == 1 else lax.sqrt((size * size).sum(axes))
    else:
        norm = (size**order).sum(axes) ** (1 / order)
    return convert(norm, op.dtype).reshape(op.shape)


@lowers("norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype")
def norm(op: Op, x: Array, order: float | None, dims: Dims, *_: Any) -> Array:
    return vector_norm(op, x, 2 if order is None else order, dims)
