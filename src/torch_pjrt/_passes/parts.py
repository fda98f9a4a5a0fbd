"""Splits a graph into parts that do the same when they are run in order."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any, NamedTuple

from torch_pjrt._ir.builder import Builder, Part
from torch_pjrt._ir.graph import Graph, Statement
from torch_pjrt._ir.plans import Effect
from torch_pjrt._passes.numbers import picker

Pick = Callable[[Any], Sequence[Any]]


class Wiring(NamedTuple):
    """How a part gets its share of a job's values, numbers and lines, without a loop in Python."""

    inputs: Pick
    outputs: Pick
    numbers: Pick
    positions: Pick
    dead: frozenset[int]  # its inputs that earlier parts made, and that nothing reads afterwards
    last_reads: list[tuple[int, int]]  # its inputs that no later part reads, each with its place among the graph's
    carried_bytes: int  # of the values that only pass between parts, and are alive while it runs


class Split:
    """A part for each group of a graph's statements. The graph's values are its inputs, outputs and carried values."""

    def __init__(
        self, graph: Graph, groups: Sequence[Sequence[Statement]], kept: Collection[int] | None = None
    ) -> None:
        """`kept` are the outputs that the parts give, by default all."""
        kept = set(graph.outputs if kept is None else kept)
        last_reader = {source: index for index, group in enumerate(groups) for s in group for source in s.sources}
        interned: dict[Graph, Graph] = {}
        self.parts: list[Part] = []
        for index, group in enumerate(groups):
            builder = Builder()
            for statement in group:
                builder.add(statement)
            needed = {o for s in group for o in s.outputs if o in kept or last_reader.get(o, index) > index}
            part = builder.finish(needed)
            self.parts.append(replace(part, graph=interned.setdefault(part.graph, part.graph)))
        given = [*(~index for index in range(graph.inputs)), *graph.outputs]
        place = {s: i for i, s in enumerate(dict.fromkeys(chain(given, *(part.outputs for part in self.parts))))}
        self.carried = len(place) - len(given)
        self.wirings: list[Wiring] = []
        alive: dict[int, int] = {}
        for index, (part, group) in enumerate(zip(self.parts, groups)):
            nbytes = dict(pair for s in group for pair in zip(s.outputs, s.plan.output_bytes))
            alive.update((source, nbytes[source]) for source in part.outputs if source not in kept)
            last = [(i, s) for i, s in enumerate(part.inputs) if last_reader[s] == index and s not in kept]
            picks = [picker([place[source] for source in sources]) for sources in (part.inputs, part.outputs)]
            dead, reads = frozenset(i for i, s in last if s >= 0), [(i, ~s) for i, s in last if s < 0]
            self.wirings.append(
                Wiring(
                    picks[0], picks[1], picker(part.numbers), picker(part.positions), dead, reads, sum(alive.values())
                )
            )
            for _, source in last:
                alive.pop(source, None)


def split_at(graph: Graph, boundaries: Iterable[int]) -> Split:
    """Start a new part at each of these positions."""
    statements = list(graph.statements())
    return Split(graph, [statements[start:end] for start, end in pairwise([0, *boundaries, len(statements)])])


def without_dead(statements: Sequence[Statement], kept: Iterable[int]) -> list[Statement]:
    """Return the statements that the kept sources depend on, and those that can fail or only give an order."""
    needed, alive, lasting = set(kept), [], Effect.CHECK | Effect.ORDER
    for statement in reversed(statements):
        if not needed.isdisjoint(statement.outputs) or not statement.outputs or statement.plan.effects & lasting:
            needed.update(statement.sources)
            alive.append(statement)
    return alive[::-1]


def by_element(statements: Sequence[Statement]) -> Iterator[Statement]:
    """Yield the statements, with each run of foreach ops turned into all that is done to one element, then to the next.

    An optimizer's work on one layer's parameters is then a stretch that repeats.
    """
    rows: list[list[Statement]] = []
    users: dict[int, int] = {}  # for each source, the last element that reads it
    owners: dict[int, int] = {}  # and the one that defines it
    for statement in statements:
        row = statement.elements()
        is_alike = len(row) > 1 and (not rows or (len(row), statement.phase) == (len(rows[0]), rows[0][0].phase))
        if not is_alike or any(_would_overtake(element, index, owners, users) for index, element in enumerate(row)):
            yield from chain.from_iterable(zip(*rows))
            rows, owners, users = [], {}, {}
        if len(row) == 1:
            yield from row
            continue
        rows.append(row)
        for index, element in enumerate(row):
            owners.update(dict.fromkeys(element.outputs, index))
            users.update((source, max(index, users.get(source, 0))) for source in element.sources)
    yield from chain.from_iterable(zip(*rows))


def _would_overtake(element: Statement, index: int, owners: dict[int, int], users: dict[int, int]) -> bool:
    """Return whether a later element defines what this one reads, or reads what this one overwrites."""
    sources = element.sources
    is_early = any(owners.get(source, 0) > index for source in sources)
    return is_early or any(users.get(sources[position], 0) > index for position in element.plan.written)
