"""Random sampling. A call's numbers depend only on the generator's seed and offset."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering import sizes
from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.dtypes import FLOAT32, convert, is_inexact, opmath, widen
from torch_pjrt._lowering.table import lowers
from torch_pjrt._runtime.forms import replaceable

uniform_numbers = replaceable(jax.random.uniform)
_SORTS_FROM = [math.floor((2**32 - 1) ** (power / 3)) + 1 for power in range(4)]
_lowers_range = functools.partial(lowers, overwrites=True, runtime=["from", "to"], plans_each_value=True)


def _sampling_dtype(op: Context) -> np.dtype:
    return opmath(op.dtype) if is_inexact(op.dtype) else np.dtype(np.float64)


def _uniform(op: Context, dtype: np.dtype, shape: tuple[int, ...] | None = None) -> Array:
    """Return numbers in [0, 1)."""
    return uniform_numbers(op.key(), op.shape if shape is None else shape, dtype)


def _exponential(op: Context, dtype: np.dtype, shape: tuple[int, ...] | None = None) -> Array:
    """Never zero, as callers divide by it."""
    return -lax.log1p(-jnp.maximum(_uniform(op, dtype, shape), np.finfo(dtype).eps / 2))


def _normal(op: Context, dtype: np.dtype) -> Array:
    return jax.random.normal(op.key(), op.shape, dtype)


def _fills(name: str, parameters: str, sample: Callable[..., Array]) -> None:
    """Register an in-place op that fills its tensor from a distribution with these Python parameters."""

    @lowers(name, overwrites=True, runtime=parameters.split())
    def lower(op: Context, _target: None, *arguments: Any) -> Array:
        dtype = _sampling_dtype(op)
        return convert(sample(op, dtype, *(convert(value, dtype) for value in arguments[:-1])), op.dtype)


_fills("normal_", "mean std", lambda op, dtype, mean, std: mean + std * _normal(op, dtype))
_fills("log_normal_", "mean std", lambda op, dtype, mean, std: lax.exp(mean + std * _normal(op, dtype)))
_fills("exponential_", "lambd", lambda op, dtype, rate: _exponential(op, dtype) / rate)
_fills("geometric_", "p", lambda op, dtype, p: lax.ceil(_exponential(op, dtype) / -lax.log1p(-p)))
_fills("cauchy_", "median sigma", lambda op, dtype, m, sigma: m + sigma * jax.random.cauchy(op.key(), op.shape, dtype))


@_lowers_range("uniform_")
def uniform(op: Context, _target: None, low: Array, high: Array, _generator: None) -> Array:
    def draw(dtype: np.dtype, shape: tuple[int, ...]) -> Array:
        return convert(low, dtype) + convert(high - low, dtype) * _uniform(op, dtype, shape)

    if op.dtype.kind == "c":
        return lax.complex(*draw(np.finfo(op.dtype).dtype, (2, *op.shape)))
    sample = convert(draw(opmath(op.dtype), op.shape), op.dtype)
    return jnp.where(sample == convert(high, op.dtype), convert(low, op.dtype), sample)  # rounding can reach it


@lowers("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor", runtime=["mean", "std"])
def normal(op: Context, mean: Array, std: Array, _generator: None) -> Array:
    op.require(std.real >= 0, RuntimeError, "normal expects all elements of std >= 0.0")
    return convert(widen(mean, op.dtype) + widen(std, op.dtype) * _normal(op, opmath(op.dtype)), op.dtype)


@lowers("bernoulli_.float", overwrites=True, runtime=["p"])
def bernoulli(op: Context, _target: None, p: Array, _generator: None = None) -> Array:
    dtype = op.dtype if op.dtype == np.float64 else FLOAT32
    return convert(_uniform(op, dtype) < convert(p, dtype), op.dtype)


@lowers("bernoulli_.Tensor", overwrites=True)
def bernoulli_of_each(op: Context, _target: None, p: Array, _generator: None) -> Array:
    op.require((p >= 0) & (p <= 1), RuntimeError, "expected all probabilities to lie between 0 and 1")
    return bernoulli(op, None, p)


lowers("bernoulli.out")(lambda op, p, generator: bernoulli_of_each(op, None, p, generator))


@lowers("native_dropout", runtime=["p"])
def dropout(op: Context, x: Array, p: Array, train: bool | None) -> tuple[Array, Array]:
    if train is False:
        return x, jnp.ones(x.shape, bool)
    kept = _uniform(op, FLOAT32) < convert(1 - p, FLOAT32)
    return dropout_backward(op, x, kept, jnp.where(p == 1, 0, 1 / (1 - p))), kept


@lowers("native_dropout_backward", runtime=["scale"])
def dropout_backward(op: Context, grad: Array, kept: Array, scale: Array) -> Array:
    return convert(widen(grad) * widen(kept, op.dtype) * widen(scale, op.dtype), op.dtype)


def _integers(op: Context, low: Any, high: Any) -> Array:
    """Draw from `low` up to `high`, or without one up to the last of the integers that the dtype holds exactly."""
    if high is None and is_inexact(op.dtype):
        high = 2 ** (jnp.finfo(op.dtype).nmant + 1) + 1
    elif high is None:
        high = 2 if op.dtype == bool else np.iinfo(op.dtype).max + 1
    first, end = (np.uint64(n % 2**64) if isinstance(n, int) else n.astype(np.uint64) for n in (low, high))
    bits, span = jax.random.bits(op.key(), op.shape, np.uint64), jnp.subtract(end, first)
    sample = convert((jnp.where(span == 0, bits, bits % span) + first).astype(np.int64), op.dtype)
    if not is_inexact(op.dtype):
        return sample
    whole = sample.astype(np.int64)  # rounding can leave the range
    inward = jnp.nextafter(sample, jnp.where(whole < low, np.inf, -np.inf).astype(op.dtype))
    return jnp.where((whole < low) | (whole >= high), inward, sample)


lowers("random_", overwrites=True)(lambda op, _, _generator: _integers(op, 0, None))
_lowers_range("random_.to")(lambda op, _, high, _generator: _integers(op, 0, high))
_lowers_range("random_.from")(lambda op, _, low, high, _generator: _integers(op, low, high))


@lowers("randperm.generator_out")
def randperm(op: Context, n: int, _generator: None) -> Array:
    """It sorts by random keys, again for each factor of 1,625 in the true `n`, so that ties are rare."""
    key, order = op.key(), lax.iota(np.int64, n)
    for fewest in (count for count in _SORTS_FROM if count <= sizes.bound(n)):
        key, own = jax.random.split(key)
        bits = jnp.where(jnp.asarray(n) >= fewest, jax.random.bits(own, (n,), np.uint32), 0)
        order = lax.sort_key_val(bits, order)[1]
    return convert(order, op.dtype).reshape(op.shape)


@lowers("multinomial")
def multinomial(op: Context, weights: Array, count: int, replacement: bool, _generator: None) -> Array:
    weights = widen(weights)
    holds = jnp.isfinite(weights) & (weights >= 0)
    op.require(holds, RuntimeError, "probability tensor contains either `inf`, `nan` or element < 0")
    op.require(weights.sum(-1) > 0, RuntimeError, "invalid multinomial distribution (sum of probabilities <= 0)")
    if count == 1 or not replacement:  # the first to finish a race of exponential clocks
        speeds = lax.log(weights) - lax.log(_exponential(op, weights.dtype, weights.shape))
        return speeds.argmax(-1, keepdims=True) if count == 1 else lax.top_k(speeds, count)[1].astype(np.int64)
    rows = math.prod(weights.shape[:-1])
    totals = jnp.cumsum(weights.astype(np.float64), -1).reshape(rows, weights.shape[-1])
    points = (1 - _uniform(op, totals.dtype, (rows, count))) * totals[:, -1:]
    return jax.vmap(jnp.searchsorted)(totals, points).astype(np.int64).reshape(op.shape)


@lowers("poisson")
def poisson(op: Context, rate: Array, _generator: None) -> Array:
    op.require(rate >= 0, RuntimeError, "invalid Poisson rate, expected rate to be non-negative")
    # JAX samples in float32, which loses the spread of a large rate. There the normal limit is close.
    small_key, large_key = jax.random.split(op.key())
    rate = convert(rate, np.dtype(np.float64))
    is_small = rate < 1e4
    small = jax.random.poisson(small_key, jnp.where(is_small, rate, 0), op.shape)
    z = jax.random.normal(large_key, op.shape, rate.dtype)
    return convert(jnp.where(is_small, small, jnp.round(rate + lax.sqrt(rate) * z + (z * z - 1) / 6)), op.dtype)


@lowers("binomial")
def binomial(op: Context, count: Array, p: Array, _generator: None) -> Array:
    count, p = (convert(x, np.dtype(np.float64)) for x in (count, p))
    sample = jax.random.binomial(op.key(), jnp.maximum(count, 0), jnp.clip(p, 0, 1), op.shape, np.float64)
    return convert(sample, op.dtype)


@lowers("_standard_gamma")
def standard_gamma(op: Context, shape: Array, _generator: None) -> Array:
    sample = jax.random.gamma(op.key(), widen(shape), dtype=opmath(op.dtype))
    return jnp.maximum(convert(sample, op.dtype), jnp.finfo(op.dtype).tiny)


@lowers("_standard_gamma_grad")
def standard_gamma_grad(op: Context, shape: Array, sample: Array) -> Array:
    shape, sample = widen(shape), widen(sample)
    density = lax.exp((shape - 1) * lax.log(sample) - sample - lax.lgamma(shape))
    return convert(-lax.igamma_grad_a(shape, sample) / density, op.dtype)


@lowers("_sample_dirichlet")
def dirichlet(op: Context, concentration: Array, _generator: None) -> Array:
    sample = jax.nn.softmax(jax.random.loggamma(op.key(), widen(concentration), dtype=opmath(op.dtype)))
    limits = jnp.finfo(op.dtype)
    return jnp.clip(convert(sample, op.dtype), limits.tiny, 1 - limits.epsneg)
