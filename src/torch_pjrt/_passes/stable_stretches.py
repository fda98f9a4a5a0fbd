"""Finds the stretches of a changing graph that stay the same, so that they are compiled only once.

Generating with a static cache is the typical case: the model is the same for each token, but a few
ops around it grow with the text.
"""

from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, islice
from typing import Any

from torch_pjrt._graph.graph import Graph
from torch_pjrt._graph.plans import Plan
from torch_pjrt._passes.numbers import differing
from torch_pjrt._passes.parts import Part, split_at

SHORTEST = 32  # nodes. A shorter stretch is not worth a program of its own.
MOST_STRETCHES = 2
STABLE_SHARE = 0.75
_ID_BYTES = 8


@dataclass
class _Stretch:
    plans: Sequence[Plan]  # held, so that their ids stay theirs
    numbers: Sequence[Sequence[Any]]  # of each node, as first seen

    def __post_init__(self) -> None:
        self.text = array("Q", map(id, self.plans)).tobytes()

    def places_of(self, text: bytes) -> Iterator[int]:
        found = self.text.find(text)
        while found >= 0:
            if found % _ID_BYTES == 0:
                yield found // _ID_BYTES
            found = self.text.find(text, found + 1)


_Span = tuple[int, int, _Stretch]  # where a known stretch starts and ends in a graph


class StableStretches:
    def __init__(self) -> None:
        self._recent = deque[_Stretch](maxlen=4)  # whole graphs that had to be compiled
        self._stable = deque[_Stretch](maxlen=16)

    def split(self, graph: Graph, numbers: Sequence[Any]) -> list[tuple[Part, frozenset[int]]] | None:
        """For a graph that has no program yet: its parts, if most of it is known to recur in changing graphs.

        With each part come those of its numbers that have been seen to change.
        """
        if len(graph.nodes) <= SHORTEST:
            return None
        whole = _Stretch(
            graph.plans,
            [numbers[step.numbers[0] : step.numbers[-1] + 1] if step.numbers else () for step in graph.steps()],
        )
        spans = self._known_spans(whole)
        if not _is_enough(spans, whole):
            self._stable.extend(self._new_stretches(whole))
            spans = self._known_spans(whole)
        boundaries = sorted({edge for start, end, _ in spans for edge in (start, end)} - {0, len(graph.nodes)})
        if not boundaries or not _is_enough(spans, whole):
            self._recent.append(whole)
            return None
        varying = {
            start: differing([list(chain.from_iterable(each)) for each in (stretch.numbers, whole.numbers[start:end])])
            for start, end, stretch in spans
        }
        return [(part, varying.get(part.positions[0], frozenset())) for part in split_at(graph, boundaries)]

    def _known_spans(self, graph: _Stretch) -> list[_Span]:
        spans: list[_Span] = []
        for stretch in sorted(self._stable, key=lambda stretch: -len(stretch.plans)):
            for start in graph.places_of(stretch.text):
                end = start + len(stretch.plans)
                if len(spans) < MOST_STRETCHES and all(end <= low or high <= start for low, high, _ in spans):
                    spans.append((start, end, stretch))
        return spans

    def _new_stretches(self, graph: _Stretch) -> list[_Stretch]:
        """One earlier graph with the same ops is evidence enough of change. Of other graphs it takes two:
        a loop's first step often differs from the rest, which then stay as they are."""
        witnesses = 0
        for earlier in reversed(self._recent):
            if earlier.text == graph.text:
                continue
            runs = max((_common_runs(graph, earlier, shift) for shift in _shifts(graph, earlier)), key=_length)
            if _length(runs) >= STABLE_SHARE * len(graph.plans):
                witnesses += 2 if [p.name for p in earlier.plans] == [p.name for p in graph.plans] else 1
                if witnesses >= 2:
                    return [_Stretch(earlier.plans[start:end], earlier.numbers[start:end]) for start, end in runs]
        return []


def _is_enough(spans: list[_Span], graph: _Stretch) -> bool:
    return sum(end - start for start, end, _ in spans) >= STABLE_SHARE * len(graph.plans)


def _shifts(graph: _Stretch, earlier: _Stretch) -> set[int]:
    """Likely distances from a node's place in `graph` to its place in `earlier`."""
    quarter = len(graph.plans) // 4
    middle = graph.text[quarter * _ID_BYTES : 3 * quarter * _ID_BYTES]
    found = islice(earlier.places_of(middle), 32)
    return {0, len(earlier.plans) - len(graph.plans), *(place - quarter for place in found)}


def _common_runs(graph: _Stretch, earlier: _Stretch, shift: int) -> list[tuple[int, int]]:
    """The longest runs of `earlier` that `graph` has too."""
    places = range(max(0, shift), min(len(earlier.plans), len(graph.plans) + shift))
    groups = groupby(places, lambda place: earlier.plans[place] is graph.plans[place - shift])
    runs = [(run[0], run[-1] + 1) for same, group in groups if same and len(run := list(group)) >= SHORTEST]
    return sorted(runs, key=lambda run: run[0] - run[1])[:MOST_STRETCHES]


def _length(runs: list[tuple[int, int]]) -> int:
    return sum(end - start for start, end in runs)
