"""Sparse linear maps along one axis.

Where the sizes are fixed, both a map and its transpose run as gathers. A dense matrix would spread one NaN over the
whole axis, and a scatter is slow on every platform.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

MOST_UNROLLED_TAPS = 8


@dataclass(frozen=True)
class Taps:
    """Output i is the sum over k of `weights[i, k] * x[places[i, k]]`. A place outside the input reads zero."""

    size: int
    places: np.ndarray
    weights: np.ndarray | None = None

    @classmethod
    def picking(cls, size: int, places: np.ndarray) -> "Taps":
        return cls(size, places.reshape(-1, 1))

    @property
    def inside(self) -> np.ndarray:
        return (self.places >= 0) & (self.places < self.size)

    def transposed(self) -> "Taps":
        outputs, taps = np.nonzero(self.inside)
        order = np.argsort(self.places[outputs, taps], kind="stable")
        outputs, taps = outputs[order], taps[order]
        rows = self.places[outputs, taps]
        columns = np.arange(rows.size) - np.searchsorted(rows, rows)
        places = np.full((self.size, columns.max(initial=0) + 1), -1)
        places[rows, columns] = outputs
        if self.weights is None:
            return Taps(len(self.places), places)
        weights = np.zeros(places.shape, self.weights.dtype)
        weights[rows, columns] = self.weights[outputs, taps]
        return Taps(len(self.places), places, weights)

    def __call__(self, x: Array, axis: int) -> Array:
        axis, (count, width) = axis % x.ndim, self.places.shape
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        if x.size == 0 or count == 0:
            return jnp.zeros((*before, count, *after), x.dtype)
        if self.weights is None:
            flat, copies = self.places.ravel(), count // self.size
            if width == 1 and np.array_equal(flat, np.arange(self.size).repeat(copies)):
                return jnp.repeat(x, copies, axis)
            if np.array_equal(flat, np.arange(self.size)):
                return x.reshape(*before, count, width, *after).sum(axis + 1, dtype=x.dtype)
        if width > MOST_UNROLLED_TAPS:
            return self._terms(x, axis, slice(None)).sum(axis + 1, dtype=x.dtype)
        return functools.reduce(operator.add, (self._terms(x, axis, tap) for tap in range(width)))

    def _terms(self, x: Array, axis: int, taps: int | slice) -> Array:
        def spread(values: np.ndarray) -> np.ndarray:
            return values.reshape(*values.shape, *[1] * (x.ndim - axis - 1))

        inside = self.inside[:, taps]
        places = np.where(inside, self.places[:, taps], 0).astype(np.int32)
        terms = x.at[(*[slice(None)] * axis, places)].get(mode="promise_in_bounds", wrap_negative_indices=False)
        if self.weights is not None:
            terms = terms * spread(self.weights[:, taps].astype(x.dtype))
        return terms if inside.all() else jnp.where(spread(inside), terms, np.zeros((), x.dtype))


@dataclass(frozen=True)
class VaryingTaps:
    """The same for sizes that vary. The program works the places out, so the transpose has to be a scatter."""

    size: int
    taps: Sequence[tuple[Array, Array | None]]  # places and weights. A place of -1 reads zero.

    def __call__(self, x: Array, axis: int) -> Array:
        terms = (
            _weighted(jnp.take(x, jnp.maximum(places, 0), axis, mode="clip"), axis, places, weights)
            for places, weights in self.taps
        )
        return functools.reduce(operator.add, terms)

    def transposed(self) -> Callable[[Array, int], Array]:
        def scatter(x: Array, axis: int) -> Array:
            total = jnp.zeros((*x.shape[:axis], self.size, *x.shape[axis + 1 :]), x.dtype)
            for places, weights in self.taps:
                targets = total.at[(*[slice(None)] * axis, jnp.maximum(places, 0))]
                total = targets.add(_weighted(x, axis, places, weights), mode="drop")
            return total

        return scatter


def _weighted(x: Array, axis: int, places: Array, weights: Array | None) -> Array:
    if weights is None:
        return x
    trailing = range(1, x.ndim - axis)
    return jnp.where(jnp.expand_dims(places >= 0, trailing), x * jnp.expand_dims(weights, trailing).astype(x.dtype), 0)
