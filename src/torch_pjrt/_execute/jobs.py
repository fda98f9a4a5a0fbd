"""A job is a graph with its numbers, the values that it reads, and those that it will fill."""

import enum
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch_pjrt._execute.values import Value
from torch_pjrt._ir.array_types import InputTypes
from torch_pjrt._ir.graph import Graph, Key
from torch_pjrt._runtime.options import Options
from torch_pjrt._runtime.source import Line
from torch_pjrt._schedule.schedules import Allowed, Blocks, Parts, Schedule
from torch_pjrt._shapes.buckets import Bucket
from torch_pjrt._shapes.formulas import Sizes
from torch_pjrt._shim import native

_type_of = operator.attrgetter("type")


class Cut(NamedTuple):
    """What a job shares with all that it is split into."""

    device: int
    options: Options
    region: str | None  # the name of the one that it was recorded in
    line_at: Callable[[int], Line]  # by a node's place in the recording
    start: int  # how many nodes its thread had recorded before
    is_for_collective: bool


class Kind(enum.Enum):
    RECORDED = enum.auto()
    PART = enum.auto()
    BLOCK = enum.auto()  # a part whose writes need no wait for the checks of the parts before it


@dataclass(eq=False, slots=True)
class Padding:
    """What a padded job shares with its parts."""

    bucket: Bucket
    variables: Sizes
    recorded: Graph
    inputs_to_pad: list[int]
    is_given_up: bool = False


@dataclass(eq=False, slots=True)
class Job:
    """A job counts as a reader of its inputs until it is launched, split or given up."""

    cut: Cut
    graph: Graph
    numbers: Sequence[Any]
    inputs: Sequence[Value]
    donatable: frozenset[int]  # the inputs that nothing will read after this job
    outputs: Sequence[Value]
    places: Sequence[int]  # of its nodes in the recording
    allowed: Allowed
    kind: Kind = Kind.RECORDED
    varying: frozenset[int] = frozenset()  # numbers that are already known to change
    carried_bytes: int = 0
    padding: Padding | None = None
    schedule: Schedule | None = None
    error: Exception | None = None
    has_output_types: bool = False  # they are known before its launch, once its program has been traced

    def key(self) -> Key:
        return Key(self.graph, self._types(), self.cut.options)

    def _types(self) -> InputTypes:
        if self.padding is None:
            return tuple(map(_type_of, self.inputs))
        types = list(map(_type_of, self.inputs))
        for index in self.padding.bucket.boundary_of(self.graph).inputs:
            if (each := types[index]) is not None:
                types[index] = each.whole or each
        return tuple(types)

    def line(self, position: int) -> Line:
        return self.cut.line_at(self.places[position])

    def lines(self) -> Callable[[int], Line]:
        """Return a function like `line`, for whoever must not keep the job's arrays alive."""
        line_at, places = self.cut.line_at, self.places
        return lambda position: line_at(places[position])

    def in_parts(self, schedule: Parts) -> list["Job"]:
        """Return a job for each part. They take over as the readers of its inputs."""
        split, jobs = schedule.split, list[Job]()
        values = [*self.inputs, *self.outputs, *map(operator.call, [Value] * split.carried)]
        kind, allowed = (Kind.BLOCK, Allowed.BLOCKS) if type(schedule) is Blocks else (Kind.PART, self.allowed)
        for part, wiring, varying, replay in itertools.zip_longest(
            split.parts, split.wirings, schedule.varying, schedule.replays
        ):
            inputs, outputs, numbers, places, dead, last_reads, carried_bytes = wiring
            jobs.append(
                Job(
                    self.cut,
                    part.graph,
                    numbers(self.numbers),
                    inputs(values),
                    dead.union([place for place, index in last_reads if index in self.donatable]),
                    outputs(values),
                    places(self.places),
                    allowed,
                    kind,
                    varying or frozenset(),
                    self.carried_bytes + carried_bytes,
                    self.padding,
                    replay,
                )
            )
            native.start_reading(jobs[-1].inputs)
        native.stop_reading(self.inputs)
        return jobs
