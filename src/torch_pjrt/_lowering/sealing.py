"""Keeps a compiler from rewriting across two of torch's ops, on every platform and under any options.

XLA's simplifier turns `a / b / c` into `a / (b * c)`, `log(exp(x))` into `x` and `(x + 1e9) - 1e9` into `x`. LLVM
merges a product into the sum that reads it, so that `x * s - max(x * s)` is not 0 at the maximum. All such rules look
at the op that made an operand, and none looks through a choice. Unlike a barrier, a choice is fused like any op.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def sealed(x: Array) -> Array:
    """Return the same values, hidden from XLA's simplifier."""
    return sealed_p.bind(x) if jnp.issubdtype(x.dtype, jnp.inexact) else x


def rounded(x: Array) -> Array:
    """Return the same values, hidden from LLVM too. All that read them see them rounded alike."""
    return rounded_p.bind(x) if jnp.issubdtype(x.dtype, jnp.floating) else sealed(x)


def _choice(x: Array) -> Array:
    """A complex number keeps the part that is not NaN."""
    if x.dtype.kind == "c":
        return lax.complex(_choice(x.real), _choice(x.imag))
    return lax.select(lax.ne(x, x), lax.full_like(x, np.nan), x)


def _identity(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.def_impl(lambda x: x)
    primitive.def_abstract_eval(lambda x: x)
    ad.deflinear2(primitive, lambda gradient, _: [gradient])
    batching.defvectorized(primitive)
    mlir.register_lowering(primitive, mlir.lower_fun(_choice, multiple_results=False))
    return primitive


sealed_p, rounded_p = _identity("sealed"), _identity("rounded")


def left_out(_context: Any, x: Any) -> list[Any]:
    """Lower `sealed_p` for a program that is compiled without the simplifier."""
    return [x]
