"""Matrix products."""

import jax.numpy as jnp
from jax import Array

from torch_pjrt._lowering.context import Op
from torch_pjrt._lowering.dtypes import convert, opmath
from torch_pjrt._lowering.numbers import Number
from torch_pjrt._lowering.table import lowers


def product(op: Op, a: Array, b: Array) -> Array:
    """`a @ b`, not yet rounded to half precision."""
    return jnp.matmul(a, b, precision=op.precision, preferred_element_type=opmath(a.dtype))


def _scaled_sum(op: Op, bias: Array, total: Array, beta: Number, alpha: Number) -> Array:
    def scaled(x: Array, factor: Number) -> Array:
        return x if not isinstance(factor, Array) and factor == 1 else x * convert(factor, x.dtype)

    total, bias = scaled(total, alpha), scaled(convert(bias, total.dtype), beta)
    if isinstance(beta, Array):
        return convert(jnp.where(beta == 0, total, total + bias), op.dtype)
    return convert(total if beta == 0 else total + bias, op.dtype)  # with a beta of 0, a NaN in the bias is ignored


@lowers("mm bmm mv dot _int_mm")
def matmul(op: Op, a: Array, b: Array) -> Array:
    return convert(product(op, convert(a, op.dtype), convert(b, op.dtype)), op.dtype)


@lowers("vdot")
def vdot(op: Op, a: Array, b: Array) -> Array:
    return matmul(op, jnp.conj(a), b)


@lowers("addmm addmv baddbmm", constant=["beta", "alpha"])
def add_product(op: Op, bias: Array, a: Array, b: Array, beta: Number, alpha: Number) -> Array:
    return _scaled_sum(op, bias, product(op, a, b), beta, alpha)


@lowers("addbmm", constant=["beta", "alpha"])
def add_summed_products(op: Op, bias: Array, a: Array, b: Array, beta: Number, alpha: Number) -> Array:
    total = product(op, a, b)
    return _scaled_sum(op, bias, total.sum(0, dtype=total.dtype), beta, alpha)
