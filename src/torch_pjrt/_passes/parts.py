"""Splits a graph into parts that do the same when they are run in order."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from torch_pjrt._graph.graph import Graph, Node, Step


@dataclass(frozen=True)
class Part:
    """A graph, and what its inputs, outputs, numbers and nodes are in the graph that it is a part of."""

    graph: Graph
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    numbers: tuple[int, ...]
    positions: tuple[int, ...]
    last_reads: tuple[int, ...]  # its inputs that no later part reads, and that are not outputs of the whole
    carried_bytes: int  # of the values that only pass between parts, and are alive while it runs


def split_at(graph: Graph, boundaries: Iterable[int]) -> list[Part]:
    """A new part starts at each of these positions."""
    steps = list(graph.steps())
    return split([steps[start:end] for start, end in pairwise([0, *boundaries, len(steps)])], graph.outputs)


def split(groups: Sequence[Sequence[Step]], kept: Iterable[int]) -> list[Part]:
    """A part for each group of a graph's steps. `kept` are the sources that outlive them all."""
    kept = set(kept)
    last_reader = {source: index for index, group in enumerate(groups) for step in group for source in step.sources}
    interned: dict[Graph, Graph] = {}
    carried: dict[int, int] = {}
    parts = []
    for index, group in enumerate(groups):
        renamed: dict[int, int] = {}
        inputs, outputs, nodes, made = list[int](), [], [], 0
        for step in group:
            for source in step.sources:
                if source not in renamed:
                    renamed[source] = ~len(inputs)
                    inputs.append(source)
            nodes.append(Node(step.plan, tuple([renamed[source] for source in step.sources]), step.phase))
            for source, nbytes in zip(step.outputs, step.plan.output_bytes):
                renamed[source], made = made, made + 1
                if source in kept:
                    outputs.append(source)
                elif last_reader.get(source, index) > index:
                    outputs.append(source)
                    carried[source] = nbytes
        graph = Graph(tuple(nodes), len(inputs), tuple([renamed[source] for source in outputs]))
        last_reads = [i for i, source in enumerate(inputs) if last_reader[source] == index and source not in kept]
        parts.append(
            Part(
                interned.setdefault(graph, graph),
                tuple(inputs),
                tuple(outputs),
                tuple([number for step in group for number in step.numbers]),
                tuple([step.position for step in group]),
                tuple(last_reads),
                sum(carried.values()),
            )
        )
        for place in last_reads:
            carried.pop(inputs[place], None)
    return parts


def without_dead(steps: Sequence[Step], kept: Iterable[int]) -> list[Step]:
    """Those that the kept sources depend on, and those that can fail or only give an order."""
    needed, alive = set(kept), []
    for step in reversed(steps):
        if step.plan.has_checks or not step.outputs or not needed.isdisjoint(step.outputs):
            needed.update(step.sources)
            alive.append(step)
    return alive[::-1]
