"""The graph: what a stretch of tape computes, without its tensors or its numbers.

A value is named by its source. Source ~i is input i, and n >= 0 is the nth output of any node. A write in
place makes a new value, so two iterations of a loop give equal graphs, whatever their storages were.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch_pjrt._ir.array_types import InputTypes
from torch_pjrt._ir.plans import Constraint, ForeachPlan, Plan, digest_of
from torch_pjrt._ir.signatures import Slot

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
class Graph:
    nodes: tuple[Node, ...]
    inputs: int  # how many
    outputs: tuple[int, ...]  # the sources that are kept, in ascending order

    @classmethod
    def of(cls, nodes: Iterable[Sequence[Any]], inputs: int, outputs: Iterable[int] = ()) -> "Graph":
        return cls(tuple(map(Node._make, nodes)), inputs, tuple(outputs))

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
        return hash((self.nodes, self.outputs))

    @cached_property
    def digest(self) -> str:
        """A name for the graph that is the same in every run, and in every process."""
        nodes = [(plan.digest, sources, phase) for plan, sources, phase in self.nodes]
        return digest_of((nodes, self.inputs, self.outputs))

    @cached_property
    def plans(self) -> tuple[Plan, ...]:
        return tuple([node.plan for node in self.nodes])

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        """A slot for each of the numbers that the graph is run with."""
        return tuple([slot for plan in self.plans for slot in plan.slots])

    @cached_property
    def has_update(self) -> bool:
        return any(node.phase == UPDATE for node in self.nodes)

    @cached_property
    def has_checks(self) -> bool:
        return any(plan.has_checks for plan in self.plans)

    @cached_property
    def work(self) -> int:
        return sum(plan.work for plan in self.plans)

    @cached_property
    def origins(self) -> dict[int, int]:
        """For each value that is written in place, the source that its storage first had in this graph."""
        origins: dict[int, int] = {}
        for statement in self.statements():
            for position, output in zip(statement.plan.written, statement.outputs):
                origins[output] = origins.get(statement.sources[position], statement.sources[position])
        return origins

    @cached_property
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


class Key(NamedTuple):
    """Jobs with equal keys can share a program."""

    graph: Graph
    types: InputTypes
    options: tuple[tuple[str, Any], ...]
