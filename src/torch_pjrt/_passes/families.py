"""Chooses the bounds that a graph runs at. Counts and sizes decide, so runs repeat.

Graphs that are equal but for their sizes are a family. It starts with one coarse bucket. A finer one is added
when it is likely to save more than its compile costs, and a size that keeps coming back gets an exact program.
"""

import math
import operator
from collections import Counter, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch_pjrt._cache import Cache
from torch_pjrt._graph import outlines
from torch_pjrt._graph.graph import Graph
from torch_pjrt._passes.blocks import size_of
from torch_pjrt._passes.costs import Cost
from torch_pjrt._passes.fitting import Fit, Member, Unbounded
from torch_pjrt._passes.refinement import Run, Sizes, best_bounds, mean_saving, rounded_up

SMALLEST_BOUND = 16
# How far above its largest size a new bucket reaches: the first of these whose work grows by no more than this.
_HEADROOMS = {8: 1.1, 4: 1.2, 2: 1.35, 1.5: 1.6, 1.25: math.inf}
LARGEST_QUICK_COMPILE = 64  # steps. Such a graph is compiled for one more shape before it is padded.
RUNS_OF_A_FAVOURITE, SHARE_OF_A_FAVOURITE = 32, 1 / 4
MOST_STEADY_SHAPES, RUNS_UNTIL_STEADY = 8, 24
MOST_BUCKETS = 32
SHAPES_THAT_SHOW_A_RANGE = 8
FIRST_REVIEW, RUNS_BETWEEN_REVIEWS, MOST_REVIEWED = 12, 32, 512
RUNS_TO_COME = 200  # what a family is taken to have ahead of it, besides as many runs as it has had
_STEPS_OF_ANY_COMPILE = 64
_WORTH_KEEPING = 1.1
_outlined = operator.attrgetter("outlined")


@dataclass(eq=False)
class Bucket:
    fit: Fit
    bounds: Sizes
    graph: Graph
    holds: Callable[[Sizes], bool]  # for the variables, beyond their bounds
    work: int
    has_failed: bool = False  # to compile, or to fit in memory


class Choice(NamedTuple):
    bucket: Bucket
    variables: Sizes


class Situation(Protocol):
    """What a family needs to know about one job and its device."""

    graph: Graph
    numbers: Sequence[Any]
    member: Member
    step_cost: int  # of compiling one step, in the unit of `Cost`
    idle_work: int  # for each node. This much work takes no longer than recording does.
    products_skip_padding: bool

    def has_lasted(self, graph: Graph) -> bool:
        """Whether that graph has come back often."""

    def bounds_of_inputs(self, fit: Fit, variables: Sizes) -> Mapping[int, Counter[int]]:
        """For each variable that its padded inputs have: their bounds, each with the cost of giving them another."""

    def copying_cost(self, bucket: Bucket, variables: Sizes) -> int:
        """Of padding anew the inputs that are padded otherwise."""

    def bucket(self, fit: Fit, bounds: Sizes, work: int) -> Bucket:
        """Raises Unbounded."""


class Family:
    def __init__(self) -> None:
        self.buckets = deque[Bucket](maxlen=MOST_BUCKETS)
        self.refusal: Unbounded | None = None
        self.is_prepared = False  # if so, sizes that it covers never cause a compile
        self._members = deque[Member](maxlen=SHAPES_THAT_SHOW_A_RANGE)  # those that no bucket served
        self._largest: Member | None = None
        self._cost: dict[Fit, Cost] = {}
        self._most: dict[Fit, Sizes] = {}
        self._recent = deque[tuple[Fit, Run]](maxlen=MOST_REVIEWED)  # since the last bucket was added
        self._served = self._watched = 0  # also since then
        self._wanted: tuple[Fit, Sizes] | None = None
        self._returns = Cache[Hashable, tuple[int, int]](1024)  # by sizes: its runs, and the family's before them
        self._runs = self._run_of_last_novelty = self._misses = self._refusals = 0

    def served(self, situation: Situation, is_preparing: bool) -> Choice | bool:
        """A bucket for the job; or True if it has earned an exact program; or False if no bucket covers it."""
        read = {fit: fit.variables_of(situation.graph, situation.numbers) for fit in self._cost}
        covering = [
            Choice(bucket, values)
            for bucket in self.buckets
            if (values := read[bucket.fit]) and all(map(operator.le, values, bucket.bounds)) and bucket.holds(values)
        ]
        if not covering:
            return False
        if self._largest is None or situation.graph.work > self._largest.graph.work:
            self._largest = situation.member
        costs = [(b.has_failed, b.work + situation.copying_cost(b, values)) for b, values in covering]
        best, (has_failed, cost) = covering[costs.index(min(costs))], min(costs)
        fit, values = best.bucket.fit, best.variables
        self._most[fit] = tuple(map(max, self._most[fit], values))
        if self.is_prepared and not (is_preparing or has_failed):
            return best
        if not is_preparing and self._keeps_coming_back((fit, values)):
            return True
        if is_preparing or has_failed:
            finer = self._cell(situation, best, cost)
        else:
            self._recent.append((fit, Run(values, cost)))
            self._served += 1
            finer = self._reviewed(situation, best)
        if finer is not None and not any(b.fit is fit and b.bounds == finer for b in self.buckets):
            best = self._add(situation, fit, finer, values) or best
        return True if best.bucket.has_failed else best

    def _cell(self, situation: Situation, best: Choice, cost: int) -> Sizes | None:
        """Bounds near this job's sizes, if its bucket has failed or takes over twice the work."""
        fit, values = best.bucket.fit, best.variables
        cells = (rounded_up(max(value, SMALLEST_BOUND), 2) for value in values)
        tight = [min(cell, rounded_up(most, 8)) for cell, most in zip(cells, self._most[fit])]
        finer = self._with_bounds_of_inputs(situation, fit, values, tight)
        work = self._cost[fit].at(finer)
        is_wasteful = cost - work > max(work, situation.idle_work * len(fit.forms))
        return finer if best.bucket.has_failed or is_wasteful else None

    def _reviewed(self, situation: Situation, best: Choice) -> Sizes | None:
        """Now and then, look for bounds that are worth a compile. They are used once a job fits in them."""
        fit, values = best.bucket.fit, best.variables
        interval = max(RUNS_BETWEEN_REVIEWS, 1 << self._served.bit_length() >> 3)  # a review reads all recent runs
        is_due = self._served == FIRST_REVIEW or self._served % interval == 0
        if is_due and self._served >= min(self._runs // 4, MOST_REVIEWED):
            runs = [run for each, run in self._recent if each is fit]
            self._wanted = fit, best_bounds(runs, self._cost[fit].at)
        if self._wanted is None or self._wanted[0] is not fit or any(map(operator.gt, values, self._wanted[1])):
            return None
        finer, self._wanted = self._with_bounds_of_inputs(situation, fit, values, list(self._wanted[1])), None
        saving = mean_saving([run for each, run in self._recent if each is fit], finer, self._cost[fit].at(finer))
        compiling = situation.step_cost * (size_of(fit.example) + _STEPS_OF_ANY_COMPILE)
        return finer if saving * (RUNS_TO_COME + self._runs) > compiling else None

    def _keeps_coming_back(self, sizes: Hashable) -> bool:
        self._runs += 1
        runs, since = self._returns.get(sizes) or (0, self._runs)
        self._returns.put(sizes, (runs + 1, since))
        if not runs:
            self._run_of_last_novelty = self._runs
        if len(self._returns) <= MOST_STEADY_SHAPES and self._runs - self._run_of_last_novelty >= RUNS_UNTIL_STEADY:
            return True
        if runs >= RUNS_OF_A_FAVOURITE and runs < SHARE_OF_A_FAVOURITE * (self._runs - since):
            self._returns[sizes] = (1, self._runs)
            return False
        return runs >= RUNS_OF_A_FAVOURITE

    def watches(self, situation: Situation) -> bool:
        """For a job that no bucket covers, and that could be replayed: whether to see more sizes before a compile."""
        graph = situation.graph
        if not self._members or self.refusal is not None or size_of(graph) <= LARGEST_QUICK_COMPILE:
            return False
        if self._times_seen(graph) > 1 or (not self.buckets and situation.has_lasted(self._members[-1].graph)):
            return False
        self._watched += 1
        if self._watched >= SHAPES_THAT_SHOW_A_RANGE - 1 and self._watched * SHAPES_THAT_SHOW_A_RANGE > self._served:
            return False
        self._members.append(situation.member)
        self._misses += 1
        return True

    def extended(
        self, situation: Situation, is_patient: bool, is_preparing: bool, is_in_pieces: bool = False
    ) -> Choice | None:
        """For a job that no bucket covers: a new one, if its sizes have been seen to change."""
        member = situation.member
        if self._times_seen(member.graph) and not self.buckets and self._watched < SHAPES_THAT_SHOW_A_RANGE - 1:
            return None
        if not self.buckets and self._members and situation.has_lasted(self._members[-1].graph):
            self._misses = 0  # so the new sizes are likely to last too
        self._members.append(member)
        self._misses += 1
        if self._misses < (3 if is_patient and size_of(member.graph) <= LARGEST_QUICK_COMPILE else 2):
            return None
        if is_in_pieces and self._misses <= MOST_STEADY_SHAPES:  # one step can have the same ops in several sizes
            return None
        if self._refusals > 2 and self._misses & (self._misses - 1):  # try again ever more rarely
            return None
        known = (fit for fit in reversed(self._cost) if fit.variables_of(member.graph, member.numbers))
        if (fit := next(known, None)) is not None and (choice := self._grown(situation, fit, is_preparing)):
            return choice
        everyone = [*filter(None, [self._largest]), *self._members]
        for members in [everyone, everyone[-2:]][: 1 + (len(everyone) > 2)]:
            try:
                fit = Fit(members)
            except Unbounded as refusal:
                self.refusal = refusal
                continue
            if fit.seen and (choice := self._grown(situation, fit, is_preparing)):
                return choice
        self._refusals += 1
        return None

    def _times_seen(self, graph: Graph) -> int:
        sizes = list(map(_outlined, graph.plans))
        return sum(list(map(_outlined, member.graph.plans)) == sizes for member in self._members)

    def _grown(self, situation: Situation, fit: Fit, is_preparing: bool) -> Choice | None:
        if (values := fit.variables_of(situation.graph, situation.numbers)) is None:
            self.refusal = Unbounded("one of its views wraps around its storage's rows", 0)
            return None
        cost = self._cost.get(fit) or Cost(fit, situation.products_skip_padding)
        most = tuple(map(max, self._most.get(fit, values), values, map(max, fit.seen)))
        # A size that has often been at its largest, such as a full batch, needs no room above that.
        is_capped = [seen.count(top) > 1 and seen[-1] <= top for seen, top in zip(fit.seen, most)]
        for headroom, growth in ({1: math.inf} if is_preparing else _HEADROOMS).items():
            roomy = [top if capped else rounded_up(top * headroom, 4) for top, capped in zip(most, is_capped)]
            if cost.at(roomy) <= max(growth * cost.at(most), situation.idle_work * len(fit.forms) // 4):
                break
        if not (self.buckets or is_preparing) and cost.at(roomy) > _WORTH_KEEPING * cost.at(most):
            roomy = [min(bound, _likely_top(seen) or bound) for bound, seen in zip(roomy, fit.seen)]
        self._cost[fit], self._most[fit] = cost, most
        choice = self._add(situation, fit, self._with_bounds_of_inputs(situation, fit, values, roomy), values)
        for unused in self._cost.keys() - {bucket.fit for bucket in self.buckets}:
            del self._cost[unused], self._most[unused]
        return choice

    def _with_bounds_of_inputs(self, situation: Situation, fit: Fit, values: Sizes, bounds: list[int]) -> Sizes:
        """Inputs that are padded already stay as they are, unless their padding costs more than a copy."""
        for variable, copying in situation.bounds_of_inputs(fit, values).items():
            bound = max(copying, key=copying.__getitem__)
            kept = [*bounds[:variable], bound, *bounds[variable + 1 :]]
            saved = copying[bound] - copying[bounds[variable]]
            if self._cost[fit].at(kept) <= _WORTH_KEEPING * self._cost[fit].at(bounds) + saved:
                bounds = kept
        return tuple(bounds)

    def _add(self, situation: Situation, fit: Fit, bounds: Sizes, values: Sizes) -> Choice | None:
        try:
            bucket = situation.bucket(fit, bounds, self._cost[fit].at(bounds))
        except Unbounded as refusal:
            self.refusal = refusal
            return None
        if not (all(map(operator.le, values, bounds)) and bucket.holds(values)):
            self.refusal = Unbounded("its sizes are related in a way that was not foreseen", 0)
            return None
        self.buckets.append(bucket)
        self.refusal, self._wanted, self._served, self._watched = None, None, 0, 0
        self._recent.clear()
        return Choice(bucket, values)


def _likely_top(seen: Sizes) -> int | None:
    """Of a size that has been seen often enough, and that is not just growing."""
    if len(seen) < SHAPES_THAT_SHOW_A_RANGE or list(seen) == sorted(seen):
        return None
    return rounded_up(max(seen) + 1.5 * (max(seen) - min(seen)) / (len(seen) - 1), 8)


class Families:
    def __init__(self) -> None:
        self._families = Cache[Hashable, Family](256)
        self._cuts = Cache[Graph, int](256)
        self.sizes_change = False  # whether any has been padded, or would have been but for one of its ops

    def note_cut(self, graph: Graph) -> None:
        self._cuts.put(graph, self._cuts.get(graph, 0) + 1)

    def has_lasted(self, graph: Graph) -> bool:
        return self._cuts.get(graph, 0) >= RUNS_UNTIL_STEADY

    def of(self, graph: Graph) -> Family:
        plans, sources, phases = zip(*graph.nodes)
        for plan in set(plans):
            outlines.outlined(plan)
        key = (next(zip(*map(_outlined, plans))), sources, phases, graph.outputs)
        return self._families.find(key) or self._families.put(key, Family())
