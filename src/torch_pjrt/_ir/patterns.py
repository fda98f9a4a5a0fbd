"""A plan is a pattern and sizes. Plans with one pattern differ only in sizes of 2 or more.

A size of 0 or 1 changes what an op means, so it belongs to the pattern.
"""

import itertools
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch_pjrt._ir.arguments import Constant, Operand, leaves
from torch_pjrt._ir.signatures import Signature
from torch_pjrt._ir.views import View


@dataclass(frozen=True, eq=False)
class Pattern:
    """Patterns are interned, so they hash by identity."""

    description: Hashable
    is_rigid: bool  # whether each of its plans is made for one shape, and cannot be taken apart


class Sized(NamedTuple):
    pattern: Pattern
    sizes: tuple[int, ...]  # the `numbers` of each of the plan's views, and then its arguments that are sizes


_patterns: "weakref.WeakValueDictionary[Hashable, Pattern]" = weakref.WeakValueDictionary()
_serial_numbers = itertools.count(2)


def sized(description: Hashable, sizes: Sequence[int], is_rigid: bool = False) -> Sized:
    pattern = _patterns.get(description) or _patterns.setdefault(description, Pattern(description, is_rigid))
    return Sized(pattern, tuple(sizes))


def rigid(name: str) -> Sized:
    """Return a pattern with one size, which only tells the plans of this name apart."""
    return sized(name, [next(_serial_numbers)], is_rigid=True)


def is_size(leaf: Any) -> bool:
    return type(leaf) is Constant and type(leaf.value) is int and leaf.value > 1


def of_op(signature: Signature, views: Sequence[View]) -> Sized:
    operator, sizes = signature.operator, [number for view in views for number in view.numbers]
    arguments: list[Any] = []
    for position, argument in enumerate(signature.template):
        if type(argument) is tuple:
            arguments.append(len(argument))
        for leaf in leaves([argument]):
            if type(leaf) is Operand:
                # Ops with other weights are other layers, whose sizes are steady.
                arguments.append((leaf.view.pattern, position in operator.weight_positions and leaf.view.sizes))
            elif position in operator.size_positions and is_size(leaf):
                arguments.append(None)
                sizes.append(leaf.value)
            else:
                arguments.append(leaf)
    fresh = tuple([view.pattern for view in signature.fresh])
    result_types = tuple([spec and spec.dtype for spec in signature.results])
    settings = (signature.device, signature.written, signature.promoted, signature.precision)
    return sized((operator, signature.lowering, tuple(arguments), fresh, result_types, settings), sizes)
