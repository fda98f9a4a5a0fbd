"""Makes a bounded plan: the op's own lowering is traced with symbolic sizes, and evaluated on padded arrays."""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import torch
from jax import Array

from torch_pjrt._ir import cost, patterns
from torch_pjrt._ir.arguments import Constant, Number, Operand
from torch_pjrt._ir.plans import OpPlan, digest_of
from torch_pjrt._ir.views import View
from torch_pjrt._lowering import sizes
from torch_pjrt._lowering.context import Context, Spec
from torch_pjrt._lowering.table import Lowering
from torch_pjrt._programs import tracing
from torch_pjrt._shapes import padded_views
from torch_pjrt._shapes.bounded import BoundedPlan, Form
from torch_pjrt._shapes.formulas import Shape, shape_at
from torch_pjrt._shapes.padded_views import SizedView
from torch_pjrt._shapes.rules import (
    arithmetic,  # noqa: F401 (they add rules)
    control,  # noqa: F401 (they add rules)
    expressions,
    indexing,  # noqa: F401 (they add rules)
    windows,  # noqa: F401 (they add rules)
)
from torch_pjrt._shapes.rules.arrays import Bounds, Factor, Padded, axis_of
from torch_pjrt._shapes.rules.expressions import Range
from torch_pjrt._shapes.rules.interpreter import evaluate

Ranges = tuple[Range, ...]  # of each variable
_plans: "weakref.WeakValueDictionary[Any, BoundedPlan]" = weakref.WeakValueDictionary()


def bounded_plan(form: Form, ranges: Ranges, numbers: Sequence[Any]) -> BoundedPlan:
    """Return the plan for all sizes in the ranges. If the op has none, this raises whatever tracing does."""
    key = (form.example.sized.pattern, form[1:], ranges)
    if (plan := _plans.get(key)) is None:
        op = _BoundedOp(form, ranges)
        plan = BoundedPlan.of(op.signature(), op.identity(), op.work(), form=form)
        has_checks = tracing.try_out(plan, numbers)  # this also finds the conditions
        plan = _plans[key] = replace(plan, has_checks=has_checks, conditions=tuple(op.conditions))
    return plan


class _BoundedOp:
    def __init__(self, form: Form, ranges: Ranges) -> None:
        self.form, self.ranges = form, ranges
        self.bounds = [each.high for each in ranges]
        self.views = list(form.example.by_view(form.sizes))
        self.used = sorted({v for f in (*form.sizes, *self._storage_sizes()) for v in f.variables})
        self.conditions = [f"{expressions.name_of(v)} >= {ranges[v].low}" for v in self.used if ranges[v].low > 2]
        # An operand whose sizes are all fixed is read and written as any other op's is.
        self.is_plain = [
            storage is None and not any(formula.variables for formula in formulas)
            for storage, (_, formulas) in zip(form.storages, self.views)
        ]
        for index, first in enumerate(form.aliases):
            if not self.is_plain[index]:
                for other in (i for i, each in enumerate(form.aliases) if each == first):
                    self.is_plain[other] = False

    def _storage_sizes(self) -> Shape:
        return tuple(size for storage in self.form.storages if storage for size in storage.shape)

    def _outer_view(self, index: int) -> View:
        """Return what the program sees of an operand or a result: unless it is plain, all of its storage's array."""
        view, storage = self.views[index][0], self.form.storages[index]
        if self.is_plain[index]:
            return view
        if storage is not None:
            return View.contiguous(shape_at(storage.shape, self.bounds), storage.dtype)
        if index >= len(self.form.example.operands):  # it has no elements
            return View.contiguous((0,), view.dtype)
        return View.contiguous((view.storage_nbytes // view.dtype.itemsize,), view.dtype)

    def signature(self) -> Any:
        exact = self.form.example.signature
        count, views = len(self.form.example.operands), list(map(self._outer_view, range(len(self.views))))
        operands = [
            operand if self.is_plain[operand.index] else Operand(operand.index, views[operand.index], None)
            for operand in self.form.example.operands
        ]
        operands.append(Operand(count, View.contiguous((len(self.ranges),), torch.int32), None))
        numbers = tuple(Number(place, slot.dtype, None) for place, slot in enumerate(exact.slots))
        results = [*(views[index] for index in exact.written), *views[count:]]
        return replace(
            exact,
            lowering=Lowering(self.lower, label=self.form.example.name),
            template=(tuple(operands), numbers),
            inputs=2,
            overwritten=tuple(i for i in exact.overwritten if self.is_plain[i] or self.views[i][0].is_whole),
            fresh=tuple(views[count:]),
            results=tuple(Spec(view.sizes, view.array_dtype) for view in results),
        )

    def work(self) -> int:
        shapes = [shape_at(formulas[: len(view.sizes)], self.bounds) for view, formulas in self.views]
        return cost.work_of(self.form.example.signature, shapes)

    def identity(self) -> str | None:
        example = self.form.example
        if not example.is_portable:
            return None
        described = (example.identity, example.sized.pattern.description[2:])  # type: ignore[index]
        return digest_of((described, self.form[1:], self.ranges))

    def lower(self, op: Context, arrays: list[Any], numbers: list[Any]) -> list[Array]:
        form, exact, count = self.form, self.form.example.signature, len(self.form.example.operands)
        symbols, bounds = self._variables(arrays.pop())
        views = [
            SizedView(view, shape_at(formulas, symbols), self._offset(index, numbers))
            for index, (view, formulas) in enumerate(self.views)
        ]
        storages = [self._storage(index, symbols, [*arrays, *[None] * len(exact.fresh)]) for index in range(len(views))]
        for storage in filter(None, storages):
            bounds.prefer(storage.axes)
        operands = {
            index: Padded.plain(arrays[index])
            if self.is_plain[index]
            else padded_views.read(bounds, views[index], storages[index])
            for index in form.example.reads
        }
        targets = [*exact.written, *range(count, len(views))]
        results = self._compute(op, bounds, symbols, operands, numbers, views, targets)
        latest = {}
        for index, result in zip(targets, results):
            owner = form.aliases[index] if index < count else index
            if self.is_plain[index]:
                latest[index] = result
            else:
                latest[owner] = padded_views.write(bounds, views[index], latest.get(owner, storages[index]), result)
        return [latest[i if i >= count or self.is_plain[i] else form.aliases[i]].array for i in targets]

    def _variables(self, vector: Array) -> tuple[list[Any], Bounds]:
        names = {variable: expressions.name_of(variable) for variable in self.used}
        ranges = {name: self.ranges[variable] for variable, name in names.items()}
        scope = _scope(tuple(ranges.items()))
        symbols = [
            jax.export.symbolic_shape(names[v], scope=scope)[0] if v in names else None for v in range(len(self.ranges))
        ]
        scalars = {name: jax.lax.index_in_dim(vector, variable, keepdims=False) for variable, name in names.items()}
        return symbols, Bounds(ranges, scalars)

    def _offset(self, index: int, numbers: Sequence[Any]) -> Any:
        if index >= len(self.form.offsets):
            return 0
        offset, slot = self.form.offsets[index], self.form.example.operands[index].offset_slot
        return numbers[slot] if offset is None and slot is not None else offset

    def _storage(self, index: int, symbols: Sequence[Any], arrays: Sequence[Any]) -> Any:
        if self.is_plain[index]:
            return None
        view, storage = self._outer_view(index), self.form.storages[index]
        array = jax.lax.full(view.sizes, 0, view.array_dtype) if arrays[index] is None else arrays[index]
        true = view.sizes if storage is None else shape_at(storage.shape, symbols)
        return Padded(array, tuple(axis_of([Factor(*pair)]) for pair in zip(true, view.sizes)))

    def _compute(
        self,
        op: Context,
        bounds: Bounds,
        symbols: Sequence[Any],
        operands: dict[int, Padded],
        numbers: Sequence[Any],
        views: Sequence[SizedView],
        targets: Sequence[int],
    ) -> list[Padded]:
        example = self.form.example
        shapes = iter([views[index].sizes for index in targets])
        signature = replace(
            example.signature,
            template=_template_with(example, shape_at(self.form.sizes, symbols)),
            results=tuple(spec and Spec(next(shapes), spec.dtype) for spec in example.signature.results),
        )
        written = [views[index].example.array_dtype for index in example.written]
        traced = {place: number for place, number in enumerate(numbers) if isinstance(number, Array)}

        def compute(given: dict[int, Array], scalars: dict[int, Array]) -> Any:
            arrays = list(map(given.get, range(len(example.operands))))
            every = [scalars.get(place, number) for place, number in enumerate(numbers)]
            return tracing.lower(signature, written, str(example), arrays, every, self._restate)

        specs = {index: jax.ShapeDtypeStruct(views[index].sizes, x.dtype) for index, x in operands.items()}
        token = sizes.upper_bound.set(bounds.upper)
        try:
            jaxpr, computed = jax.make_jaxpr(compute, return_shape=True)(specs, traced)
        finally:
            sizes.upper_bound.reset(token)
        for x in operands.values():
            bounds.prefer(x.axes)
        for found, stated in _restated(jaxpr):
            bounds.prefer_like(found, stated)
        given = [*(operands[index] for index in sorted(operands)), *(Padded.plain(traced[p]) for p in sorted(traced))]
        values = evaluate(bounds, jaxpr, given)
        op.checks += computed.checks
        op.codes += [code.array for code in values[len(computed.results) :]]
        return values[: len(computed.results)]

    def _restate(self, result: Array, spec: Spec) -> Array:
        """The lowering gives a size as an expression, where the graph has a variable."""
        if result.ndim != len(spec.shape):
            return result
        conditions = [f"{found} == {wanted}" for found, wanted in zip(result.shape, spec.shape) if found != wanted]
        self.conditions += [each for each in conditions if each not in self.conditions]
        return sizes.from_bounds(result, spec.shape)


def _template_with(plan: OpPlan, sizes: Sequence[Any]) -> tuple[Any, ...]:
    """Return the op's arguments for these sizes."""
    given = iter(sizes[sum(len(view.numbers) for view in plan.views) :])

    def restate(leaf: Any) -> Any:
        if type(leaf) is tuple:
            return tuple(map(restate, leaf))
        return Constant(next(given)) if patterns.is_size(leaf) else leaf

    positions = plan.signature.operator.size_positions
    return tuple(restate(each) if place in positions else each for place, each in enumerate(plan.signature.template))


def _restated(jaxpr: Any) -> list[tuple[Any, Any]]:
    equations = [equation for equation in jaxpr.eqns if equation.primitive is sizes.from_bounds_p]
    return [pair for each in equations for pair in zip(each.invars[0].aval.shape, each.outvars[0].aval.shape)]


_scopes: "weakref.WeakValueDictionary[Any, Any]" = weakref.WeakValueDictionary()


def _scope(ranges: tuple[tuple[str, Range], ...]) -> Any:
    """Ops that share one also share what JAX has traced of `jax.numpy`."""
    constraints = [text for name, each in ranges for text in (f"{name} >= {each.low}", f"{name} <= {each.high}")]
    return _scopes.get(ranges) or _scopes.setdefault(ranges, jax.export.SymbolicScope(constraints))
