"""Chooses where to split a large graph, so that a block which repeats is traced and compiled once.

XLA's time grows faster than a graph does. With equal parts sharing one program, and a bound on the
size of the rest, depth costs little and no graph costs more than in proportion.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from torch_pjrt._ir.graph import Graph, Statement
from torch_pjrt._ir.plans import ForeachPlan
from torch_pjrt._passes.parts import by_element, without_dead
from torch_pjrt._passes.repeats import Repeat, find_repeats
from torch_pjrt._schedule.policy import Policy

_OPERANDS_LIKE_AN_OP = 4


def into_blocks(graph: Graph, policy: Policy, turns_vary: bool = False) -> list[list[Statement]] | None:
    """Return groups of the graph's statements, in an order that does the same, or None if it is better left whole."""
    smallest = policy.smallest_training_step_in_blocks if graph.has_update else policy.smallest_in_blocks
    is_large = turns_vary or size_of(graph) >= smallest
    if not (is_large or is_wide(graph, policy)):
        return None
    statements = without_dead(list(by_element(list(graph.statements()))), graph.outputs)
    # A wide op, such as a cat of many tensors, counts as several.
    owners = np.repeat(np.arange(len(statements)), [max(1, len(s.sources) // _OPERANDS_LIKE_AN_OP) for s in statements])
    items = _as_items(statements)
    edges = {0, len(statements)}
    for repeat in find_repeats(
        items, policy.fewest_turns if is_large else policy.fewest_wide_turns, policy.fewest_turns
    ):
        turn_size = int(np.diff(np.searchsorted(owners, [repeat.start, repeat.start + repeat.period]))[0])
        turns_in_a_block = -(-policy.smallest_block // turn_size)
        if repeat.turns >= 3 * turns_in_a_block:
            start = repeat.start + _narrowest_phase(statements, repeat)
            edges.update(range(start, repeat.end + 1, repeat.period * turns_in_a_block))
    for start, end in itertools.pairwise(sorted(edges)):
        first, last = np.searchsorted(owners, [start, end])
        edges.update(owners[first : last : policy.largest_block].tolist())
    return [statements[start:end] for start, end in itertools.pairwise(sorted(edges))] if len(edges) > 2 else None


def is_wide(graph: Graph, policy: Policy) -> bool:
    """Return whether the graph has so many inputs for its size that XLA is slow to compile it."""
    return policy.smallest_wide_graph <= size_of(graph) <= graph.inputs * _OPERANDS_LIKE_AN_OP and not graph.has_update


def is_small(graph: Graph, policy: Policy) -> bool:
    is_light = not graph.has_update and graph.work <= policy.most_work_of_a_small_graph
    return is_light and size_of(graph) <= policy.largest_small_graph


def size_of(graph: Graph) -> int:
    """Return its count of ops. Each element of a foreach op is one, and an op with many operands is several."""
    return sum(
        len(plan.elements) if isinstance(plan, ForeachPlan) else max(1, len(sources) // _OPERANDS_LIKE_AN_OP)
        for plan, sources, _ in graph.nodes
    )


def _as_items(statements: Sequence[Statement]) -> np.ndarray:
    """Return equal numbers for statements that do the same, and take the same operands from the one before."""
    numbering: dict[object, int] = {}
    befores = [(), *(statement.outputs for statement in statements)]
    kinds = ((s.plan, s.phase, *[source in before for source in s.sources]) for s, before in zip(statements, befores))
    return np.array([numbering.setdefault(kind, len(numbering)) for kind in kinds], np.int64)


def _narrowest_phase(statements: Sequence[Statement], repeat: Repeat) -> int:
    """Return where in its period to cut a repeat, so that the least data passes from one turn to the next."""
    first, period = repeat.start + repeat.period, repeat.period
    window = statements[first : first + 3 * period]
    last_read = {source: place for place, statement in enumerate(window) for source in statement.sources}
    crossing = np.zeros(len(window) + 1, np.int64)
    for place, statement in enumerate(window):
        for source, nbytes in zip(statement.outputs, statement.plan.output_bytes):
            if source in last_read:
                crossing[place + 1 : last_read[source] + 1] += nbytes
    return int(np.argmin(crossing[period : 2 * period]))
