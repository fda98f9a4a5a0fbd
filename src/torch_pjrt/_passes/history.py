"""Counts how often graphs come back, to tell whether a compile will pay. Counts decide, so runs repeat."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch_pjrt._cache import Cache
from torch_pjrt._graph.graph import Graph
from torch_pjrt._graph.plans import Plan
from torch_pjrt._passes.blocks import size_of

SHAPES_BEFORE_REPLAY = 3
ONE_OFFS_BEFORE_REPLAY = 4
RUNS_OF_A_ONE_OFF = 2  # at most
REPLAYS_BEFORE_COMPILE = 16
SHAPES_BEFORE_WARNING = 8
LARGEST_SMALL_GRAPH, MOST_WORK_OF_A_SMALL_GRAPH = 256, 1 << 26  # in steps, and in elements
_name_of, _work_of = operator.attrgetter("name"), operator.attrgetter("work")


@dataclass
class _Family:
    """The graphs that have the same ops, in any shapes."""

    compiled: Cache[int, bool] = field(default_factory=lambda: Cache(4096))
    latest: Graph | None = None
    was_replayed: bool = False


class History:
    def __init__(self) -> None:
        self._families = Cache[int, _Family](256)
        self._replays = Cache[int, int](4096)
        self._one_offs = Cache[Graph, int](64)  # small graphs that were compiled, with their runs so far
        self._forward_passes = Cache[int, int](256)  # by their ops, the shapes that they first had
        self._has_warned = False
        self.is_replaying = False  # whether the last graph without a program was replayed

    def reason_to_replay(self, graph: Graph, may_pad: bool = False) -> str | None:
        """For a graph that has no program: why compiling one is unlikely to pay, if it is."""
        family, shapes, reason = self._family_of(graph), _shapes_of(graph), None
        if not may_pad and len(family.compiled) >= SHAPES_BEFORE_REPLAY and shapes not in family.compiled:
            family.was_replayed, reason = True, "their shapes keep changing"
        elif len(self._one_offs) >= ONE_OFFS_BEFORE_REPLAY and _is_small(graph):
            reason = "small graphs like theirs have seldom come back"
        if may_pad:  # one padded program would serve these ops in any shapes
            shapes = id(family)
        self.is_replaying = (
            reason is not None and self._replays.put(shapes, self._replays.get(shapes, 0) + 1) <= REPLAYS_BEFORE_COMPILE
        )
        return reason if self.is_replaying else None

    def note_compile(self, graph: Graph) -> tuple[Graph, int] | None:
        """The first time that the same ops have had too many shapes: the graph before, and how many there were."""
        family = self._family_of(graph)
        previous, family.latest = family.latest, graph
        family.compiled.put(_shapes_of(graph), True)
        if _is_small(graph) and self._replays.keys().isdisjoint([_shapes_of(graph), id(family)]):
            self._one_offs.put(graph, 0)
        if len(family.compiled) < SHAPES_BEFORE_WARNING or family.was_replayed or self._has_warned:
            return None
        self._has_warned = previous is not None and previous.nodes != graph.nodes
        return (previous, len(family.compiled)) if previous is not None and self._has_warned else None

    def note_run(self, graph: Graph) -> None:
        if (runs := self._one_offs.get(graph)) is not None:
            if runs < RUNS_OF_A_ONE_OFF:
                self._one_offs[graph] = runs + 1
            else:
                del self._one_offs[graph]

    def has_first_sizes(self, forward: Sequence[Plan]) -> bool:
        """A step whose sizes change is better left in one piece, whose parts cannot be padded unlike each other."""
        ops, shapes = hash(tuple(map(_name_of, forward))), hash(tuple(map(_work_of, forward)))
        return (self._forward_passes.find(ops) or self._forward_passes.put(ops, shapes)) == shapes

    def _family_of(self, graph: Graph) -> _Family:
        ops = hash(tuple(map(_name_of, graph.plans)))
        return self._families.find(ops) or self._families.put(ops, _Family())


def _shapes_of(graph: Graph) -> int:
    """Unlike the plans themselves, this stays the same after they were dropped and made again."""
    return hash(tuple([plan.digest for plan in graph.plans]))


def _is_small(graph: Graph) -> bool:
    return not graph.has_update and graph.work <= MOST_WORK_OF_A_SMALL_GRAPH and size_of(graph) <= LARGEST_SMALL_GRAPH
