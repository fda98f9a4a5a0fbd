"""The node that gives a storage a sharding, and which sharding each value on a tape has to have."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from torch_pjrt._trace import views
from torch_pjrt._trace.evaluation import Cell, Evaluation, Node, Plan
from torch_pjrt._trace.values import Kind, Value


class Constraint(Plan):
    """Leaves a storage's bytes as they are, and gives its array this kind."""

    name, slots, written, outputs = "mark_sharding", (), (0,), 1

    def __init__(self, device: int, kind: Kind) -> None:
        self.device, self.kind = device, kind
        self.fingerprint = hash((kind.shape, kind.dtype, kind.sharding))

    def __str__(self) -> str:
        return f"{self.name}({self.kind})"

    def apply(self, evaluation: Evaluation, cells: Sequence[Cell], numbers: Sequence[Any]) -> list[Cell]:
        (cell,), kind = cells, self.kind
        if cell.array is None:
            array = lax.full(kind.shape, np.zeros((), kind.dtype))
        else:
            array = views.reinterpret(cell.array, kind.dtype).reshape(kind.shape)
        cell.array = lax.with_sharding_constraint(array, kind.sharding)
        return []


constraint = functools.lru_cache(maxsize=4096)(Constraint)


def kinds_by_source(nodes: Sequence[Node], inputs: Sequence[Value]) -> dict[int, Kind]:
    """The values whose sharding is settled: inputs on a mesh, constrained values, and in-place updates of either."""
    kinds = {~index: value.kind for index, value in enumerate(inputs) if value.kind.on_mesh}
    first = 0
    for plan, sources in nodes:
        if type(plan) is Constraint:
            kinds[first] = plan.kind
        else:
            for output, position in enumerate(plan.written, first):
                if sources[position] in kinds:
                    kinds[output] = kinds[sources[position]]
        first += plan.outputs
    return kinds
