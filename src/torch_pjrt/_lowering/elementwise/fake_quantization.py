"""Rounding to a quantized grid and back, as quantization-aware training does. The mask is for the gradient."""

import jax.numpy as jnp
from jax import Array

from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.dtypes import FLOAT32, convert, is_floating, widen
from torch_pjrt._lowering.elementwise.division import exact_divide
from torch_pjrt._lowering.table import lowers

_LIMITS = ["quant_min", "quant_max"]


def _snapped(
    op: Context, levels: Array, scale: Array, zero: Array, lowest: Array, highest: Array
) -> tuple[Array, Array]:
    lowest, highest = convert(lowest, levels.dtype), convert(highest, levels.dtype)
    clamped = jnp.fmin(jnp.fmax(levels, lowest), highest)
    return convert((clamped - zero) * scale, op.dtype), (levels >= lowest) & (levels <= highest)


def _in_steps(x: Array, scale: Array) -> Array:
    """Multiply by the rounded reciprocal, as torch does: a division would send some values to the other neighbour."""
    return widen(x) * exact_divide(jnp.ones_like(scale), scale)


@lowers("fake_quantize_per_tensor_affine_cachemask", runtime=["scale", "zero_point", *_LIMITS], plans_each_value=True)
def per_tensor(op: Context, x: Array, scale: Array, zero: Array, *limits: Array) -> tuple[Array, Array]:
    scale, zero = (convert(each, FLOAT32).reshape(()) for each in (scale, zero))
    return _snapped(op, jnp.round(_in_steps(x, scale)) + zero, scale, zero, *limits)


@lowers("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams", runtime=_LIMITS, plans_each_value=True)
def if_enabled(op: Context, x: Array, scale: Array, zero: Array, enabled: Array, *limits: Array) -> tuple[Array, Array]:
    snapped, mask = per_tensor(op, x, scale, jnp.trunc(zero), *limits)
    is_off = enabled.reshape(()) == 0
    return jnp.where(is_off, x, snapped), mask | is_off


@lowers("fake_quantize_per_channel_affine_cachemask", runtime=_LIMITS, plans_each_value=True)
def per_channel(
    op: Context, x: Array, scale: Array, zero: Array, axis: int, low: Array, high: Array
) -> tuple[Array, Array]:
    rounds_with_zero = is_floating(zero.dtype)
    if not rounds_with_zero:
        op.require(
            (zero >= low) & (zero <= high), RuntimeError, "zero_point {} is not between quant_min and quant_max", zero
        )
    scale, zero = (convert(each, FLOAT32).reshape(-1, *[1] * (x.ndim - 1 - axis)) for each in (scale, zero))
    steps = _in_steps(x, scale)
    return _snapped(
        op, jnp.round(steps + zero) if rounds_with_zero else jnp.round(steps) + zero, scale, zero, low, high
    )
