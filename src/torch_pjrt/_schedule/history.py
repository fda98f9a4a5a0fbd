"""Counts what a device has run. The schedule sees it through a `Past`, and changes nothing."""

import functools
import operator
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from torch_pjrt._cache import Cache
from torch_pjrt._ir.graph import Graph, ops_of
from torch_pjrt._ir.plans import Plan
from torch_pjrt._schedule import blocks
from torch_pjrt._schedule.policy import Policy
from torch_pjrt._schedule.schedules import Allowed, Request
from torch_pjrt._shapes.families import Cover, Family
from torch_pjrt._shapes.fitting import Member, Unbounded

MOST_GRAPHS = 256
_work_of = operator.attrgetter("work")


@dataclass(frozen=True)
class Past:
    """What is known of a graph that has no program. The counts include the present run."""

    runs: int = 1
    variants: int = 0  # graphs with the same ops, in other shapes or settings, that were compiled
    one_offs: int = 0  # small graphs of any kind that were compiled, and have seldom run
    family: Family | None = None
    covers: Sequence[Cover] = ()
    is_miss: bool = False  # whether the family lacks a bucket for it, and has taken it as its latest member
    lengths: int = 0  # other counts of ops, in the compiled graphs that have the same kinds of op


@dataclass(eq=False, slots=True)
class _Runs:
    count: int = 0


@dataclass
class Variants:
    """The graphs that have the same ops."""

    compiled: int = 0
    latest: Graph | None = None
    were_replayed: bool = False
    first_work: int | None = None  # a hash of each op's


class History:
    def __init__(self) -> None:
        self._runs = Cache[Graph, _Runs](MOST_GRAPHS)
        self._variants = Cache[int, Variants](MOST_GRAPHS)
        self._families = Cache[Hashable, Family](MOST_GRAPHS)
        self._lengths = Cache[frozenset[str], frozenset[int]](MOST_GRAPHS)
        self._small_programs = deque[_Runs](maxlen=64)
        self.resized_ops: set[str] = set()  # rigid ops that have kept a family from being padded
        self.has_warned = False

    def count_run(self, graph: Graph) -> int:
        """Count a run of the graph, and return how many it has had."""
        runs = self._runs.find(graph) or self._runs.put(graph, _Runs())
        runs.count += 1
        return runs.count

    def observe(self, request: Request, runs: int, policy: Policy) -> Past:
        """Tell the graph's family of its sizes, and return all that the schedule needs to know."""
        graph = request.graph
        one_offs = sum(each.count <= policy.most_runs_of_a_one_off for each in self._small_programs)
        lengths = len(self._lengths.get(graph.op_kinds, frozenset()) - {len(graph.plans)})
        past = functools.partial(Past, runs, self.variants_of(graph.ops).compiled, one_offs, lengths=lengths)
        if not (policy.pads and Allowed.PADDING in request.allowed):
            return past()
        key, member = graph.family, Member(graph, request.numbers, request.types)
        family = self._families.find(key) or self._families.put(key, Family(policy.recent_runs))
        family.runs += 1
        covers = family.covers_of(member)
        if request.is_on_mesh:
            covers = [each for each in covers if not each.bucket.fit.would_gather(request.types, each.variables)]
        if covers:
            family.note_covered(member, covers)
            return past(family, covers)
        if not family.buckets and family.has_seen(graph):
            return past(family)
        if (
            not family.buckets
            and family.members
            and self._count_of(family.members[-1].graph) >= policy.runs_until_steady
        ):
            family.misses = 0  # the last sizes have lasted, so these are likely to
        family.members.append(member)
        family.misses += 1
        return past(family, is_miss=True)

    def _count_of(self, graph: Graph) -> int:
        return self._runs.get(graph, _Runs()).count

    def note_refusal(self, family: Family, refusal: Unbounded) -> None:
        family.refuse(refusal)
        self.resized_ops |= refusal.rigid_ops

    def note_compile(self, graph: Graph, policy: Policy) -> Graph | None:
        """Count a new exact program. Return the last variant that had one."""
        variants = self.variants_of(graph.ops)
        previous, variants.latest = variants.latest, graph
        variants.compiled += previous is None or previous.plans != graph.plans
        self._lengths.put(graph.op_kinds, self._lengths.get(graph.op_kinds, frozenset()) | {len(graph.plans)})
        if blocks.is_small(graph, policy) and not variants.were_replayed:
            self._small_programs.append(self._runs.get(graph, _Runs()))
        return previous

    def has_first_sizes(self, plans: Sequence[Plan]) -> bool:
        """Return whether these ops have the sizes that they had when this was first asked."""
        variants, work = self.variants_of(ops_of(plans)), hash(tuple(map(_work_of, plans)))
        if variants.first_work is None:
            variants.first_work = work
        return variants.first_work == work

    def variants_of(self, ops: int) -> Variants:
        return self._variants.find(ops) or self._variants.put(ops, Variants())
