"""A job is a graph with its numbers, the values that it reads, and those that it will fill."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch_pjrt._execute.values import Value
from torch_pjrt._graph.array_types import ArrayType, InputTypes
from torch_pjrt._graph.formulas import Shape, shape_at
from torch_pjrt._graph.graph import Graph
from torch_pjrt._passes.differences import Key
from torch_pjrt._passes.families import Bucket
from torch_pjrt._passes.numbers import picker
from torch_pjrt._passes.parts import Part
from torch_pjrt._runtime.options import Options
from torch_pjrt._runtime.source import Line
from torch_pjrt._shim import native

_type_of = operator.attrgetter("type")


@dataclass(eq=False, slots=True)
class Padding:
    """What a padded job shares with its parts."""

    bucket: Bucket
    variables: tuple[int, ...]
    exact_graph: Graph
    misfits: list[int]  # the inputs that are yet to be padded to the bucket's bounds
    is_given_up: bool = False
    output_types: dict[tuple[ArrayType, Shape], ArrayType] = field(default_factory=dict)

    def mark_outputs(self, job: "Job") -> None:
        """Give each that is padded its true sizes."""
        for place, shape in job.graph.padded_outputs:
            value = job.outputs[place]
            if (known := self.output_types.get((value.type, shape))) is None:
                known = self.output_types[value.type, shape] = value.type.holding(shape_at(shape, self.variables))
            value.type = known


@dataclass(eq=False, slots=True)
class Job:
    """It counts as a reader of its inputs until it is launched, split or given up."""

    device: int
    graph: Graph
    numbers: Sequence[Any]
    inputs: Sequence[Value]
    spent: frozenset[int]  # the inputs that nothing will read after this job
    outputs: Sequence[Value]
    options: Options
    name: str | None  # of the compile region that it was recorded in
    line_at: Callable[[int], Line]  # by a node's place in the recording
    start: int  # how many nodes its thread had recorded before
    places: Sequence[int]  # of its nodes in the recording
    is_part: bool = False
    is_block: bool = False  # a part whose writes need no wait for the checks of the parts before it
    reason_to_replay: str | None = None
    replay_failed: bool = False
    varying: frozenset[int] = frozenset()  # numbers that are already known to change
    carried_bytes: int = 0
    has_output_types: bool = False  # they are known before its launch, once its program has been traced
    error: Exception | None = None
    padding: Padding | None = None
    stays_exact: bool = False

    @property
    def types(self) -> InputTypes:
        if self.padding is None:
            return tuple(map(_type_of, self.inputs))
        types = list(map(_type_of, self.inputs))
        for index in self.graph.padded_inputs:
            if (each := types[index]) is not None:
                types[index] = each.whole or each
        return tuple(types)

    def key(self) -> Key:
        return Key(self.graph, self.types, self.options)

    def line(self, position: int) -> Line:
        return self.line_at(self.places[position])

    def lines(self) -> Callable[[int], Line]:
        """As `line`, for whoever must not keep the job's arrays alive."""
        line_at, places = self.line_at, self.places
        return lambda position: line_at(places[position])


class Split:
    """A graph's parts, in a form that deals a job out to them quickly."""

    def __init__(self, graph: Graph, parts: Sequence[Part], are_blocks: bool = False) -> None:
        self.parts, self.are_blocks = parts, are_blocks
        self.varying = [frozenset[int]()] * len(parts)
        # For one that is to give way to a program for the whole graph:
        self.first_numbers: Sequence[Any] | None = None
        self.runs = 0
        self.whole: Any = None
        sources = [*(~index for index in range(graph.inputs)), *graph.outputs]
        known = len(sources)
        place = {s: i for i, s in enumerate(dict.fromkeys([*sources, *(s for part in parts for s in part.outputs)]))}
        self._carried = len(place) - known
        self._pickers = [
            (
                picker([place[source] for source in part.inputs]),
                picker([place[source] for source in part.outputs]),
                picker(part.numbers),
                picker(part.positions),
                frozenset(i for i in part.last_reads if part.inputs[i] >= 0),
                [(i, ~part.inputs[i]) for i in part.last_reads if part.inputs[i] < 0],
            )
            for part in parts
        ]

    def jobs_for(self, job: Job) -> list[Job]:
        """They take over from `job` as the readers of its inputs."""
        values = [*job.inputs, *job.outputs, *map(operator.call, [Value] * self._carried)]
        make = functools.partial(Job, options=job.options, name=job.name, line_at=job.line_at, start=job.start)
        jobs, spent = [], job.spent
        for part, varying, (inputs, outputs, numbers, places, dead, last) in zip(
            self.parts, self.varying, self._pickers
        ):
            jobs.append(
                make(
                    job.device,
                    part.graph,
                    numbers(job.numbers),
                    inputs(values),
                    dead.union([i for i, index in last if index in spent]),
                    outputs(values),
                    places=places(job.places),
                    is_part=True,
                    is_block=self.are_blocks,
                    varying=varying,
                    padding=job.padding,
                    stays_exact=job.stays_exact,
                    carried_bytes=job.carried_bytes + part.carried_bytes,
                )
            )
            native.start_reading(jobs[-1].inputs)
        native.stop_reading(job.inputs)
        return jobs
