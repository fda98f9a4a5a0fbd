"""One program for a graph with collectives, which a device of each rank runs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch.distributed as dist
from jax import Array

from torch_pjrt._ir.collectives import Collective
from torch_pjrt._ir.graph import Key, Statement
from torch_pjrt._lowering import steering
from torch_pjrt._lowering.context import PASSED, Check
from torch_pjrt._lowering.replicas import Groups
from torch_pjrt._passes.collectives import Wait, waits_of
from torch_pjrt._programs import strided
from torch_pjrt._programs.programs import Program
from torch_pjrt._programs.tracing import EARLIER, NO_CHECKS, Cell, Checks, Tracing
from torch_pjrt._runtime.source import Line


class JointProgram(Program):
    def __init__(self, devices: Sequence[Any], groups: dict[Any, Groups], key: Key, *others: Any) -> None:
        """`groups` says which of the devices' replicas each of the graph's groups of ranks stands for."""
        self.replicas, self._groups = devices, groups
        super().__init__(key, *others)

    def _evaluate(self, tracing: Tracing, arguments: Sequence[Array], line_of: Callable[[int], Line]) -> list[Cell]:
        tracing.exchange = _Exchanges(tracing, self._groups, waits_of(self.graph))
        return super()._evaluate(tracing, arguments, line_of)


class _Exchanges:
    """Traces the collectives of one program."""

    def __init__(self, tracing: Tracing, groups: dict[Any, Groups], waits: dict[int, list[Wait]]) -> None:
        self._tracing, self._groups, self._waits = tracing, groups, waits
        self._results: dict[int, Array] = {}
        self._plain: dict[int, Cell] = {}  # the values that are now read after a wait, as they were
        self._told: dict[Any, tuple[Checks, Checks]] = {}  # for each group: checks, and those that stand for them there

    def __call__(self, statement: Statement, values: dict[int, Cell]) -> bool:
        """Return whether the statement is a collective, whose results are then among the values."""
        for wait in self._waits.get(statement.position, ()):
            self._begin(wait, values, steering.last_read_after if statement.plan.is_collective else steering.after)
        if not isinstance(plan := statement.plan, Collective):
            return False
        source, *targets = map(values.__getitem__, statement.sources)
        operand = strided.read(plan.source, self._tracing.final(source)).ravel()
        flat = self._results[statement.position] = plan.function(self._groups[plan.group], operand, plan.option)
        parts = jnp.split(flat, np.cumsum([view.numel for view in plan.targets])[:-1])
        checks = self._shared(plan, source.depends_on)
        for output, part, view, old in zip(statement.outputs, parts, plan.targets, targets):
            values[output] = Cell(part.reshape(view.sizes or (1,)), checks, is_intact=not checks, origin=old.origin)
        values.update(self._plain)
        self._plain.clear()
        return True

    def _begin(self, wait: Wait, values: dict[int, Cell], after: Callable[..., Sequence[Array]]) -> None:
        earlier: list[Any] = [
            self._results[wait.collective],
            None if wait.result is None else values[wait.result].array,
        ]
        arrays = {
            source: array for source in wait.sources if (array := self._tracing.final(values[source])) is not None
        }
        later = after([each for each in earlier if each is not None], list(arrays.values()))
        for source, array in zip(arrays, later):
            self._plain.setdefault(source, values[source])
            values[source] = replace(values[source], array=array)

    def _shared(self, plan: Collective, checks: Checks) -> Checks:
        """Return the checks that a result depends on: those of its operand, on every rank."""
        told, theirs = self._told.get(plan.group, (NO_CHECKS, NO_CHECKS))
        if not (own := checks - {EARLIER}):  # the host settles earlier programs' before the ranks agree
            return checks
        if not own <= told:
            failed = self._groups[plan.group].gathered(~self._tracing.passed(own)[None] * np.uint32(1))
            code = jnp.where(failed.any(), jnp.argmax(failed).astype(np.int64), PASSED)
            check = Check(dist.DistBackendError, "Rank {} has no input for it, as an index is out of range or the like")
            theirs |= self._tracing.add_checks(plan.name, [check], [code])
            self._told[plan.group] = told | own | theirs, theirs
        return checks | theirs
