"""Marks a wide array with the narrow one that it was made from, until `layouts.py` hands that to its product."""

from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from torch_pjrt._lowering.linalg.narrow import Narrow
from torch_pjrt._platforms.cpu import library


def marked(wide: Array, narrow: Narrow) -> Array:
    parts, structure = jax.tree.flatten(narrow)
    return mark_p.bind(wide, *parts, structure=structure) if library.serves(wide, *parts) else wide


def _wide_alone(wide: Any, *_: Any, **__: Any) -> Any:
    return wide


mark_p = Primitive("widened_from")
mark_p.def_impl(_wide_alone)
mark_p.def_abstract_eval(_wide_alone)
mlir.register_lowering(mark_p, lambda _, wide, *__, **___: [wide])
ad.primitive_jvps[mark_p] = lambda primals, tangents, **_: (primals[0], tangents[0])
batching.primitive_batchers[mark_p] = lambda operands, dims, **_: (operands[0], dims[0])
