"""Traces a graph with JAX, and follows which results depend on which run-time checks.

A failed check (an index out of range, say) is only found after the program ran. So the program itself
leaves out each write in place that depends on one, and notes which new tensors will have to be poisoned.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._ir.arguments import Constant, Number, Operand, leaves, map_leaves
from torch_pjrt._ir.graph import BACKWARD, UPDATE, Graph, Statement
from torch_pjrt._ir.plans import Constraint, Fence, ForeachPlan, OpPlan, Plan
from torch_pjrt._ir.signatures import Signature
from torch_pjrt._lowering import dtypes, steering
from torch_pjrt._lowering.context import PASSED, Check, Context, Spec
from torch_pjrt._lowering.linalg.narrow import Narrow, widened_from
from torch_pjrt._passes import narrow_weights
from torch_pjrt._programs import strided
from torch_pjrt._runtime import client, source

Checks = frozenset[int]
NO_CHECKS: Checks = frozenset()
EARLIER = -1  # stands for all the checks of earlier programs


@dataclass(slots=True)
class Cell:
    """A storage during tracing."""

    array: Array | None = None
    depends_on: Checks = NO_CHECKS
    is_intact: bool = True  # whether it is still worth reading if one of those fails
    is_zeros: bool = False  # whether `zero_` was the last to write it, and all of it
    origin: int | None = None  # the input that it is, or that it overwrites
    # Writes that follow each other under the same checks need only one choice between old and new.
    undo: tuple[Checks, Array] | None = None


@dataclass
class Tracing:
    earlier_passed: Any = True
    has_forward_pass: bool = True  # if not, what a fence keeps apart is among the inputs
    guarded_inputs: Collection[int] = ()  # their writes are made only if every earlier check has passed, as an update's
    checks: list[tuple[int, str, Check]] = field(default_factory=list)  # with their nodes' positions and names
    codes: list[Any] = field(default_factory=list)
    exchange: Any = None  # it sees each node first, and traces those that are collectives: see joint.py
    _verdicts: dict[Checks, Array] = field(default_factory=dict)
    _position: int = 0

    def run(
        self, graph: Graph, inputs: Sequence[Cell], numbers: Sequence[Any], line_of: Callable[[int], source.Line]
    ) -> dict[int, Cell]:
        """Return every value, by its source."""
        values = {~index: cell for index, cell in enumerate(inputs)}
        statements = list(graph.statements())
        scopes: dict[source.Line, str] = {}
        narrow = narrow_weights.found_in(graph, numbers)
        read_into: dict[int, list[Cell]] = {}  # for each input, the results of its last reader in the backward pass
        for plan, sources, phase, self._position, outputs, indices in statements:
            if type(plan) is Fence:
                _fence(statements, self._position, graph.outputs, values, self.has_forward_pass)
                continue
            if self.exchange is not None and self.exchange(statements[self._position], values):
                continue
            # A written value gets a new cell. Others stay as they are, so what is settled in them is settled once.
            shared = {s: values[s] for s in sources} | {sources[i]: replace(values[sources[i]]) for i in plan.written}
            cells = [shared[s] for s in sources]
            is_guarded = phase == UPDATE or any(cells[i].origin in self.guarded_inputs for i in plan.written)
            guards = frozenset(range(EARLIER, len(self.checks))) if is_guarded else NO_CHECKS
            if (line := line_of(self._position)) not in scopes:
                scopes[line] = os.path.basename(source.describe(line))
            with jax.named_scope(scopes[line]):  # for XLA's profile
                for position in plan.written if phase == UPDATE else ():
                    _order_after(read_into.pop(sources[position], []), cells[position])
                fresh = self._apply(plan, cells, [numbers[index] for index in indices], guards)
            if phase == BACKWARD:
                read_into.update((each, fresh) for each in sources if each < 0)
            values.update(zip(outputs, [*(cells[position] for position in plan.written), *fresh]))
            if outputs and outputs[0] in narrow:
                _note_narrow(values[outputs[0]], narrow[outputs[0]], values)
        return values

    def final(self, cell: Cell) -> Array | None:
        """Return the cell's array, without the writes that depend on a failure."""
        if cell.undo is not None:
            (checks, old), cell.undo = cell.undo, None
            cell.array = lax.select(self.passed(checks), cell.array, old)  # type: ignore[arg-type]
        return cell.array

    def passed(self, checks: Checks) -> Array:
        if checks not in self._verdicts:
            codes = [self.codes[index] for index in sorted(checks - {EARLIER})]
            verdict = jnp.asarray(self.earlier_passed if EARLIER in checks else True)
            self._verdicts[checks] = verdict & jnp.all(jnp.stack(codes) == PASSED) if codes else verdict
        return self._verdicts[checks]

    def _apply(self, plan: Plan, cells: Sequence[Cell], numbers: Sequence[Any], guards: Checks) -> list[Cell]:
        """Update the written cells, and return the new ones."""
        if isinstance(plan, OpPlan):
            return self._apply_op(plan, cells, numbers, guards)
        if isinstance(plan, ForeachPlan):
            return [
                cell
                for each, operands, slots in plan.elements
                for cell in self._apply(each, [cells[i] for i in operands], [numbers[i] for i in slots], guards)
            ]
        if isinstance(plan, Constraint):
            array, wanted = self.final(cells[0]), plan.type
            if array is None:
                array = lax.full(wanted.shape, np.zeros((), wanted.dtype))
            array = strided.reinterpret(array, wanted.dtype).reshape(wanted.shape)
            cells[0].array = lax.with_sharding_constraint(array, wanted.sharding)
        return []

    def _apply_op(self, plan: OpPlan, cells: Sequence[Cell], numbers: Sequence[Any], guards: Checks) -> list[Cell]:
        offsets = [0 if o.offset_slot is None else numbers[o.offset_slot] for o in plan.operands]
        read = [(cells[index], cells[index].depends_on) for index in plan.reads]

        def checks_for(target: Cell | None, own: Checks) -> Checks:
            return guards.union(own, *(checks for cell, checks in read if cell is not target))

        targets = [cells[position] for position in plan.written]
        for cell in cells:
            is_rewritten = any(cell is target for target in targets) and not (plan.has_checks or plan.holds_back)
            if cell.undo is not None and not (is_rewritten and cell.undo[0] == checks_for(cell, NO_CHECKS)):
                self.final(cell)
        arrays: list[Array | None] = [None] * len(cells)
        for index in plan.reads:
            arrays[index] = strided.read(plan.operands[index].view, cells[index].array, offsets[index])
        earlier = NO_CHECKS.union(*(checks_for(cell, NO_CHECKS) for cell in targets))
        may_write = self.passed(earlier) if plan.holds_back else None
        computed = _jitted(plan)(*_arguments(plan, arrays, numbers), may_write)
        own = self.add_checks(plan.name, computed.checks, computed.codes)

        for position, result in zip(plan.written, computed.results):
            cell, view, offset = cells[position], plan.operands[position].view, offsets[position]
            checks = earlier | own if plan.holds_back else checks_for(cell, own)
            if not checks:
                if view.is_whole and not any(other is cell for other, _ in read):
                    cell.depends_on, cell.is_intact = NO_CHECKS, True
            elif not cell.is_intact or cell.array is None:
                cell.is_intact = False
            elif plan.holds_back:
                pass
            elif view.is_whole and cell.array.dtype == result.dtype and (cell.undo is None or cell.undo[0] == checks):
                cell.undo = cell.undo or (checks, cell.array)
            else:
                result = lax.select(self.passed(checks), result, strided.read(view, self.final(cell), offset))
            cell.array = strided.write(view, cell.array, result, offset, cell.is_zeros)
            cell.is_zeros = plan.name == "aten::zero_" and view.is_whole and not checks
            cell.depends_on |= checks

        checks = checks_for(None, own)
        fresh = zip(plan.signature.fresh, computed.results[len(plan.written) :])
        return [Cell(strided.write(view, None, result), checks, is_intact=not checks) for view, result in fresh]

    def add_checks(self, name: str, checks: Iterable[Check], codes: Iterable[Array]) -> Checks:
        first = len(self.checks)
        self.checks += [(self._position, name, check) for check in checks]
        self.codes += codes
        return frozenset(range(first, len(self.checks)))


def _note_narrow(wide: Cell, narrow: Narrow, values: dict[int, Cell]) -> None:
    def array_of(part: narrow_weights.Part) -> Array:
        return strided.reinterpret(values[part.source].array, dtypes.to_numpy(part.dtype))  # type: ignore[arg-type]

    cells = [values[part.source] for part in jax.tree.leaves(narrow)]
    if wide.array is not None and all(cell.array is not None and cell.undo is None for cell in (wide, *cells)):
        wide.array = widened_from(wide.array, jax.tree.map(array_of, narrow))


def _order_after(results: Sequence[Cell], weight: Cell) -> None:
    if weight.array is not None:
        weight.array = steering.after_readers([cell.array for cell in results if cell.array is not None], weight.array)


def _fence(
    statements: Sequence[Statement], position: int, kept: Sequence[int], values: dict[int, Cell], spares_inputs: bool
) -> None:
    """Make what the next stretch reads depend on what the last one leaves behind."""
    fences = [-1, *(statement.position for statement in statements if type(statement.plan) is Fence), len(statements)]
    start, end = fences[fences.index(position) - 1] + 1, fences[fences.index(position) + 1]
    needed = {*kept, *(source for statement in statements[position:] for source in statement.sources)}
    made = [
        values[output] for statement in statements[start:position] for output in statement.outputs if output in needed
    ]
    sources = {s for statement in statements[position:end] for s in statement.sources if s >= 0 or not spares_inputs}
    read = [values[s] for s in sorted(sources & values.keys()) if values[s].array is not None]
    earlier: list[Any] = [cell.array for cell in made if cell.array is not None]
    arrays: list[Any] = [cell.array for cell in read]
    for cell, array in zip(read, steering.after(earlier, arrays)):
        cell.array = array


def try_out(plan: OpPlan, numbers: Sequence[Any]) -> bool:
    """Trace the lowering, so that one that cannot serve a call says so at the call. Return whether it has checks."""
    arrays = [
        jax.ShapeDtypeStruct(o.view.sizes, o.view.array_dtype) if o.index in plan.reads else None for o in plan.operands
    ]
    with client.numerics():
        traced = _jitted(plan).trace(*_arguments(plan, arrays, numbers), np.True_ if plan.holds_back else None)
    client.platform().review(traced.jaxpr.jaxpr)
    return bool(traced.out_info.checks)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Computed:
    results: list[Array]
    codes: list[Array]
    checks: tuple[Check, ...] = field(metadata={"static": True})


def _jitted(plan: OpPlan) -> Any:
    """As a jitted function, a lowering is traced and lowered once, however many layers repeat it."""
    if not plan.traces:
        signature, name, shown = plan.signature, plan.name, str(plan)
        written = [plan.operands[position].view.array_dtype for position in plan.written]

        def compute(
            constants: Sequence[tuple[int, Constant]], arrays: list[Array], scalars: list[Any], may_write: Array | None
        ) -> Computed:
            given = dict(constants)
            numbers = [given[index].value if index in given else each for index, each in enumerate(scalars)]
            return lower(signature, written, shown, arrays, numbers, may_write=may_write)

        compute.__name__ = re.sub(r"\W", "_", name.removeprefix("aten::"))
        plan.traces.append(jax.jit(compute, static_argnums=0))
    return plan.traces[0]


@np.errstate(over="ignore")
def _arguments(plan: OpPlan, arrays: Sequence[Any], numbers: Sequence[Any]) -> tuple[Any, ...]:
    """Return the jitted function's arguments: the numbers that are compiled in, the arrays, and the others."""
    offset_slots = {operand.offset_slot for operand in plan.operands}
    constants, scalars = [], list[Any]()
    for index, (slot, number) in enumerate(zip(plan.slots, numbers)):
        is_known = isinstance(number, int | float | complex)
        is_constant = is_known and index in plan.signature.constant_slots
        if is_constant:
            constants.append((index, Constant(number)))
        if is_constant or index in offset_slots:
            scalars.append(None)
        else:
            scalars.append(np.asarray(number).astype(slot.dtype) if is_known else number.astype(slot.dtype))
    return tuple(constants), arrays, scalars


def lower(
    signature: Signature,
    written: Sequence[np.dtype],
    shown: str,
    arrays: Sequence[Any],
    scalars: Sequence[Any],
    restate: Callable[[Array, Spec], Array] = lambda result, _: result,
    may_write: Array | None = None,
) -> Computed:
    """Call an op's lowering, and check its results."""

    def fill(leaf: Operand | Number | Constant) -> Any:
        if isinstance(leaf, Operand):
            return arrays[leaf.index]
        return scalars[leaf.slot] if isinstance(leaf, Number) else leaf.value

    stream = tuple(scalars[-2:]) if signature.draws else None
    op = Context(signature.results, signature.promoted, signature.precision, stream, may_write=may_write)
    returned = signature.lowering.function(op, *map_leaves(fill, signature.template[: signature.inputs]))
    results = list(leaves(returned)) if isinstance(returned, list | tuple) else [returned]
    specs = signature.results
    if len(results) != len(specs):
        raise TypeError(f"the lowering of {shown} gave {len(results)} results, but torch gives {len(specs)}")
    results = [r if r is None or spec is None else restate(r, spec) for r, spec in zip(results, specs)]
    for index, (result, spec) in enumerate(zip(results, specs)):
        found = None if result is None else Spec(result.shape, result.dtype)
        if spec is not None and found != spec:
            raise TypeError(f"the lowering of {shown} gave {found} as result {index}, but torch gives {spec}")
    results = [result for result, spec in zip(results, specs) if spec is not None]
    results[: len(written)] = map(dtypes.convert, results, written)
    return Computed(results, op.codes, tuple(op.checks))
