"""Sizes that are known only when a program runs. A lowering meets them as JAX's symbolic dimensions.

Most lowerings need nothing from here, as `_padding` has a rule for each primitive that they use.
For ordinary sizes, each of these functions does nothing.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from jax import Array, export
from jax.extend.core import Primitive
from jax.interpreters import ad

upper_bound: ContextVar[Callable[[Any], int]] = ContextVar("upper_bound")  # set while a bounded op is traced

to_bounds_p = Primitive("to_bounds")
to_bounds_p.def_abstract_eval(lambda x, shape, fill: x.update(shape=shape))
from_bounds_p = Primitive("from_bounds")
from_bounds_p.def_abstract_eval(lambda x, shape: x.update(shape=shape))
extended_p = Primitive("extended")  # with zeros at the end of each axis
extended_p.def_abstract_eval(lambda x, shape: x.update(shape=shape))
ad.deflinear2(from_bounds_p, lambda gradient, x, shape: [extended_p.bind(gradient, shape=x.aval.shape)])


def varies(*sizes: Any) -> bool:
    return any(map(export.is_symbolic_dim, sizes))


def bound(size: Any) -> int:
    """Return the most that a size can be. Use it to choose between forms that give the same result."""
    return upper_bound.get()(size) if varies(size) else size


def to_bounds(x: Array, fill: Any = 0) -> Array:
    """Return the array at its bounds, for a kernel that needs fixed sizes. `jnp.asarray(size)` gives it a true size.

    With a `fill` of None, the padding may hold anything.
    """
    return to_bounds_p.bind(x, shape=tuple(map(bound, x.shape)), fill=fill) if varies(*x.shape) else x


def from_bounds(x: Array, shape: Sequence[Any]) -> Array:
    """Return the leading part of each axis. It also restates a size as another expression of the same value."""
    return x if x.shape == tuple(shape) else from_bounds_p.bind(x, shape=tuple(shape))
