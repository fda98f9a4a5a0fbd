"""One program for a graph with collectives, which a device of each rank runs."""

from collections.abc import Callable, Sequence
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
from torch_pjrt._passes import collectives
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
        tracing.exchange = _Exchanges(tracing, self._groups, collectives.waits_of(self.graph))
        return super()._evaluate(tracing, arguments, line_of)


def dealt_out(plan: Collective, flat: Array) -> list[Array]:
    """Return an array for each of the plan's targets."""
    parts = jnp.split(flat, np.cumsum([view.numel for view in plan.targets])[:-1])
    return [part.reshape(view.memory_shape) for part, view in zip(parts, plan.targets)]


class _Exchanges:
    """Traces the collectives of one program."""

    def __init__(self, tracing: Tracing, groups: dict[Any, Groups], waits: dict[int, collectives.Wait]) -> None:
        self._tracing, self._groups, self._waits = tracing, groups, waits
        self._results: dict[int, Array] = {}
        self._told: dict[Any, tuple[Checks, Checks]] = {}  # for each group: checks, and those that stand for them there

    def __call__(self, statement: Statement, values: dict[int, Cell]) -> list[Cell]:
        plan, (source, *targets), wait = statement.plan, statement.sources, self._waits[statement.position]
        assert isinstance(plan, Collective)
        operand = strided.read(plan.source, self._tracing.final(values[source])).ravel()
        earlier = [
            None if wait.collective is None else self._results[wait.collective],
            None if wait.source is None else values[wait.source].array,
        ]
        if arrays := [array for array in earlier if array is not None]:
            (operand,) = steering.after(arrays, [operand])
        flat = self._results[statement.position] = plan.function(self._groups[plan.group], operand, plan.option)
        checks = self._shared(plan, values[source].depends_on)
        return [
            Cell(array, checks, is_intact=not checks, origin=values[target].origin)
            for array, target in zip(dealt_out(plan, flat), targets)
        ]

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
