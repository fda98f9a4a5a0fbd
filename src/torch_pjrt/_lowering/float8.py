"""Rounding to the 8-bit floats, bit for bit as torch does it. XLA differs on what a type cannot hold."""

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

# Older releases of torch give NaN, as XLA does.
_E4M3_SATURATES = torch.tensor(1e4, dtype=torch.float32, device="cpu").to(torch.float8_e4m3fn).item() == 448


def from_float32(x: Array, dtype: np.dtype) -> Array:
    if dtype == jnp.float8_e8m0fnu:
        return _nearest_power_of_two(x)
    if dtype == jnp.float8_e4m3fn and _E4M3_SATURATES:
        x = jnp.where(x > 448, 448, jnp.where(x < -448, -448, x))
    rounded = lax.convert_element_type(x, dtype)
    if dtype != jnp.float8_e5m2:
        return rounded
    nan = jnp.where(jnp.signbit(x), np.uint8(0xFF), np.uint8(0x7F))  # of the type's six, these are torch's
    return lax.bitcast_convert_type(jnp.where(jnp.isnan(x), nan, lax.bitcast_convert_type(rounded, np.uint8)), dtype)


def _nearest_power_of_two(x: Array) -> Array:
    """The sign is dropped, and zero becomes the least power. XLA makes NaN of both."""
    size = lax.bitcast_convert_type(x, np.uint32) & 0x7FFFFFFF
    half = jnp.where(size >> 23 == 0, np.uint32(0x3FFFFF), np.uint32(0x400000))  # only a subnormal's tie rounds down
    return lax.bitcast_convert_type(jnp.minimum((size + half) >> 23, 0xFF).astype(np.uint8), jnp.float8_e8m0fnu)
