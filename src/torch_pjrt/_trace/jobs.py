"""A job is a stretch of tape that was cut off, with the values that it reads and will fill."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch_pjrt._runtime.options import Options
from torch_pjrt._runtime.source import Line
from torch_pjrt._trace.evaluation import Node
from torch_pjrt._trace.values import Kind, Value


class Key(NamedTuple):
    """Jobs with equal keys can share a program."""

    nodes: tuple[Node, ...]
    kinds: tuple[Kind, ...]
    outputs: tuple[int, ...]
    options: Options


@dataclass(eq=False)
class Job:
    device: int
    nodes: tuple[Node, ...]
    numbers: list[Any]
    lines: list[Line]
    inputs: list[Value]
    spent: frozenset[int]  # the inputs that nothing will read after this job
    outputs: dict[int, Value]  # by the number of the node output, in ascending order
    options: Options
    name: str | None = None  # of the compile region that it was recorded in
    is_part: bool = False  # of a job that was split
    must_replay: bool = False
    varying: frozenset[int] = frozenset()  # numbers that are already known to change

    def key(self) -> Key:
        return Key(self.nodes, tuple([value.kind for value in self.inputs]), tuple(self.outputs), self.options)

    def split(self, boundaries: Sequence[int]) -> list["Job"]:
        """Jobs that do the same when run in order. A new one starts at each of `boundaries`."""
        first_output = [0, *itertools.accumulate(plan.outputs for plan, _ in self.nodes)]
        first_number = [0, *itertools.accumulate(len(plan.slots) for plan, _ in self.nodes)]
        last_use = {source: position for position, (_, sources) in enumerate(self.nodes) for source in sources}
        values = {~index: value for index, value in enumerate(self.inputs)} | self.outputs
        kept = {*self.outputs, *(~index for index in range(len(self.inputs)) if index not in self.spent)}
        parts = []
        for start, end in itertools.pairwise([0, *boundaries, len(self.nodes)]):
            base = first_output[start]
            taken: dict[int, int] = {}
            nodes = tuple(
                (plan, tuple(s - base if s >= base else taken.setdefault(s, ~len(taken)) for s in sources))
                for plan, sources in self.nodes[start:end]
            )
            made = [s for s in range(base, first_output[end]) if s in kept or last_use.get(s, -1) >= end]
            parts.append(
                Job(
                    self.device,
                    nodes,
                    self.numbers[first_number[start] : first_number[end]],
                    self.lines[start:end],
                    [values[source] for source in taken],
                    frozenset(i for i, source in enumerate(taken) if source not in kept and last_use[source] < end),
                    {source - base: values.setdefault(source, Value()) for source in made},
                    self.options,
                    self.name,
                    is_part=True,
                )
            )
        return parts
