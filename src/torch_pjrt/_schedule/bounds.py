"""Chooses the bounds that a graph is padded to.

A family starts with one roomy bucket. A tighter one is added once it would have saved what its compile costs, and a
size that keeps coming back gets an exact program.
"""

import contextlib
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence

from torch_pjrt._ir.array_types import ArrayType
from torch_pjrt._schedule.blocks import size_of
from torch_pjrt._schedule.history import Past
from torch_pjrt._schedule.policy import Policy
from torch_pjrt._schedule.schedules import Padded, Request, Whole
from torch_pjrt._shapes import shardings
from torch_pjrt._shapes.bounded import Storage
from torch_pjrt._shapes.buckets import is_padded_as
from torch_pjrt._shapes.families import Family
from torch_pjrt._shapes.fitting import Fit, Unbounded
from torch_pjrt._shapes.formulas import Sizes, rounded_up, shape_at


class _Costs:
    """The work of one job at any bounds."""

    def __init__(self, request: Request, fit: Fit, variables: Sizes, policy: Policy) -> None:
        self.fit, self.variables, self._policy = fit, variables, policy
        self._skips = policy.products_skip_padding and not request.is_on_mesh
        self.idle = policy.work_of_recording * len(fit.forms)  # this much takes no longer than recording does
        launch = policy.tensors_like_a_launch * policy.work_of_recording
        # Of padded inputs, to another bucket. Each counts twice, since in a loop the results are moved back.
        self._copies: list[tuple[Storage, ArrayType, int]] = [
            (storage, each, 2 * types.count(each) * (launch + 2 * math.prod(each.shape)))
            for storage, indices in fit.inputs_by_storage.items()
            for types in [[request.types[index] for index in indices]]
            for each in dict.fromkeys(types)
            if each is not None and each.sizes
        ]

    def running(self, bounds: Sequence[int]) -> int:
        return self.fit.work_at(bounds, self._skips)

    def in_all(self, bounds: Sizes) -> int:
        """Return the work, with that of copying the inputs that are padded otherwise."""
        copied = (work for s, each, work in self._copies if not is_padded_as(each, s, bounds, self.variables))
        return self.running(bounds) + sum(copied)

    def like_inputs(self, bounds: list[int], outgrown: Collection[int] = ()) -> Sizes:
        """Return these bounds, but with those that padded inputs have, unless their padding costs more than a copy."""
        copying = defaultdict[int, Counter[int]](Counter)  # by variable and bound
        for storage, each, work in self._copies:
            if shape_at(storage.shape, self.variables) == each.sizes:
                for formula, bound in zip(storage.shape, each.shape):
                    for variable in formula.variables:
                        copying[variable][bound] += work
        for variable, works in copying.items():
            ((bound, work),) = works.most_common(1)
            kept, saved = [*bounds[:variable], bound, *bounds[variable + 1 :]], work - works[bounds[variable]]
            if (
                bound not in outgrown
                and self.running(kept) <= self._policy.growth_to_keep_bounds * self.running(bounds) + saved
            ):
                bounds = kept
        return tuple(bounds)


def in_known_bucket(request: Request, past: Past, policy: Policy) -> Padded | Whole:
    """Return the schedule of a graph that one of its family's buckets covers."""
    family = past.family
    assert family is not None
    by_fit = {fit: _Costs(request, fit, values, policy) for fit, values in {b.fit: v for b, v in past.covers}.items()}
    ranks = [(bucket.has_failed, by_fit[bucket.fit].in_all(bucket.bounds)) for bucket, _ in past.covers]
    (bucket, values), (_, work) = past.covers[ranks.index(min(ranks))], min(ranks)
    fit, costs = bucket.fit, by_fit[bucket.fit]
    known = Padded("a bucket covers its sizes", fit, bucket.bounds, values, bucket)
    if not request.is_preparing:
        if family.is_prepared and not bucket.has_failed:
            return known
        if _keeps_coming_back(family, policy):
            return Whole("its sizes keep coming back")
    compiling = (len(fit.forms) + policy.ops_of_any_compile) * policy.tensors_like_compiling_an_op
    of_all, of_these = family.tight_bounds(fit, values)
    # This run's copies say nothing of the earlier runs with other sizes, most of which had none.
    candidates = [
        (of_all, costs.running(bucket.bounds), family.growth[fit].settled_runs),
        (of_these, work, family.runs_within[fit, of_these]),
    ]
    for tight, spent, runs in candidates[request.is_preparing or bucket.has_failed :]:
        saving = spent - costs.running(tight)
        if request.is_preparing:
            is_wasteful = saving > max(costs.running(tight), costs.idle)
        else:
            is_wasteful = saving * runs > compiling * policy.work_of_recording
        if family.refusal is None and (is_wasteful or bucket.has_failed):
            bounds = costs.like_inputs(list(tight))
            if not any(each.fit is fit and each.bounds == bounds for each in family.buckets):
                return Padded("tighter bounds are worth a compile", fit, bounds, values)
    return Whole("its padded program cannot be run") if bucket.has_failed else known


def _keeps_coming_back(family: Family, policy: Policy) -> bool:
    """Return whether the latest size is a favourite, or one of a few that have long been the only ones."""
    recent = list(family.recent)
    earlier = set(recent[: -policy.runs_until_steady])
    is_steady = len(earlier) <= policy.most_steady_sizes and earlier.issuperset(recent)
    return is_steady or recent.count(recent[-1]) > policy.runs_of_a_favourite


def in_new_bucket(request: Request, past: Past, policy: Policy) -> Padded | None:
    """Return new bounds for a graph whose sizes have been seen to change. Raise Unbounded if none can serve it."""
    family = past.family
    if family is None or not past.is_miss or family.misses < _sizes_before_padding(request, policy):
        return None
    if family.refusals > 2 and family.misses & (family.misses - 1):  # try again ever more rarely
        return None
    for fit in _fits(family):
        if (values := fit.variables_of(request.graph, request.numbers)) is not None:
            if request.is_on_mesh and fit.would_gather(request.types, values):
                raise Unbounded(shardings.SPLIT_VARIES, 0)
            costs = _Costs(request, fit, values, policy)
            return Padded("its sizes change", fit, _roomy(costs, family, request, policy), values)
    if fit.seen:
        raise Unbounded("one of its views wraps around its storage's rows", 0)
    return None


def _sizes_before_padding(request: Request, policy: Policy) -> int:
    if request.is_preparing or any(each is not None and each.sizes for each in set(request.types)):
        return policy.sizes_before_padding
    if request.ends_at_collective:
        return policy.most_steady_sizes + 1
    return policy.sizes_before_padding + (size_of(request.graph) <= policy.largest_quick_compile)


def _fits(family: Family) -> Iterator[Fit]:
    """Yield the formulas to try: those in use, those of all the members, and those of the last two."""
    yield from reversed(family.most)
    everyone = [*filter(None, [family.largest]), *family.members]
    if len(everyone) > 2:
        with contextlib.suppress(Unbounded):
            yield Fit(everyone)
    yield Fit(everyone[-2:])


def _roomy(costs: _Costs, family: Family, request: Request, policy: Policy) -> Sizes:
    most = family.most_with(costs.fit, costs.variables)
    # A size that has often been at its largest, such as a full batch, needs no room above that.
    is_capped = [seen.count(top) > 1 and seen[-1] <= top for seen, top in zip(costs.fit.seen, most)]
    for headroom, growth in [(1, math.inf)] if request.is_preparing else policy.headrooms:
        bounds = [top if capped else rounded_up(top * headroom, 4) for top, capped in zip(most, is_capped)]
        if costs.running(bounds) <= max(growth * costs.running(most), costs.idle // 4):
            break
    # A size that is one more than another, as a cache's is after a token, gets the same bound, to be fed back as it is.
    for shorter, longer in itertools.permutations(range(len(bounds)), 2):
        if all(size + 1 == other for size, other in zip(costs.fit.seen[shorter], costs.fit.seen[longer])):
            bounds[shorter] = bounds[longer] = max(bounds[shorter], bounds[longer])
    return costs.like_inputs(bounds, {bound for bucket in family.buckets for bound in bucket.bounds})
