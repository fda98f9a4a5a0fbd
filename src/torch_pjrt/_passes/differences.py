"""Says in words how one graph differs from another, and at which node."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch_pjrt._ir.graph import Graph, Key, Node
from torch_pjrt._passes.numbers import NumberLayout

Difference = tuple[str, int]


def from_nearest(key: Key, known: Iterable[Key]) -> Difference | None:
    """Return how the key differs from the most similar of `known`, or None if none is similar."""
    nearest = max(known, key=lambda other: _likeness(key, other), default=None)
    nodes = key.graph.nodes
    if nearest is None or 2 * _likeness(key, nearest)[0] <= max(len(nodes), len(nearest.graph.nodes)):
        return None
    if nodes != nearest.graph.nodes:
        cause, position = between_nodes(nearest.graph.nodes, nodes)
        if len(key.types) == len(nearest.types) and len(nodes) == len(nearest.graph.nodes):
            for source in nodes[position].sources:
                if source < 0 and (change := _input_change(key, nearest, ~source)):
                    return f"{change} in {nodes[position].plan.name}", position
        return cause, position
    for index in range(len(key.types)):
        if change := _input_change(key, nearest, index):
            return change, next(position for position, node in enumerate(nodes) if ~index in node.sources)
    if key.options != nearest.options:
        return f"the compile options went from {dict(nearest.options)} to {dict(key.options)}", len(nodes) - 1
    output = min(set(key.graph.outputs) ^ set(nearest.graph.outputs), default=None)
    if output is None:
        return None
    statement = next(statement for statement in key.graph.statements() if output in statement.outputs)
    fate = "is now kept" if output in key.graph.outputs else "is no longer kept"
    return f"the result of {statement.plan.name} {fate}", statement.position


def from_layout(graph: Graph, numbers: Sequence[Any], layout: NumberLayout) -> Difference:
    """Return why a program that was compiled for this very graph does not serve it."""
    for statement in graph.statements():
        for index in statement.numbers:
            new, name = numbers[index], statement.plan.name
            if index in layout.constants and new != layout.constants[index]:
                change = f"a number or offset in {name} went from {layout.constants[index]} to {new}"
                return f"{change}, and is passed at run time from now on", statement.position
            if index in layout.shared and repr(new) != repr(numbers[layout.shared[index]]):
                change = f"numbers in {name} that were equal are now {numbers[layout.shared[index]]} and {new}"
                return f"{change}, and are passed apart from now on", statement.position
    return "an input whose memory the program reused is now still needed", len(graph.nodes) - 1


def between_nodes(old: Sequence[Node], new: Sequence[Node]) -> Difference:
    """Return the first difference, and its position in `new`."""
    position = next((i for i, pair in enumerate(zip(old, new)) if pair[0] != pair[1]), min(len(old), len(new)))
    if position == len(new) == len(old):
        return "other results are kept", position - 1
    if position == len(new):
        return f"the graph now ends before {old[position].plan}", position - 1
    if position == len(old):
        return f"the graph now goes on with {new[position].plan}", position
    before, after = old[position].plan, new[position].plan
    if before is after:
        return f"{after.name} now reads other tensors", position
    if str(before) == str(after):
        return f"{after} now has other strides or settings", position
    return f"{before} became {after}", position


def _input_change(key: Key, old: Key, index: int) -> str | None:
    before, after = (str(each.types[index] or "nothing") for each in (old, key))
    if before == after:
        return None if key.types[index] is old.types[index] else f"input {index} is placed differently"
    return f"input {index} went from {before} to {after}"


def _likeness(key: Key, other: Key) -> tuple[int, int, bool]:
    """Return how many ops have the same name, counted from either end, and how many nodes are equal."""
    ours, theirs = key.graph.nodes, other.graph.nodes
    pairs = (list(zip(ours, theirs)), list(zip(reversed(ours), reversed(theirs))))
    named_alike = max(sum(a.plan.name == b.plan.name for a, b in side) for side in pairs)
    return named_alike, sum(a == b for a, b in pairs[0]), key.options == other.options
