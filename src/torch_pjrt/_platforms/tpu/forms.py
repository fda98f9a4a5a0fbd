"""Lowerings that a TPU needs in another form."""

import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering import steering
from torch_pjrt._lowering.context import Context, Unsupported
from torch_pjrt._lowering.dtypes import FLOAT32, convert, widen
from torch_pjrt._lowering.statistics import random
from torch_pjrt._runtime.forms import portable


def _bitcast(array: Array, dtype: np.dtype) -> Array:
    """Bitcast by shifts. A bitcast between widths has a short last axis, which a TPU pads to 128 elements."""
    if dtype.itemsize == array.dtype.itemsize:
        return portable(steering.bitcast)(array, dtype)
    flat = array.ravel()
    old, new = (np.dtype(f"u{each.itemsize}") for each in (flat.dtype, dtype))
    words, bits = lax.bitcast_convert_type(flat, old), 8 * min(old.itemsize, new.itemsize)
    if (count := old.itemsize // new.itemsize) > 1:
        pieces = [(words >> bits * place).astype(new) for place in range(count)]
        parts = [lax.pad(piece, new.type(0), [(i, count - 1 - i, count - 1)]) for i, piece in enumerate(pieces)]
    else:
        count = new.itemsize // old.itemsize
        end = words.size // count * count
        parts = [lax.slice(words, [min(i, end)], [end], [count]).astype(new) << bits * i for i in range(count)]
    return lax.bitcast_convert_type(functools.reduce(lax.bitwise_or, parts), dtype)


def _binomial(op: Context, count: Array, p: Array, generator: None) -> Array:
    """Emulated logarithms in float64 would take over a minute to compile."""
    if op.dtype == np.float64:
        return random.binomial(op, count, p, generator)
    count, p = jnp.floor(jnp.maximum(widen(count), 0)), jnp.clip(widen(p), 0, 1)
    return convert(_binomial_in_float32(op, count, p), op.dtype)


def _binomial_in_float32(op: Context, count: Array, p: Array) -> Array:
    """JAX's sampler is off at large counts. There the normal limit is close, or else only the mean matters."""
    small_key, large_key = jax.random.split(op.key())
    rare = jnp.minimum(p, 1 - p)
    mean, variance, trials = count * rare, count * rare * (1 - rare), jnp.minimum(count, 2.0**17)
    is_small = variance < 1e3
    chance = jnp.where(is_small & (trials < count), mean / trials, rare)
    small = jax.random.binomial(small_key, trials, chance, op.shape, FLOAT32)
    z = jax.random.normal(large_key, op.shape, FLOAT32)
    sample = jnp.where(is_small, small, jnp.round(mean + lax.sqrt(variance) * z + (1 - 2 * rare) * (z * z - 1) / 6))
    return jnp.where(p > 0.5, count - sample, sample)


def _eig(*_: Any) -> NoReturn:
    raise Unsupported("JAX finds the eigenvalues of a general matrix on CPUs and GPUs only")


FORMS: dict[Any, Any] = {
    steering.bitcast: _bitcast,
    "binomial": _binomial,
    **dict.fromkeys(["linalg_eig", "_linalg_eigvals", "linalg_eigvals.out"], _eig),
}
