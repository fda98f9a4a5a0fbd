"""Finds the stretches of a changing graph that stay the same, so that they are compiled only once.

Generating with a static cache is the typical case: the model is the same for each token, but a few
ops around it grow with the text.
"""

import itertools
from array import array
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from torch_pjrt._trace.evaluation import Plan
from torch_pjrt._trace.jobs import Job

SHORTEST = 32  # nodes. A shorter stretch is not worth a program of its own.
MOST_STRETCHES = 2
STABLE_SHARE = 0.75
_ID_BYTES = 8


@dataclass
class _Stretch:
    plans: list[Plan]  # held, so that their ids stay theirs
    numbers: list[list[object]]  # of each node, as first seen

    def __post_init__(self) -> None:
        self.text = array("Q", map(id, self.plans)).tobytes()

    @classmethod
    def of(cls, job: Job) -> "_Stretch":
        numbers = iter(job.numbers)
        plans = [plan for plan, _ in job.nodes]
        return cls(plans, [list(itertools.islice(numbers, len(plan.slots))) for plan in plans])

    def places_of(self, text: bytes) -> Iterator[int]:
        found = self.text.find(text)
        while found >= 0:
            if found % _ID_BYTES == 0:
                yield found // _ID_BYTES
            found = self.text.find(text, found + 1)


_recent: deque[_Stretch] = deque(maxlen=4)  # whole graphs that had to be compiled
_stable: deque[_Stretch] = deque(maxlen=16)


def split_around_stable(job: Job) -> list[Job] | None:
    """For a job that has no program yet: its parts, if most of it is known to recur in changing graphs."""
    if job.is_part or len(job.nodes) <= SHORTEST:
        return None
    graph = _Stretch.of(job)
    spans = _known_spans(graph)
    if not _is_enough(spans, graph):
        _stable.extend(_new_stretches(graph))
        spans = _known_spans(graph)
    boundaries = sorted({edge for start, end, _ in spans for edge in (start, end)} - {0, len(job.nodes)})
    if not boundaries or not _is_enough(spans, graph):
        _recent.append(graph)
        return None
    parts = job.split(boundaries)
    for start, end, stretch in spans:
        part = parts[[0, *boundaries].index(start)]
        before = itertools.chain.from_iterable(stretch.numbers[: end - start])
        part.varying = frozenset(i for i, pair in enumerate(zip(before, part.numbers)) if pair[0] != pair[1])
    return parts


def _is_enough(spans: list[tuple[int, int, _Stretch]], graph: _Stretch) -> bool:
    return sum(end - start for start, end, _ in spans) >= STABLE_SHARE * len(graph.plans)


def _known_spans(graph: _Stretch) -> list[tuple[int, int, _Stretch]]:
    spans: list[tuple[int, int, _Stretch]] = []
    for stretch in sorted(_stable, key=lambda stretch: -len(stretch.plans)):
        for start in graph.places_of(stretch.text):
            end = start + len(stretch.plans)
            if len(spans) < MOST_STRETCHES and all(end <= low or high <= start for low, high, _ in spans):
                spans.append((start, end, stretch))
    return spans


def _new_stretches(graph: _Stretch) -> list[_Stretch]:
    """One earlier graph with the same ops is evidence enough of change. Of other graphs it takes two:
    a loop's first step often differs from the rest, which then stay as they are."""
    witnesses = 0
    for earlier in reversed(_recent):
        if earlier.text == graph.text:
            continue
        runs = max((_common_runs(graph, earlier, shift) for shift in _shifts(graph, earlier)), key=_length)
        if _length(runs) >= STABLE_SHARE * len(graph.plans):
            witnesses += 2 if [p.name for p in earlier.plans] == [p.name for p in graph.plans] else 1
            if witnesses >= 2:
                return [_Stretch(earlier.plans[start:end], earlier.numbers[start:end]) for start, end in runs]
    return []


def _shifts(graph: _Stretch, earlier: _Stretch) -> set[int]:
    """Likely distances from a node's place in `graph` to its place in `earlier`."""
    quarter = len(graph.plans) // 4
    middle = graph.text[quarter * _ID_BYTES : 3 * quarter * _ID_BYTES]
    found = itertools.islice(earlier.places_of(middle), 32)
    return {0, len(earlier.plans) - len(graph.plans), *(place - quarter for place in found)}


def _common_runs(graph: _Stretch, earlier: _Stretch, shift: int) -> list[tuple[int, int]]:
    """The longest runs of `earlier` that `graph` has too."""
    places = range(max(0, shift), min(len(earlier.plans), len(graph.plans) + shift))
    groups = itertools.groupby(places, lambda place: earlier.plans[place] is graph.plans[place - shift])
    runs = [(run[0], run[-1] + 1) for same, group in groups if same and len(run := list(group)) >= SHORTEST]
    return sorted(runs, key=lambda run: run[0] - run[1])[:MOST_STRETCHES]


def _length(runs: list[tuple[int, int]]) -> int:
    return sum(end - start for start, end in runs)
