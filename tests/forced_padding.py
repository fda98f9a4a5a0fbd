"""Pads every graph the first time that it is seen, and fills the padding with what does the most harm."""

import collections
import itertools
from types import SimpleNamespace

import numpy as np

from torch_pjrt._device import decomposing
from torch_pjrt._execute import padded_jobs, scheduling, values
from torch_pjrt._ir.plans import ForeachPlan
from torch_pjrt._schedule import choosing
from torch_pjrt._schedule.schedules import Allowed, Padded
from torch_pjrt._shapes.buckets import bucket_for
from torch_pjrt._shapes.fitting import Fit, Member, Unbounded
from torch_pjrt._shapes.rules import arrays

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
    plans = [plan for plan in job.graph.plans if not plan.sized.pattern.is_rigid]
    views = [view for plan in job.graph.plans if hasattr(plan, "operands") for view in plan.views]
    if not any(size > 1 for view in views if view.numel for size in view.sizes) and len(plans) == len(job.graph.plans):
        return []
    sizes = sorted({size for plan in plans for size in plan.sized.sizes if size > 1}, reverse=True)
    own = [size for size in sizes if any(size in view.sizes for view in views)]
    fewer = [set(sizes) - {size} for size in sizes[::-1][:MOST_ATTEMPTS]] if len(sizes) > 2 else []
    return [set(sizes), *fewer, *({size} for size in own[:MOST_ATTEMPTS] if len(sizes) > 1)]


def _padded_at_once(job, key):
    for position, plan in enumerate(job.graph.plans):
        refusal = Unbounded("", position) if isinstance(plan, ForeachPlan) else None
        if apart := choosing._with_foreach_apart(scheduling._request(job, key), refusal):
            return apart
    reasons = []
    for number, chosen in enumerate(_choices(job)):
        try:
            fit = Fit([Member(job.graph, job.numbers, key.types)], lambda column, chosen=chosen: column[0] in chosen)
            variables = fit.variables_of(job.graph, job.numbers)
            if not variables:
                raise Unbounded(f"{job.graph.plans[-1].name} has no formulas", 0)
            bounds = tuple(size + spare for size, spare in zip(variables, itertools.cycle([3, 1, 2])))
            bucket = bucket_for(fit, bounds, variables, job.numbers)
        except Unbounded as refusal:
            reasons.append(str(refusal))
            continue
        outcomes["some" if number else "all"] += 1
        return Padded("a test asks for it", fit, bounds, variables, bucket)
    outcomes.update(reasons[-1:])
    job.allowed &= Allowed.BLOCKS
    return None


def install(set_attribute):
    """With `setattr`, or that of pytest's monkeypatch."""
    exact, chosen = padded_jobs.exact, scheduling._chosen

    def noted_exact(job, padding):
        if job.error is not None:
            raise AssertionError("a padded program could not be run") from job.error
        return exact(job, padding)

    def chosen_at_once(state, job, key, runs):
        may_pad = scheduling.policy().pads and Allowed.PADDING in job.allowed
        return (may_pad and _padded_at_once(job, key)) or chosen(state, job, key, runs)

    class Everything:
        def __contains__(self, _):
            return True

    set_attribute(scheduling, "_chosen", chosen_at_once)
    set_attribute(padded_jobs, "exact", noted_exact)
    set_attribute(decomposing, "state_of", lambda _: SimpleNamespace(history=SimpleNamespace(resized_ops=Everything())))
    set_attribute(values, "blank", poisoned)
    set_attribute(arrays, "unused", poison)
