"""Matrix products."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.dtypes import convert, opmath, widen
from torch_pjrt._lowering.elementwise.activations import gelu
from torch_pjrt._lowering.numbers import Number
from torch_pjrt._lowering.table import lowers
from torch_pjrt._runtime.forms import replaceable


@replaceable
def rounded_product(op: Context, a: Array, b: Array, dtype: np.dtype, bias: Array | None = None) -> Array:
    """Return `a @ b + bias`, which is rounded to `dtype` only once."""
    total = jnp.matmul(a, b, precision=op.precision, preferred_element_type=opmath(a.dtype))
    return convert(total if bias is None else total + convert(bias, total.dtype), dtype)


def _of_any_size(op: Context, a: Array, b: Array, dtype: np.dtype, bias: Array | None = None) -> Array:
    """XLA takes empty operands for constants, and dies of a division by zero when it works out their product."""
    if 0 in a.shape[-1:]:
        shape = jax.eval_shape(jnp.matmul, a, b).shape
        return jnp.broadcast_to(jnp.zeros((), dtype) if bias is None else convert(bias, dtype), shape)
    return rounded_product(op, a, b, dtype, bias)


def product(op: Context, a: Array, b: Array) -> Array:
    """Return `a @ b`, not yet rounded to half precision."""
    return _of_any_size(op, a, b, opmath(a.dtype))


def _is_one(factor: Number) -> bool:
    return not isinstance(factor, Array) and factor == 1


def _scaled_sum(op: Context, bias: Array, total: Array, beta: Number, alpha: Number) -> Array:
    def scaled(x: Array, factor: Number) -> Array:
        """As in BLAS, a term whose factor is 0 is left out, with any NaN that it holds."""
        if isinstance(factor, Array):
            return jnp.where(factor == 0, 0, x * convert(factor, x.dtype))
        return x if factor == 1 else jnp.zeros_like(x) if factor == 0 else x * convert(factor, x.dtype)

    return convert(scaled(total, alpha) + scaled(convert(bias, total.dtype), beta), op.dtype)


@lowers("mm bmm mv dot mm.dtype bmm.dtype")
def matmul(op: Context, a: Array, b: Array, _dtype: object = None) -> Array:
    return _of_any_size(op, a, b, op.dtype)


@lowers("_int_mm")
def integer_matmul(op: Context, a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, preferred_element_type=op.dtype)


@lowers("addmm addmv baddbmm", constant=["beta", "alpha"])
def add_product(op: Context, bias: Array, a: Array, b: Array, beta: Number, alpha: Number) -> Array:
    if _is_one(beta) and _is_one(alpha):
        return _of_any_size(op, a, b, op.dtype, bias)
    return _scaled_sum(op, bias, product(op, a, b), beta, alpha)


@lowers("addmm.dtype baddbmm.dtype", constant=["beta", "alpha"])
def add_wider_product(
    op: Context, bias: Array, a: Array, b: Array, _dtype: object, beta: Number, alpha: Number
) -> Array:
    return add_product(op, bias, a, b, beta, alpha)


@lowers("_addmm_activation", constant=["beta", "alpha"])
def activated_product(
    op: Context, bias: Array, a: Array, b: Array, beta: Number, alpha: Number, use_gelu: bool
) -> Array:
    total = widen(add_product(op, bias, a, b, beta, alpha))
    return convert(gelu(total, "none") if use_gelu else jnp.maximum(total, 0), op.dtype)


@lowers("addbmm", constant=["beta", "alpha"])
def add_summed_products(op: Context, bias: Array, a: Array, b: Array, beta: Number, alpha: Number) -> Array:
    total = product(op, a, b)
    return _scaled_sum(op, bias, total.sum(0, dtype=total.dtype), beta, alpha)
