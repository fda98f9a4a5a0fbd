"""Steps that are plain for most compilers, and that some platform needs in another form."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from torch_pjrt._runtime.forms import replaceable

Function = Callable[..., list[Array]]


@replaceable
def updated(array: Array, patch: Array, starts: Sequence[Any]) -> Array:
    """Return `array` with the patch written into it. The patch may be computed from another part of `array`."""
    return lax.dynamic_update_slice(array, patch, starts)


@replaceable
def bitcast(array: Array, dtype: np.dtype) -> Array:
    """Return the same bytes as elements of `dtype`, in any shape. Bytes that fill no whole element are dropped."""
    if (count := dtype.itemsize // array.dtype.itemsize) > 1:
        array = array.ravel()[: array.size // count * count].reshape(-1, count)
    return lax.bitcast_convert_type(array, dtype)


@replaceable
def never_repeated(x: Array) -> Array:
    """Mark a result that is costly to compute again for each op that reads it."""
    return x


@replaceable
def after(earlier: Sequence[Array], arrays: Sequence[Array]) -> Sequence[Array]:
    """Return the same values, on which nothing is computed until all of `earlier` is."""
    return lax.optimization_barrier((earlier, arrays))[1]


@replaceable
def last_read_after(earlier: Sequence[Array], arrays: Sequence[Array]) -> Sequence[Array]:
    """Do what `after` does, for large arrays that nothing else will read."""
    return after(earlier, arrays)


@replaceable
def after_readers(results: Sequence[Array], weight: Array) -> Array:
    """Mark a weight that is about to be updated in place. `results` are those of the last op that read it."""
    return weight


@replaceable
def as_function(program: ClosedJaxpr, updated: Collection[int]) -> Function:
    """Return a function for a whole program, which overwrites its arguments at the places in `updated`."""
    return jaxpr_as_fun(program)


@replaceable
def as_entry(function: Function, flag: int) -> Function:
    """Return what a device runs for `function`. `flag` is the place of a boolean among its results."""
    return jax.jit(function)
