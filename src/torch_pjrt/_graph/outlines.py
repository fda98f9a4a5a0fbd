"""Takes a plan apart into its sizes and its outline, which is all the rest.

Plans with one outline differ only in sizes of 2 or more. A size of 0 or 1 changes what an op means.
"""

import itertools
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch_pjrt._graph.arguments import Constant, Operand, leaves
from torch_pjrt._graph.plans import Constraint, OpPlan, Plan
from torch_pjrt._graph.views import View


class Outline:
    """Interned, so that it hashes by identity. `is_rigid` plans serve one shape only."""

    __slots__ = ("__weakref__", "description", "has_checks", "is_rigid")

    def __init__(self, description: Hashable, is_rigid: bool) -> None:
        self.description, self.is_rigid = description, is_rigid
        self.has_checks: bool | None = None  # known once one of its plans has been traced


class Outlined(NamedTuple):
    outline: Outline
    sizes: tuple[int, ...]  # the `numbers` of each of its views, and then its arguments that are sizes


_outlines: "weakref.WeakValueDictionary[Hashable, Outline]" = weakref.WeakValueDictionary()
_serial_numbers = itertools.count(2)


def outlined(plan: Plan) -> Outlined:
    if plan.outlined is None:
        if isinstance(plan, OpPlan) and plan.signature.lowering.serves_any_size:
            description, sizes = _take_apart(plan)
        elif isinstance(plan, Constraint):
            shape, sizes = tuple([min(size, 2) for size in plan.type.shape]), tuple(filter(_is_large, plan.type.shape))
            description = plan.name, plan.device, shape, plan.type.dtype, plan.type.sharding
        else:
            description, sizes = plan.name, (next(_serial_numbers),)
        outline = _outlines.get(description)
        plan.outlined = Outlined(
            outline or _outlines.setdefault(description, Outline(description, description is plan.name)), sizes
        )
    return plan.outlined


def views_of(plan: OpPlan) -> list[View]:
    return [*(operand.view for operand in plan.operands), *plan.signature.fresh]


def by_view(plan: OpPlan, sizes: Sequence[Any]) -> Iterator[tuple[View, tuple[Any, ...]]]:
    """Each view, with its share of something that stands for the plan's sizes."""
    start = 0
    for view in views_of(plan):
        yield view, tuple(sizes[start : (start := start + len(view.numbers))])


def template_with(plan: OpPlan, sizes: Sequence[Any]) -> tuple[Any, ...]:
    """The op's arguments, for these sizes."""
    given = iter(sizes[sum(len(view.numbers) for view in views_of(plan)) :])

    def restate(leaf: Any) -> Any:
        return tuple(map(restate, leaf)) if type(leaf) is tuple else Constant(next(given)) if _is_size(leaf) else leaf

    positions = plan.signature.operator.size_positions
    return tuple(restate(each) if place in positions else each for place, each in enumerate(plan.signature.template))


def _is_size(leaf: Any) -> bool:
    return type(leaf) is Constant and type(leaf.value) is int and _is_large(leaf.value)


def _is_large(size: int) -> bool:
    return size > 1


def _take_apart(plan: OpPlan) -> tuple[Hashable, tuple[int, ...]]:
    signature, operator = plan.signature, plan.signature.operator
    sizes = [number for view in views_of(plan) for number in view.numbers]
    arguments: list[Any] = []
    for position, argument in enumerate(signature.template):
        if type(argument) is tuple:
            arguments.append(len(argument))
        for leaf in leaves([argument]):
            if type(leaf) is Operand:
                # Ops with other weights are other layers, whose sizes are steady.
                arguments.append((leaf.view.outline, position in operator.weight_positions and leaf.view.sizes))
            elif position in operator.size_positions and _is_size(leaf):
                arguments.append(None)
                sizes.append(leaf.value)
            else:
                arguments.append(leaf)
    fresh = tuple([view.outline for view in signature.fresh])
    result_types = tuple([spec and spec.dtype for spec in signature.results])
    settings = (signature.device, signature.written, signature.promoted, signature.precision)
    return (operator, signature.lowering, tuple(arguments), fresh, result_types, settings), tuple(sizes)
