"""Matrix products."""

import jax.numpy as jnp
from jax import Array

from torch_pjrt._lowering.context import Op
from torch_pjrt._lowering.dtypes import convert, opmath, widen
from torch_pjrt._lowering.table import lowers


def product(op: Op, a: Array, b: Array) -> Array:
    """`a @ b`, not yet rounded to half precision."""
    return jnp.matmul(a, b, precision=op.precision, preferred_element_type=opmath(a.dtype))


def _scaled_sum(op: Op, bias: Array, total: Array, beta: complex, alpha: complex) -> Array:
    total = total if alpha == 1 else total * convert(alpha, total.dtype)
    if beta != 0:  # or else a NaN in the bias is ignored
        total = total + (widen(bias) if beta == 1 else widen(bias) * convert(beta, total.dtype))
    return convert(total, op.dtype)


@lowers("mm bmm mv dot _int_mm")
def matmul(op: Op, a: Array, b: Array) -> Array:
    return convert(product(op, convert(a, op.dtype), convert(b, op.dtype)), op.dtype)


@lowers("vdot")
def vdot(op: Op, a: Array, b: Array) -> Array:
    return matmul(op, jnp.conj(a), b)


@lowers("addmm addmv baddbmm")
def add_product(op: Op, bias: Array, a: Array, b: Array, beta: complex, alpha: complex) -> Array:
    return _scaled_sum(op, bias, product(op, a, b), beta, alpha)


@lowers("addbmm")
def add_summed_products(op: Op, bias: Array, a: Array, b: Array, beta: complex, alpha: complex) -> Array:
    total = product(op, a, b)
    return _scaled_sum(op, bias, total.sum(0, dtype=total.dtype), beta, alpha)
