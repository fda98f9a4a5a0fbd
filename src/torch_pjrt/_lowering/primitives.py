"""What the interpreters that rewrite traced lowerings know by name."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj
    convert_element_type copy cos cosh digamma div eq eq_to erf erf_inv erfc exp exp2 expm1 floor ge gt imag integer_pow
    is_finite le le_to lgamma log log1p logistic lt lt_to max min mul mulhi ne neg nextafter not or polygamma
    population_count pow real reduce_precision rem round rounded rsqrt sealed select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh threefry2x32 xor
    zeta
"""
ELEMENTWISE = frozenset(_ELEMENTWISE.split())


def one_hot(places: Array, values: Array, length: int, axis: int) -> Array:
    """Zeros along a new axis, but for each value at its place. A comparison fuses, where a scatter would not."""
    shape = (*places.shape[:axis], length, *places.shape[axis:])
    is_place = lax.broadcasted_iota(np.int32, shape, axis) == jnp.expand_dims(places, axis)
    return jnp.where(is_place, jnp.expand_dims(values, axis), 0)


def _torch_pjrt_one_hot_matrix(places: Array, values: Array, length: int) -> Array:
    return one_hot(places, values, length, 1)


one_hot_matrix = jax.jit(_torch_pjrt_one_hot_matrix, static_argnums=2)
ONE_HOT_MATRIX = _torch_pjrt_one_hot_matrix.__name__
