"""Pads every graph the first time that it is seen, and fills the padding with what does the most harm."""

import collections
import itertools

import numpy as np

from torch_pjrt._execute import padding, values
from torch_pjrt._graph import outlines
from torch_pjrt._graph.plans import ForeachPlan
from torch_pjrt._padding import arrays
from torch_pjrt._passes.families import Choice
from torch_pjrt._passes.fitting import Fit, Member, Unbounded
from torch_pjrt._record import planner

MOST_ATTEMPTS = 6
outcomes = collections.Counter()  # of graphs that have sizes: "all" or "some" of them were bounded, or why none was


def poison(dtype):
    if dtype.kind == "b":
        return np.ones((), dtype)
    return np.array(np.iinfo(dtype).max // 3 if dtype.kind in "iu" else np.nan).astype(dtype)


def poisoned(shape, dtype):
    array = np.full(shape, poison(dtype))
    if dtype.kind == "i":
        array.reshape(-1)[::2] *= -1
    return array


def _choices(job):
    """Which sizes to treat as varying: all, then all but one, then a single one."""
    plans = [plan for plan in job.graph.plans if not outlines.outlined(plan).outline.is_rigid]
    views = [view for plan in job.graph.plans if hasattr(plan, "operands") for view in outlines.views_of(plan)]
    if not any(size > 1 for view in views if view.numel for size in view.sizes) and len(plans) == len(job.graph.plans):
        return []
    sizes = sorted({size for plan in plans for size in outlines.outlined(plan).sizes if size > 1}, reverse=True)
    own = [size for size in sizes if any(size in view.sizes for view in views)]
    fewer = [set(sizes) - {size} for size in sizes[::-1][:MOST_ATTEMPTS]] if len(sizes) > 2 else []
    return [set(sizes), *fewer, *({size} for size in own[:MOST_ATTEMPTS] if len(sizes) > 1)]


def _padded_at_once(family, job):
    for position, plan in enumerate(job.graph.plans):
        if isinstance(plan, ForeachPlan) and not job.is_part:
            family.refusal = Unbounded("", position)
            return None
    reasons = []
    for number, chosen in enumerate(_choices(job)):
        try:
            fit = Fit([Member(job.graph, job.numbers, job.types)], lambda column, chosen=chosen: column[0] in chosen)
            variables = fit.variables_of(job.graph, job.numbers)
            if not variables:
                raise Unbounded(f"{job.graph.plans[-1].name} has no formulas", 0)
            bounds = tuple(size + spare for size, spare in zip(variables, itertools.cycle([3, 1, 2])))
            bucket = padding.bucket_for(fit, bounds, 0, job.numbers)
            if not bucket.holds(variables):
                raise Unbounded("its conditions do not hold", 0)
        except Unbounded as refusal:
            reasons.append(str(refusal))
            continue
        outcomes["some" if number else "all"] += 1
        return padding.padded(job, Choice(bucket, variables))
    outcomes.update(reasons[-1:])
    job.stays_exact = True
    return None


def install(set_attribute):
    """With `setattr`, or that of pytest's monkeypatch."""
    exact = padding.exact

    def noted_exact(job):
        if job.error is not None:
            raise AssertionError("a padded program could not be run") from job.error
        return exact(job)

    set_attribute(padding, "in_known_bucket", _padded_at_once)
    set_attribute(padding, "exact", noted_exact)
    set_attribute(planner, "sizes_change", lambda call: True)
    set_attribute(values, "blank", poisoned)
    set_attribute(arrays, "unused", poison)
