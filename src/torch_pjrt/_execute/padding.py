"""Turns a job whose sizes keep changing into one that runs on padded arrays, and back."""

import contextlib
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from torch_pjrt._execute import arrivals, values
from torch_pjrt._execute.bounded_ops import Ranges, bounded_plan
from torch_pjrt._execute.jobs import Job, Padding, Split
from torch_pjrt._execute.state import DeviceState, state_of
from torch_pjrt._graph.array_types import ArrayType
from torch_pjrt._graph.bounded import BoundedConstraint, BoundedPlan, Form, Storage
from torch_pjrt._graph.formulas import shape_at
from torch_pjrt._graph.graph import Graph, Node
from torch_pjrt._graph.plans import ForeachPlan
from torch_pjrt._lowering import dtypes
from torch_pjrt._padding import expressions
from torch_pjrt._padding.expressions import Range
from torch_pjrt._passes import parts, shardings
from torch_pjrt._passes.families import Bucket, Choice, Family
from torch_pjrt._passes.fitting import Fit, Member, Unbounded
from torch_pjrt._passes.refinement import Sizes
from torch_pjrt._runtime import client, events, settings
from torch_pjrt._shim import native

# These are in the time that the host takes for one tensor of a step.
_COMPILING_A_STEP, _RECORDING_A_NODE = 1000, 1
_SPLIT_VARIES = "a tensor is split over devices along an axis whose size varies"
_prepared: ContextVar[set[Family] | None] = ContextVar("prepared", default=None)


@contextlib.contextmanager
def preparing() -> Iterator[None]:
    """In here, buckets are compiled as soon as they would save much. Afterwards their families get no finer ones."""
    families: set[Family] = set()
    token = _prepared.set(families)
    try:
        yield
    finally:
        _prepared.reset(token)
    for family in families:
        family.is_prepared = True


def is_preparing() -> bool:
    return _prepared.get() is not None


def may_pad(job: Job) -> bool:
    is_wanted = settings.pads and settings.mode != "eager" and not job.stays_exact and job.padding is None
    return is_wanted and not job.is_block


def in_known_bucket(family: Family, job: Job) -> Job | None:
    """If it has earned an exact program instead, it is marked so."""
    if not family.buckets:
        return None
    choice = family.served(_Situation(job), _note_preparation(family))
    job.stays_exact = choice is True
    if isinstance(choice, Choice) and _has_split_that_varies(job, choice.bucket.fit, choice.variables):
        return None
    return padded(job, choice) if isinstance(choice, Choice) else None


def is_watched(state: DeviceState, family: Family, job: Job) -> bool:
    """Whether to replay it, so that its family's bounds can be chosen from more sizes."""
    watches = family.watches(_Situation(job))
    state.families.sizes_change |= watches
    return watches


def in_new_bucket(state: DeviceState, family: Family, job: Job) -> Job | None:
    is_preparing = _note_preparation(family)
    is_patient = not (state.families.sizes_change or is_preparing)
    is_in_pieces = arrivals.has_peers and not is_preparing
    choice = family.extended(_Situation(job), is_patient, is_preparing, is_in_pieces)
    if choice is None:
        if family.refusal is not None and not isinstance(job.graph.plans[family.refusal.position], ForeachPlan):
            cause = f"its sizes change, but it cannot be padded: {family.refusal}"
            events.report("unpadded", cause, job.line(family.refusal.position))
            state.families.sizes_change = True
        return None
    state.families.sizes_change = True
    return padded(job, choice)


def with_foreach_apart(family: Family, job: Job) -> list[Job] | None:
    """For a graph that cannot be padded as it is, because the sizes in a foreach op vary."""
    if family.refusal is None or not isinstance(job.graph.plans[family.refusal.position], ForeachPlan):
        return None
    steps = list(job.graph.single_steps())
    if tuple([step.plan for step in steps]) == job.graph.plans:
        return None
    return Split(job.graph, parts.split([steps], job.graph.outputs)).jobs_for(job)


def _has_split_that_varies(job: Job, fit: Fit, variables: Sizes) -> bool:
    given = ((job.inputs[index].type, storage) for index, storage in fit.inputs.items())
    return ArrayType.any_on_mesh and any(
        each is not None and shardings.is_split_where_it_varies(each, storage.shape, variables)
        for each, storage in given
    )


def _note_preparation(family: Family) -> bool:
    if (families := _prepared.get()) is not None:
        families.add(family)
    return families is not None


class _Situation:
    def __init__(self, job: Job) -> None:
        self.job, self.graph, self.numbers = job, job.graph, job.numbers
        self.member = Member(job.graph, job.numbers, job.types)
        unit = client.platform().work_of_recording
        self._inputs: dict[Fit, Counter[tuple[Storage, Any]]] = {}
        self.step_cost, self.idle_work = _COMPILING_A_STEP * unit, _RECORDING_A_NODE * unit
        self.products_skip_padding = client.platform().products_skip_padding() and not ArrayType.any_on_mesh

    def has_lasted(self, graph: Graph) -> bool:
        return state_of(self.job.device).families.has_lasted(graph)

    def _padded_inputs(self, fit: Fit) -> Counter[tuple[Storage, Any]]:
        if fit not in self._inputs:
            pairs = Counter(zip(fit.inputs.values(), map(self.member.types.__getitem__, fit.inputs)))
            self._inputs[fit] = Counter({pair: count for pair, count in pairs.items() if pair[1] and pair[1].sizes})
        return self._inputs[fit]

    def bounds_of_inputs(self, fit: Fit, variables: Sizes) -> Mapping[int, Counter[int]]:
        found = defaultdict[int, Counter[int]](Counter)
        for (storage, each), count in self._padded_inputs(fit).items():
            if shape_at(storage.shape, variables) == each.sizes:
                for formula, bound in zip(storage.shape, each.shape):
                    for variable in formula.variables:
                        found[variable][bound] += count * _work_of_copying(each)
        return found

    def copying_cost(self, bucket: Bucket, variables: Sizes) -> int:
        inputs = self._padded_inputs(bucket.fit).items()
        return sum(
            n * _work_of_copying(each) for (s, each), n in inputs if not _fits(each, s, bucket.bounds, variables)
        )

    def bucket(self, fit: Fit, bounds: Sizes, work: int) -> Bucket:
        if _has_split_that_varies(self.job, fit, fit.variables_of(self.graph, self.numbers) or ()):
            raise Unbounded(_SPLIT_VARIES, 0)
        bucket = bucket_for(fit, bounds, work, self.numbers)
        if events.listeners:
            position = next(position for position, form in enumerate(fit.forms) if form)
            events.report("pad", describe(bucket), self.job.line(position))
        return bucket


def _work_of_copying(array_type: ArrayType) -> int:
    """Of taking an array through the host, where it is padded."""
    platform = client.platform()
    return 4 * platform.work_of_recording + math.prod(array_type.shape) * platform.work_of_copying


def bucket_for(fit: Fit, bounds: Sizes, work: int, numbers: Sequence[Any]) -> Bucket:
    graph, plans, nodes = fit.example, dict[Form, BoundedPlan](), []
    for step, form in zip(graph.steps(), fit.forms):
        if (storage := fit.constrained.get(step.position)) is not None:
            if shardings.is_split_where_it_varies(step.plan.type, storage.shape, [seen[-1] for seen in fit.seen]):  # type: ignore[attr-defined]
                raise Unbounded(_SPLIT_VARIES, step.position)
            nodes.append(Node(_constraint_for(step.plan, storage, fit, bounds), step.sources, step.phase))
            continue
        if form is None:
            nodes.append(graph.nodes[step.position])
            continue
        if form not in plans:
            plans[form] = _plan_for(form, fit, bounds, [numbers[index] for index in step.numbers], step.position)
        nodes.append(Node(plans[form], (*step.sources, ~graph.inputs), step.phase))
    conditions = list(dict.fromkeys(each for plan in plans.values() for each in plan.conditions))

    def holds(variables: Sizes) -> bool:
        named = expressions.named(variables)
        return all(expressions.as_number(each, named) for each in conditions)

    return Bucket(fit, bounds, Graph(tuple(nodes), graph.inputs + 1, graph.outputs), holds, work)


def _constraint_for(plan: Any, storage: Storage, fit: Fit, bounds: Sizes) -> BoundedConstraint:
    sizes, shape = shape_at(storage.shape, [seen[-1] for seen in fit.seen]), shape_at(storage.shape, bounds)
    sharding = shardings.carried_over(plan.type.sharding, plan.type.shape, sizes, shape)
    array_type = ArrayType.of(jax.ShapeDtypeStruct(shape, dtypes.to_numpy(storage.dtype)), sharding)
    return BoundedConstraint(plan.device, array_type, storage)


def _plan_for(form: Form, fit: Fit, bounds: Sizes, numbers: Sequence[Any], position: int) -> BoundedPlan:
    """A lowering that compares a size with a number can tell the answer only within a narrower range."""
    least = list(map(min, fit.seen))
    attempts: dict[Ranges, None] = dict.fromkeys(
        tuple(Range(min(low, bound), bound) for low, bound in zip(lows, bounds))
        for lows in ([2] * len(bounds), [1 << low.bit_length() - 1 for low in least], least)
    )
    errors = []
    for ranges in attempts:
        try:
            return bounded_plan(form, ranges, numbers)
        except Exception as error:
            errors.append(error)
    summary = expressions.with_names(str(errors[0]).strip().partition("\n")[0])
    raise Unbounded(f"{form.example.name} needs fixed sizes ({summary})", position) from errors[0]


def describe(bucket: Bucket) -> str:
    ranges = [
        f"n{variable} ({', '.join(map(str, sorted(set(seen))))}) to {bound}"
        for variable, (seen, bound) in enumerate(zip(bucket.fit.seen, bucket.bounds))
    ]
    first = next(plan for plan in bucket.graph.plans if isinstance(plan, BoundedPlan))
    return f"sizes that vary are padded, {', '.join(ranges)}, starting with {first}"


def _fits(array_type: ArrayType, storage: Storage, bounds: Sizes, variables: Sizes) -> bool:
    return (
        array_type.shape == shape_at(storage.shape, bounds)
        and (array_type.sizes or array_type.shape) == shape_at(storage.shape, variables)
        and array_type.dtype == dtypes.to_numpy(storage.dtype)
    )


def padded(job: Job, choice: Choice) -> Job:
    """It takes over from `job` as the reader of its inputs."""
    bucket, variables = choice
    fits = functools.cache(lambda each, storage: each is None or _fits(each, storage, bucket.bounds, variables))
    misfits = [index for index, storage in bucket.fit.inputs.items() if not fits(job.inputs[index].type, storage)]
    sizes = values.value_with(np.array(variables, np.int32), client.sharding_of(job.device), pinned=True)
    native.start_reading([sizes])
    return replace(
        job,
        graph=bucket.graph,
        inputs=[*job.inputs, sizes],
        spent=job.spent | {len(job.inputs)},
        varying=job.varying | bucket.fit.varying_numbers,
        padding=Padding(bucket, variables, job.graph, misfits),
    )


def pad_inputs(job: Job) -> None:
    """Give it padded copies of the inputs that need them, which are settled. On the device, each size would compile."""
    padding = job.padding
    assert padding is not None
    inputs = list(job.inputs)
    for index in padding.misfits:
        storage, old = padding.bucket.fit.inputs[index], inputs[index]
        sizes, dtype = shape_at(storage.shape, padding.variables), dtypes.to_numpy(storage.dtype)
        array = values.blank(shape_at(storage.shape, padding.bucket.bounds), dtype)
        array[tuple(map(slice, sizes))] = (
            np.ascontiguousarray(values.on_host(old)).reshape(-1).view(dtype).reshape(sizes)
        )
        sharding = shardings.carried_over(old.type.sharding, old.type.sizes or old.type.shape, sizes, array.shape)
        inputs[index] = new = values.value_with(client.put(array, sharding) if old.type.on_mesh else array, sharding)
        new.type, new.failure = new.type.holding(sizes), old.failure
    native.start_reading(inputs)
    native.stop_reading(job.inputs)
    job.inputs, job.spent, padding.misfits = inputs, job.spent.union(padding.misfits), []


def exact(job: Job) -> Job:
    """For a padded job, or a part of one, that met a failure or cannot be run. The other parts follow."""
    padding = job.padding
    assert padding is not None
    padding.is_given_up = True
    if job.error is not None and not padding.bucket.has_failed:
        padding.bucket.has_failed = True
        summary = str(job.error).strip().partition("\n")[0]
        events.report("unpadded", f"its padded program cannot be run: {summary}", job.line(0))
    return replace(job, graph=exact_graph(job), padding=None, stays_exact=True, error=None, has_output_types=False)


def exact_graph(job: Job) -> Graph:
    """Return a padded job's graph with the plans that were recorded."""
    assert job.padding is not None
    plans = dict(zip(job.padding.bucket.graph.plans, job.padding.exact_graph.plans))
    nodes = [
        Node(plans.get(plan, plan), sources[:-1] if isinstance(plan, BoundedPlan) else sources, phase)
        for plan, sources, phase in job.graph.nodes
    ]
    return Graph(tuple(nodes), job.graph.inputs, job.graph.outputs)
