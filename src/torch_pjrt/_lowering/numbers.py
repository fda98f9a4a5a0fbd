"""For arguments that arrive as Python numbers until they are seen to vary, and then as 0-d arrays."""

from collections.abc import Callable, Mapping

import jax.numpy as jnp
from jax import Array, lax

Number = float | Array


def by_value(number: Number, special: Mapping[float, Callable[[], Array]], general: Callable[[], Array]) -> Array:
    """Return the result of the special form for this number, or else of the general one. Only one is computed."""
    if not isinstance(number, Array):
        return special.get(number, general)()
    matches = jnp.stack([*(number == value for value in special), True])
    return lax.switch(jnp.argmax(matches), [*special.values(), general])
