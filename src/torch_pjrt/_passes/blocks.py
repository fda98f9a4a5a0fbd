"""Chooses where to split a large graph, so that a block which repeats is traced and compiled once.

XLA's time grows faster than a graph does. With equal parts sharing one program, and a bound on the
size of the rest, depth costs little and no graph costs more than in proportion.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from torch_pjrt._graph.graph import Graph, Step
from torch_pjrt._graph.plans import ForeachPlan
from torch_pjrt._passes.parts import without_dead
from torch_pjrt._passes.repeats import Repeat, find_repeats

# Sizes are in steps. A training step will run many times, so it has to be larger before quick compiles win.
SMALLEST_GRAPH, SMALLEST_TRAINING_STEP = 640, 3000
FEWEST_TURNS = 6
# A loop that takes in new tensors at each turn is slow to compile much sooner.
SMALLEST_WIDE_GRAPH, FEWEST_WIDE_TURNS = 160, 24
SMALLEST_BLOCK = 48  # a smaller one would cost more to launch than to run
LARGEST_PART = 4096
LARGEST_TRAINING_STEP = 1 << 15  # that is ever compiled whole
_OPERANDS_LIKE_A_STEP = 4


def into_blocks(graph: Graph) -> list[list[Step]] | None:
    """Groups of the graph's steps, in an order that does the same. None if it is better left whole."""
    size = size_of(graph)
    is_large = size >= (SMALLEST_TRAINING_STEP if graph.has_update else SMALLEST_GRAPH)
    is_wide = size >= SMALLEST_WIDE_GRAPH and graph.inputs * _OPERANDS_LIKE_A_STEP >= size and not graph.has_update
    if not (is_large or is_wide):
        return None
    steps = without_dead(list(by_element(list(graph.steps()))), graph.outputs)
    # A wide op, such as a cat of many tensors, counts as several.
    owners = np.repeat(np.arange(len(steps)), [max(1, len(s.sources) // _OPERANDS_LIKE_A_STEP) for s in steps])
    items = _as_items(steps)
    edges = {0, len(steps)}
    for repeat in find_repeats(items, FEWEST_TURNS if is_large else FEWEST_WIDE_TURNS, FEWEST_TURNS):
        turn_size = int(np.diff(np.searchsorted(owners, [repeat.start, repeat.start + repeat.period]))[0])
        turns_in_a_block = -(-SMALLEST_BLOCK // turn_size)
        if repeat.turns >= 3 * turns_in_a_block:
            start = repeat.start + _narrowest_phase(steps, repeat)
            edges.update(range(start, repeat.end + 1, repeat.period * turns_in_a_block))
    for start, end in itertools.pairwise(sorted(edges)):
        edges.update(owners[np.searchsorted(owners, start) : np.searchsorted(owners, end) : LARGEST_PART].tolist())
    return [steps[start:end] for start, end in itertools.pairwise(sorted(edges))] if len(edges) > 2 else None


def size_of(graph: Graph) -> int:
    return sum(
        len(plan.elements) if isinstance(plan, ForeachPlan) else max(1, len(sources) // _OPERANDS_LIKE_A_STEP)
        for plan, sources, _ in graph.nodes
    )


def by_element(steps: Sequence[Step]) -> Iterator[Step]:
    """With each run of foreach ops turned into all that is done to the first element, then to the second, and so on.

    An optimizer's work on one layer's parameters is then a stretch that repeats.
    """
    rows: list[list[Step]] = []
    owners: dict[int, int] = {}  # which element defines each source
    for step in steps:
        row = step.elements()
        is_alike = len(row) > 1 and (not rows or (len(row), step.phase) == (len(rows[0]), rows[0][0].phase))
        if not is_alike or any(owners.get(s, index) > index for index, e in enumerate(row) for s in e.sources):
            yield from itertools.chain.from_iterable(zip(*rows))
            rows, owners = [], {}
        if len(row) == 1:
            yield from row
        else:
            rows.append(row)
            owners.update((source, index) for index, element in enumerate(row) for source in element.outputs)
    yield from itertools.chain.from_iterable(zip(*rows))


def _as_items(steps: Sequence[Step]) -> np.ndarray:
    """Equal numbers for steps that do the same, and take the same operands straight from the step before."""
    numbering: dict[object, int] = {}
    befores = [(), *(step.outputs for step in steps)]
    kinds = ((s.plan, s.phase, *[source in before for source in s.sources]) for s, before in zip(steps, befores))
    return np.array([numbering.setdefault(kind, len(numbering)) for kind in kinds], np.int64)


def _narrowest_phase(steps: Sequence[Step], repeat: Repeat) -> int:
    """Where in its period to cut a repeat, so that the least data passes from one turn to the next."""
    first, period = repeat.start + repeat.period, repeat.period
    window = steps[first : first + 3 * period]
    last_read = {source: place for place, step in enumerate(window) for source in step.sources}
    crossing = np.zeros(len(window) + 1, np.int64)
    for place, step in enumerate(window):
        for source, nbytes in zip(step.outputs, step.plan.output_bytes):
            if source in last_read:
                crossing[place + 1 : last_read[source] + 1] += nbytes
    return int(np.argmin(crossing[period : 2 * period]))
