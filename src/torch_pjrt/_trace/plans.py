"""The two kinds of plan: one lowered op, and a foreach op made of one for each list element."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering import dtypes
from torch_pjrt._lowering.context import Check, Op, Spec
from torch_pjrt._lowering.table import Lowering
from torch_pjrt._runtime import client
from torch_pjrt._trace.calls import Constant, Number, Operand, leaves, map_leaves
from torch_pjrt._trace.evaluation import Cell, Evaluation, Plan, Slot
from torch_pjrt._trace.operators import Operator
from torch_pjrt._trace.views import View


@dataclass(frozen=True)
class Signature:
    """All that tells one op's plan from another's."""

    operator: Operator
    lowering: Lowering
    device: int
    template: tuple[Any, ...]  # the op's arguments, with stand-ins for operands and numbers
    inputs: int  # how many of those the lowering takes: it is not given out= arguments
    slots: tuple[Slot, ...]
    constant_slots: tuple[int, ...]  # numbers that the lowering gets as such while they do not vary
    written: tuple[int, ...]
    overwritten: tuple[int, ...]  # written operands whose old values do not matter
    fresh: tuple[View, ...]
    results: tuple[Spec | None, ...]  # what the lowering returns: the written, then the fresh
    promoted: np.dtype | None
    precision: lax.Precision
    draws: int


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Computed:
    results: list[Array]
    codes: list[Array]
    checks: tuple[Check, ...] = field(metadata={"static": True})


class OpPlan(Plan):
    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.name, self.device = signature.lowering.label or signature.operator.name, signature.device
        self.slots, self.written, self.draws = signature.slots, signature.written, signature.draws
        self.outputs = len(signature.written) + len(signature.fresh)
        self.operands: list[Operand] = [leaf for leaf in leaves(signature.template) if isinstance(leaf, Operand)]
        self.fingerprint = hash((self.name, signature.template, signature.results))
        self._offset_slots = {operand.offset_slot for operand in self.operands}

        def compute(*arguments: Any) -> _Computed:
            return self._lower(*arguments)

        # As a jitted function it is traced and lowered once, however many layers repeat it.
        compute.__name__ = re.sub(r"\W", "_", self.name.removeprefix("aten::"))
        self._compute = jax.jit(compute, static_argnums=0)

    def __str__(self) -> str:
        def show(value: Any) -> str:
            if isinstance(value, tuple):
                return f"[{', '.join(map(show, value))}]"
            return (
                str(value.view)
                if isinstance(value, Operand)
                else "number"
                if isinstance(value, Number)
                else repr(value)
            )

        return f"{self.name}({', '.join(map(show, self.signature.template))})"

    def try_out(self, numbers: Sequence[Any]) -> None:
        """Trace the lowering, so that one that cannot serve this call says so at the call site."""
        arrays = [
            None if o.index in self.signature.overwritten else jax.ShapeDtypeStruct(o.view.sizes, o.view.array_dtype)
            for o in self.operands
        ]
        with client.numerics():
            self.has_checks = bool(self._compute.trace(*self._split(arrays, numbers)).out_info.checks)

    def apply(self, evaluation: Evaluation, cells: Sequence[Cell], numbers: Sequence[Any]) -> list[Cell]:
        offsets = [0 if o.offset_slot is None else numbers[o.offset_slot] for o in self.operands]
        read = [o for o in self.operands if o.index not in self.signature.overwritten]
        arrays: list[Array | None] = [None] * len(cells)
        for operand in read:
            arrays[operand.index] = operand.view.read(cells[operand.index].array, offsets[operand.index])
        computed = self._compute(*self._split(arrays, numbers))
        results = computed.results
        own_doubts = evaluation.add_checks(self.name, computed.checks, computed.codes)
        sources = [(cells[operand.index], cells[operand.index].doubts) for operand in read]

        for position, result in zip(self.written, results):
            cell, view, offset = cells[position], self.operands[position].view, offsets[position]
            doubts = own_doubts.union(*(doubts for source, doubts in sources if source is not cell))
            if view.is_whole and not doubts and not any(source is cell for source, _ in sources):
                cell.doubts, cell.intact = doubts, True
            elif doubts and cell.intact and cell.array is not None:
                result = lax.select(evaluation.all_passed(doubts), result, view.read(cell.array, offset))
            elif doubts:
                cell.intact = False
            cell.array = view.write(cell.array, result, offset)
            cell.doubts |= doubts

        doubts = own_doubts.union(*(doubts for _, doubts in sources))
        fresh = zip(self.signature.fresh, results[len(self.written) :])
        return [Cell(view.write(None, result), doubts, intact=not doubts) for view, result in fresh]

    def _split(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> tuple[Any, ...]:
        """The jitted function's arguments: the numbers that are compiled in, the arrays, the other numbers."""
        constants, scalars = [], list[Any]()
        for index, (slot, number) in enumerate(zip(self.slots, numbers)):
            is_known = isinstance(number, int | float | complex)
            is_constant = is_known and index in self.signature.constant_slots
            if is_constant:
                constants.append((index, Constant(number)))
            if is_constant or index in self._offset_slots:
                scalars.append(None)
            else:
                scalars.append(np.asarray(number).astype(slot.dtype) if is_known else number.astype(slot.dtype))
        return tuple(constants), arrays, scalars

    def _lower(self, constants: tuple[tuple[int, Constant], ...], arrays: list[Array], scalars: list[Any]) -> _Computed:
        signature = self.signature
        scalars = list(scalars)
        for index, constant in constants:
            scalars[index] = constant.value

        def fill(leaf: Operand | Number | Constant) -> Any:
            if isinstance(leaf, Operand):
                return arrays[leaf.index]
            return scalars[leaf.slot] if isinstance(leaf, Number) else leaf.value

        stream = tuple(scalars[-2:]) if self.draws else None
        op = Op(signature.results, signature.promoted, signature.precision, client.platform(), stream)
        returned = signature.lowering.function(op, *map_leaves(fill, signature.template[: signature.inputs]))
        results = self._validated(list(leaves(returned)) if isinstance(returned, list | tuple) else [returned])
        for index, position in enumerate(self.written):
            results[index] = dtypes.convert(results[index], self.operands[position].view.array_dtype)
        return _Computed(results, op.codes, tuple(op.checks))

    def _validated(self, results: list[Any]) -> list[Array]:
        specs = self.signature.results
        if len(results) != len(specs):
            raise TypeError(f"the lowering of {self} gave {len(results)} results, but torch gives {len(specs)}")
        for index, (result, spec) in enumerate(zip(results, specs)):
            found = None if result is None else Spec(result.shape, result.dtype)
            if spec is not None and found != spec:
                raise TypeError(f"the lowering of {self} gave {found} as result {index}, but torch gives {spec}")
        return [result for result, spec in zip(results, specs) if spec is not None]


@dataclass(frozen=True)
class Element:
    """One list element's plan, and where its operands and numbers are among the whole call's."""

    plan: OpPlan
    operands: tuple[int, ...]
    slots: tuple[int, ...]


class ForeachPlan(Plan):
    def __init__(self, elements: tuple[Element, ...], slots: tuple[Slot, ...]) -> None:
        self.elements, self.slots = elements, slots
        self.name, self.device = elements[0].plan.name, elements[0].plan.device
        self.written = tuple(element.operands[i] for element in elements for i in element.plan.written)
        self.outputs = sum(element.plan.outputs for element in elements)
        self.fingerprint = hash(tuple(element.plan.fingerprint for element in elements))
        self.has_checks = any(element.plan.has_checks for element in elements)

    def __str__(self) -> str:
        return f"{self.name}({len(self.elements)} tensors)"

    def apply(self, evaluation: Evaluation, cells: Sequence[Cell], numbers: Sequence[Any]) -> list[Cell]:
        return [
            cell
            for element in self.elements
            for cell in element.plan.apply(
                evaluation, [cells[i] for i in element.operands], [numbers[i] for i in element.slots]
            )
        ]
