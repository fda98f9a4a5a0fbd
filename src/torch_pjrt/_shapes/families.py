"""Graphs that are equal but for their sizes are a family. It notes the sizes that it meets, and chooses nothing."""

import functools
import operator
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from torch_pjrt._cache import Cache
from torch_pjrt._ir.graph import Graph
from torch_pjrt._shapes.buckets import Bucket
from torch_pjrt._shapes.fitting import Fit, Member, Unbounded
from torch_pjrt._shapes.formulas import Sizes, rounded_up

MOST_BUCKETS, MOST_MEMBERS = 32, 8
SMALLEST_BOUND = 16
_RISE = 1.125
_sized = operator.attrgetter("sized")


class Cover(NamedTuple):
    bucket: Bucket
    variables: Sizes


@dataclass
class Growth:
    """When the largest sizes last rose by much. With many variables, one or another is always creeping up."""

    runs: int = 0
    last_rise: int = 0
    level: int = 0  # the sum of the largest sizes then

    def note(self, most: Sizes) -> None:
        self.runs += 1
        if sum(most) > self.level * _RISE:
            self.last_rise, self.level = self.runs, sum(most)

    @property
    def settled_runs(self) -> int:
        """All the runs, if only their first third saw a rise, or else those since the last."""
        return self.runs if 3 * self.last_rise <= self.runs else self.runs - self.last_rise


@functools.lru_cache(maxsize=1024)
def _tight_bounds(most: Sizes, variables: Sizes) -> tuple[Sizes, Sizes]:
    of_all = tuple([rounded_up(size, 8) for size in most])
    cell = (rounded_up(max(value, SMALLEST_BOUND), 2) for value in variables)
    return of_all, tuple(map(min, of_all, cell))


class Family:
    def __init__(self, window: int) -> None:
        self.runs = 0  # of its graphs that had no exact program
        self.buckets = deque[Bucket](maxlen=MOST_BUCKETS)
        self.is_prepared = False  # if so, sizes that it covers never cause a compile
        # Of the runs that a bucket covered:
        self.recent = deque[tuple[Fit, Sizes]](maxlen=window)
        self.runs_within = Cache[tuple[Fit, Sizes], int](1024)  # by the second of their `tight_bounds`
        self.growth: dict[Fit, Growth] = {}
        self.most: dict[Fit, Sizes] = {}
        self.largest: Member | None = None
        # Of those that none covered:
        self.members = deque[Member](maxlen=MOST_MEMBERS)
        self.misses = 0
        self.refusal: Unbounded | None = None  # of the last try at a bucket
        self.refusals = 0

    def covers_of(self, member: Member) -> list[Cover]:
        read = {fit: fit.variables_of(member.graph, member.numbers) for fit in self.most}
        return [Cover(b, values) for b in self.buckets if (values := read[b.fit]) and b.covers(values)]

    def note_covered(self, member: Member, covers: list[Cover]) -> None:
        if self.largest is None or member.graph.work > self.largest.graph.work:
            self.largest = member
        for fit, values in {bucket.fit: values for bucket, values in covers}.items():
            self.most[fit] = tuple(map(max, self.most[fit], values))
            _, cell = self.tight_bounds(fit, values)
            self.runs_within.put((fit, cell), self.runs_within.get((fit, cell), 0) + 1)
            self.growth.setdefault(fit, Growth()).note(self.most[fit])
        self.recent.append((fit, values))

    def tight_bounds(self, fit: Fit, variables: Sizes) -> tuple[Sizes, Sizes]:
        """Return bounds just above all the sizes so far, and bounds on a grid just above these."""
        return _tight_bounds(self.most[fit], variables)

    def has_seen(self, graph: Graph) -> bool:
        sizes = list(map(_sized, graph.plans))
        return any(list(map(_sized, member.graph.plans)) == sizes for member in self.members)

    def add(self, bucket: Bucket, variables: Sizes) -> None:
        fit, self.refusal = bucket.fit, None
        self.buckets.append(bucket)
        self.most[fit] = self.most_with(fit, variables)
        self.most = {each.fit: self.most[each.fit] for each in self.buckets}
        self.growth = {each: growth for each, growth in self.growth.items() if each in self.most}

    def most_with(self, fit: Fit, variables: Sizes) -> Sizes:
        """Return the largest value that each variable has had, these included."""
        return tuple(map(max, self.most.get(fit, variables), variables, map(max, fit.seen)))

    def refuse(self, refusal: Unbounded) -> None:
        """Older members are forgotten, as a size that only they varied may be what stood in the way."""
        self.refusal, self.refusals, self.largest = refusal, self.refusals + 1, None
        refusal.__traceback__ = refusal.__cause__ = refusal.__context__ = None  # their frames hold the job's arrays
        while len(self.members) > 1:
            self.members.popleft()
