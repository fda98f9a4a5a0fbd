"""A bucket is a family's graph at fixed bounds. It takes the true sizes as its last input."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from torch_pjrt._ir.array_types import ArrayType
from torch_pjrt._ir.builder import Builder
from torch_pjrt._ir.graph import Graph
from torch_pjrt._lowering import dtypes
from torch_pjrt._shapes import shardings
from torch_pjrt._shapes.bounded import Boundary, BoundedConstraint, BoundedPlan, Form, Storage
from torch_pjrt._shapes.bounded_ops import Ranges, bounded_plan
from torch_pjrt._shapes.fitting import Fit, Unbounded
from torch_pjrt._shapes.formulas import Sizes, shape_at
from torch_pjrt._shapes.rules import expressions
from torch_pjrt._shapes.rules.expressions import Range


@dataclass(eq=False)
class Bucket:
    fit: Fit
    bounds: Sizes
    graph: Graph
    conditions: Sequence[str] = ()  # on the variables, beyond their bounds
    has_failed: bool = False  # to compile, or to fit in memory
    _boundaries: dict[Graph, Boundary] = field(default_factory=dict)

    def covers(self, variables: Sizes) -> bool:
        if not all(map(operator.le, variables, self.bounds)):
            return False
        named = expressions.named(variables)
        return all(expressions.as_number(each, named) for each in self.conditions)

    def boundary_of(self, graph: Graph) -> Boundary:
        """Return the boundary of the bucket's graph, or of a part of it."""
        return self._boundaries.get(graph) or self._boundaries.setdefault(graph, Boundary.of(graph))

    def exact_form(self, part: Graph, recorded: Graph) -> Graph:
        """Return the bucket's graph, or a part of it, with the plans of the graph that was padded to it."""
        plans, builder = dict(zip(self.graph.plans, recorded.plans)), Builder(part.inputs)
        for statement in part.statements():
            plan, sources = statement.plan, statement.sources
            builder.replace(
                statement, plans.get(plan, plan), sources[:-1] if isinstance(plan, BoundedPlan) else sources
            )
        return builder.finish(set(part.outputs)).graph

    def __str__(self) -> str:
        ranges = [
            f"n{variable} ({', '.join(map(str, sorted(set(seen))))}) to {bound}"
            for variable, (seen, bound) in enumerate(zip(self.fit.seen, self.bounds))
        ]
        first = next(plan for plan in self.graph.plans if isinstance(plan, BoundedPlan))
        return f"sizes that vary are padded, {', '.join(ranges)}, starting with {first}"


def bucket_for(fit: Fit, bounds: Sizes, variables: Sizes, numbers: Sequence[Any]) -> Bucket:
    """Return a bucket that covers these variables, or raise Unbounded. This traces each op, and compiles nothing."""
    graph, plans = fit.example, dict[Form, BoundedPlan]()
    builder = Builder(graph.inputs + 1)
    for statement, form in zip(graph.statements(), fit.forms):
        if statement.position in fit.constrained:
            builder.replace(statement, _constraint_for(statement.position, fit, bounds), statement.sources)
        elif form is None:
            builder.add(statement)
        else:
            if form not in plans:
                plans[form] = _plan_for(form, fit, bounds, [numbers[i] for i in statement.numbers], statement.position)
            builder.replace(statement, plans[form], (*statement.sources, ~graph.inputs))
    conditions = list(dict.fromkeys(each for plan in plans.values() for each in plan.conditions))
    bucket = Bucket(fit, bounds, builder.finish(set(graph.outputs)).graph, conditions)
    if not bucket.covers(variables):
        raise Unbounded("its sizes are related in a way that was not foreseen", 0)
    return bucket


def _constraint_for(position: int, fit: Fit, bounds: Sizes) -> BoundedConstraint:
    plan: Any = fit.example.plans[position]
    storage, latest = fit.constrained[position], [seen[-1] for seen in fit.seen]
    if shardings.is_split_where_it_varies(plan.type, storage.shape, latest):
        raise Unbounded(shardings.SPLIT_VARIES, position)
    sizes, shape = shape_at(storage.shape, latest), shape_at(storage.shape, bounds)
    sharding = shardings.carried_over(plan.type.sharding, plan.type.shape, sizes, shape)
    array_type = ArrayType.of(jax.ShapeDtypeStruct(shape, dtypes.to_numpy(storage.dtype)), sharding)
    return BoundedConstraint.of(plan.device, array_type, storage=storage)


def _plan_for(form: Form, fit: Fit, bounds: Sizes, numbers: Sequence[Any], position: int) -> BoundedPlan:
    """A lowering that compares a size with a number can tell the answer only within a narrower range."""
    least = list(map(min, fit.seen))
    attempts: dict[Ranges, None] = dict.fromkeys(
        tuple(Range(min(low, bound), bound) for low, bound in zip(lows, bounds))
        for lows in ([2] * len(bounds), [1 << low.bit_length() - 1 for low in least], least)
    )
    errors = []
    for ranges in attempts:
        try:
            return bounded_plan(form, ranges, numbers)
        except Exception as error:
            errors.append(error)
    summary = expressions.with_names(str(errors[0]).strip().partition("\n")[0])
    raise Unbounded(f"{form.example.name} needs fixed sizes ({summary})", position) from errors[0]


def is_padded_as(array_type: ArrayType, storage: Storage, bounds: Sizes, variables: Sizes) -> bool:
    """Return whether an array can be given to a bucket as it is."""
    return (
        array_type.shape == shape_at(storage.shape, bounds)
        and (array_type.sizes or array_type.shape) == shape_at(storage.shape, variables)
        and array_type.dtype == dtypes.to_numpy(storage.dtype)
    )
