"""Looks over a traced lowering for what a TPU's compiler refuses, so that the call falls back at once."""

import functools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from torch_pjrt._lowering.context import Unsupported

# By primitive and the dtype of its first operand. Refusals that are not listed are found when a program compiles.
_REFUSED_BY_TPU = {
    **dict.fromkeys([("dot_general", "int64"), ("dot_general", "uint64")], "no product of 64-bit integers"),
    ("conv_general_dilated", "int64"): "no convolution of 64-bit integers",
    ("lu", "float64"): "no LU decomposition in float64",
    ("bitcast_convert_type", "float64"): "no access to the bits of a float64, which it emulates",
}
_SMALLEST_NOTED_PRODUCT = 1 << 20  # in elements of the result


def review(jaxpr: Jaxpr) -> None:
    """Raise Unsupported for a traced lowering that a TPU is known to refuse."""
    for equation in _equations(jaxpr):
        arrays: list[Any] = [variable.aval for variable in (*equation.invars, *equation.outvars)]
        names = [str(getattr(array, "dtype", "")) for array in arrays]
        if "complex128" in names:
            raise Unsupported("a TPU has no complex128")
        if names and (lack := _REFUSED_BY_TPU.get((equation.primitive.name, names[0]))):
            raise Unsupported(f"a TPU has {lack}")
        is_full_precision = lax.Precision.HIGHEST in np.ravel(equation.params.get("precision", ())).tolist()
        if is_full_precision and names[0] == "float32" and math.prod(arrays[-1].shape) >= _SMALLEST_NOTED_PRODUCT:
            _note_cost_of_precision()


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)


@functools.cache
def _note_cost_of_precision() -> None:
    warnings.warn(
        "torch_pjrt computes float32 products in full precision, as torch does, which takes a TPU six passes. "
        'For one pass in bfloat16, as in torch_xla, call torch.set_float32_matmul_precision("medium").',
        stacklevel=2,
    )
