"""Orthogonal polynomials, by their three-term recurrences. The degree is a tensor too."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.elementwise.pointwise import pointwise

Step = Callable[[Array, Array, Array], Array]  # from k and the values of degrees k and k - 1, that of k + 1
_HIGHEST_HERMITE_DEGREE = {4: 128, 8: 512}  # by item size; beyond it torch gives NaN


def _degrees(x: Array, degree: Array) -> list[Array]:
    """Broadcast. A degree that no int64 holds counts as negative, and so gives zero."""
    return jnp.broadcast_arrays(x, jnp.where(abs(degree) < 2.0**63, jnp.trunc(degree), -1))


def _recur(first: Array, step: Step, degree: Array, is_wanted: Array | bool = True) -> Array:
    """Run a recurrence from 1 at degree 0 and `first` at degree 1. It stops early once only NaNs are left."""

    def is_running(k: Array, value: Array) -> Array:
        return is_wanted & (k < degree) & ~jnp.isnan(value)

    def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        k, value, previous = state
        return k + 1, jnp.where(is_running(k, value), step(k.astype(value.dtype), value, previous), value), value

    start = (jnp.ones((), np.int64), first, jnp.ones_like(first))
    _, value, _ = lax.while_loop(lambda state: is_running(*state[:2]).any(), advance, start)
    return jnp.where(degree < 0, 0, jnp.where(degree == 0, 1, value))


def _parity(degree: Array) -> Array:
    return 1 - 2 * (degree % 2)


# For each kind: degree 1, the value at cos(angle), and the magnitudes at 1 and at -1.
_CHEBYSHEV: dict[str, tuple[Callable[..., Array], Callable[..., Array], Callable[..., tuple]]] = {
    "t": (lambda x: x, lambda n, angle: lax.cos(n * angle), lambda n: (1, 1)),
    "u": (lambda x: 2 * x, lambda n, angle: lax.sin((n + 1) * angle) / lax.sin(angle), lambda n: (n + 1, n + 1)),
    "v": (
        lambda x: 2 * x - 1,
        lambda n, angle: lax.cos((n + 0.5) * angle) / lax.cos(angle / 2),
        lambda n: (1, 2 * n + 1),
    ),
    "w": (
        lambda x: 2 * x + 1,
        lambda n, angle: lax.sin((n + 0.5) * angle) / lax.sin(angle / 2),
        lambda n: (2 * n + 1, 1),
    ),
}


def _chebyshev(kind: str, is_shifted: bool, x: Array, degree: Array) -> Array:
    first, by_angle, at_ends = _CHEBYSHEV[kind]
    x, degree = _degrees(2 * x - 1 if is_shifted else x, degree)
    has_closed_form = (degree > 8) & (abs(x) <= 1)
    recurred = _recur(first(x), lambda k, value, previous: 2 * x * value - previous, degree, ~has_closed_form)
    right, left = at_ends(degree)
    closed = jnp.where(x == 1, right, jnp.where(x == -1, _parity(degree) * left, by_angle(degree, lax.acos(x))))
    return jnp.where(has_closed_form, closed, recurred)


def _hermite(scale: int, x: Array, degree: Array) -> Array:
    x, degree = _degrees(x, degree)
    is_in_range = degree <= _HIGHEST_HERMITE_DEGREE[x.dtype.itemsize]
    value = _recur(scale * x, lambda k, value, previous: scale * x * value - scale * k * previous, degree, is_in_range)
    return jnp.where(is_in_range, value, np.nan)


def _laguerre(x: Array, degree: Array) -> Array:
    x, degree = _degrees(x, degree)
    return _recur(
        1 - x, lambda k, value, previous: ((2 * k + (1 - x)) * value - k * previous) / (k + 1), degree, x != 0
    )


def _legendre(x: Array, degree: Array) -> Array:
    x, degree = _degrees(x, degree)
    inside = _recur(
        x, lambda k, value, previous: ((2 * k + 1) * x * value - k * previous) / (k + 1), degree, abs(x) != 1
    )
    return jnp.where((x == -1) & (degree >= 0), _parity(degree), inside)


for _kind in _CHEBYSHEV:
    pointwise(f"special_chebyshev_polynomial_{_kind}", functools.partial(_chebyshev, _kind, False))
    pointwise(f"special_shifted_chebyshev_polynomial_{_kind}", functools.partial(_chebyshev, _kind, True))
pointwise("special_hermite_polynomial_h", functools.partial(_hermite, 2))
pointwise("special_hermite_polynomial_he", functools.partial(_hermite, 1))
pointwise("special_laguerre_polynomial_l", _laguerre)
pointwise("special_legendre_polynomial_p", _legendre)
