"""The graph: what a stretch of tape computes, without its tensors or its numbers.

A value is named by its source. Source ~i is input i, and n >= 0 is the nth output of any node. A write in
place makes a new value, so two iterations of a loop give equal graphs, whatever their storages were.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from torch_pjrt._ir import patterns
from torch_pjrt._ir.array_types import InputTypes
from torch_pjrt._ir.patterns import Pattern
from torch_pjrt._ir.plans import Constraint, ForeachPlan, Plan, digest_of
from torch_pjrt._ir.signatures import Slot

T = TypeVar("T")
# When a node was recorded. The writes of an update are made only if nothing before it has failed.
FORWARD, BACKWARD, UPDATE = range(3)
_PHASE_NOTES = ((), ("backward",), ("update",))


class Node(NamedTuple):
    plan: Plan
    sources: tuple[int, ...]  # of its operands
    phase: int = FORWARD


class Statement(NamedTuple):
    """A node, or one element of a foreach node, with its place in a graph."""

    plan: Plan
    sources: tuple[int, ...]
    phase: int
    position: int  # of the node
    outputs: Sequence[int]  # the sources that it defines
    numbers: Sequence[int]  # where its numbers are among the graph's

    def elements(self) -> list["Statement"]:
        """Return a statement for each element of a foreach op, if they are independent, or else just this one."""
        plan, sources = self.plan, self.sources
        if not isinstance(plan, ForeachPlan):
            return [self]
        owners: dict[int, set[int]] = {sources[position]: set() for position in plan.written}
        statements, written, made = [], iter(self.outputs), iter(self.outputs[len(plan.written) :])
        for index, (each, operands, slots) in enumerate(plan.elements):
            own = tuple([sources[position] for position in operands])
            for source in owners.keys() & own:
                owners[source].add(index)
            outputs = [next(written if i < len(each.written) else made) for i in range(len(each.output_bytes))]
            statements.append(
                Statement(each, own, self.phase, self.position, outputs, [self.numbers[i] for i in slots])
            )
        return statements if all(len(users) == 1 for users in owners.values()) else [self]


@dataclass(frozen=True)
class Skeleton:
    """A graph without its plans."""

    sources: tuple[tuple[int, ...], ...]  # of each node
    phases: tuple[int, ...]
    inputs: int
    outputs: tuple[int, ...]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.sources, self.outputs))


def _same_at_any_size(compute: Callable[["Graph"], T]) -> "cached_property[T]":
    """Return a property that a resized graph takes from the one that it was made from."""
    return cached_property(lambda self: compute(self) if self.like is None else getattr(self.like, compute.__name__))


@dataclass(frozen=True)
class Graph:
    plans: tuple[Plan, ...]
    skeleton: Skeleton
    like: "Graph | None" = field(default=None, compare=False, repr=False)  # one that differs only in its sizes

    @classmethod
    def of(cls, nodes: Iterable[Sequence[Any]], inputs: int, outputs: Iterable[int] = ()) -> "Graph":
        plans, sources, phases = list(zip(*nodes)) or [()] * 3
        return cls(plans, Skeleton(sources, phases, inputs, tuple(outputs)))

    def resized(self, plans: tuple[Plan, ...]) -> "Graph":
        """Return the graph with other plans of the same patterns. This looks at no node, so it suits every token."""
        return self if plans == self.plans else Graph(plans, self.skeleton, self.like or self)

    @property
    def inputs(self) -> int:
        """How many it has."""
        return self.skeleton.inputs

    @property
    def outputs(self) -> tuple[int, ...]:
        """The sources that are kept, in ascending order."""
        return self.skeleton.outputs

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(map(Node, self.plans, self.skeleton.sources, self.skeleton.phases))

    def statements(self) -> Iterator[Statement]:
        output = number = 0
        for position, (plan, sources, phase) in enumerate(self.nodes):
            outputs = range(output, output := output + len(plan.output_bytes))
            yield Statement(plan, sources, phase, position, outputs, range(number, number := number + len(plan.slots)))

    def single_statements(self) -> Iterator[Statement]:
        """Yield the statements, with foreach ops taken apart."""
        return (element for statement in self.statements() for element in statement.elements())

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.plans, self.skeleton))

    @cached_property
    def digest(self) -> str:
        """A name for the graph that is the same in every run, and in every process."""
        nodes = [(plan.digest, sources, phase) for plan, sources, phase in self.nodes]
        return digest_of((nodes, self.inputs, self.outputs))

    @_same_at_any_size
    def family(self) -> Pattern:
        """What it has in common with the graphs that differ from it only in their sizes."""
        return patterns.sized((tuple([plan.sized.pattern for plan in self.plans]), self.skeleton), ()).pattern

    @_same_at_any_size
    def ops(self) -> int:
        """A hash of its ops' names."""
        return ops_of(self.plans)

    @_same_at_any_size
    def op_kinds(self) -> frozenset[str]:
        """Its ops' names, which a loop has for any count of turns."""
        return frozenset([plan.name for plan in self.plans])

    @_same_at_any_size
    def slots(self) -> tuple[Slot, ...]:
        """A slot for each of the numbers that the graph is run with."""
        return tuple([slot for plan in self.plans for slot in plan.slots])

    @_same_at_any_size
    def has_update(self) -> bool:
        return UPDATE in self.skeleton.phases

    @_same_at_any_size
    def has_collectives(self) -> bool:
        return any(plan.is_collective for plan in set(self.plans))

    @cached_property
    def has_checks(self) -> bool:
        return any(plan.has_checks for plan in set(self.plans))

    @cached_property
    def work(self) -> int:
        return sum(map(operator.attrgetter("work"), self.plans))

    @_same_at_any_size
    def origins(self) -> dict[int, int]:
        """For each value that is written in place, the source that its storage first had in this graph."""
        origins: dict[int, int] = {}
        for statement in self.statements():
            for position, output in zip(statement.plan.written, statement.outputs):
                origins[output] = origins.get(statement.sources[position], statement.sources[position])
        return origins

    @_same_at_any_size
    def changed_inputs(self) -> tuple[int, ...]:
        """The inputs whose storages it changes for good, other than in an update."""
        changed = {
            self.origins.get(o, 0)
            for statement in self.statements()
            if statement.phase != UPDATE
            for o in statement.outputs
        }
        return tuple(
            ~origin for output in self.outputs if (origin := self.origins.get(output, 0)) < 0 and origin in changed
        )

    @cached_property
    def constraints(self) -> tuple[Constraint, ...]:
        if self.like is not None and not self.like.constraints:
            return ()
        return tuple([plan for plan in dict.fromkeys(self.plans) if isinstance(plan, Constraint)])

    def __str__(self) -> str:
        def names(sources: Iterable[int]) -> str:
            return ", ".join(f"%{source}" if source >= 0 else f"in{~source}" for source in sources)

        lines = [f"graph({names(~index for index in range(self.inputs))}):"]
        for statement in self.statements():
            defined = f"{names(statement.outputs)} = " if statement.outputs else ""
            operands = f" of {names(statement.sources)}" if statement.sources else ""
            notes = ", ".join(
                [*_PHASE_NOTES[statement.phase], *(str(effect.name).lower() for effect in statement.plan.effects)]
            )
            lines.append(f"  {defined}{statement.plan}{operands}{'  # ' * bool(notes)}{notes}")
        return "\n".join([*lines, f"  return {names(self.outputs)}".rstrip()])


def ops_of(plans: Iterable[Plan]) -> int:
    return hash(tuple(map(operator.attrgetter("name"), plans)))


class Key(NamedTuple):
    """Jobs with equal keys can share a program."""

    graph: Graph
    types: InputTypes
    options: tuple[tuple[str, Any], ...]
