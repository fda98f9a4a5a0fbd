"""Asks for a job's schedule, and notes in the device's history what came of it. It chooses nothing."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import replace

from torch_pjrt._execute import replay
from torch_pjrt._execute.jobs import Job, Kind
from torch_pjrt._execute.state import DeviceState
from torch_pjrt._ir.graph import Key
from torch_pjrt._passes import differences, shardings
from torch_pjrt._runtime import client, events, settings, source
from torch_pjrt._runtime.memory import Needs
from torch_pjrt._schedule import choosing
from torch_pjrt._schedule.history import Past
from torch_pjrt._schedule.policy import Policy
from torch_pjrt._schedule.schedules import Allowed, Blocks, Padded, Parts, Replay, Request, Schedule, Whole
from torch_pjrt._shapes.buckets import bucket_for
from torch_pjrt._shapes.families import Family
from torch_pjrt._shapes.fitting import Unbounded

_HAS_PROGRAM = Whole("it was compiled before")
_prepared: ContextVar[set[Family] | None] = ContextVar("prepared", default=None)
_policy = functools.cache(Policy)


def policy() -> Policy:
    platform = client.platform()
    return _policy(
        replays=settings.mode == "auto" and platform.is_host,
        pads=settings.pads and settings.mode != "eager",
        products_skip_padding=platform.products_skip_padding(),
        work_of_recording=platform.work_of_recording,
    )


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


def schedule_of(state: DeviceState, job: Job, key: Key) -> Schedule:
    """Return the job's schedule. The first call for a job counts as a run of its graph."""
    if job.schedule is None:
        runs = 1 if job.kind is Kind.BLOCK else state.history.count_run(job.graph)
        job.schedule = _standing(state, job, key, runs) or _chosen(state, job, key, runs)
        if events.schedule_listeners and job.kind is not Kind.BLOCK:
            events.report("schedule", f"{len(job.graph.plans)} ops: {job.schedule}", job.line(-1))
    return job.schedule


def keep(state: DeviceState, job: Job, key: Key, schedule: Parts) -> Parts:
    """Have the graph's later jobs run in these parts too."""
    return state.splits.put(_split_key(job, key), schedule)


def for_memory(state: DeviceState, job: Job, key: Key, needs: Needs) -> Parts | None:
    """Return the chunks that take the place of a program which has just been built, if any do."""
    if (
        chunks := choosing.for_memory(_request(job, key), needs.temporary, needs.total - needs.temporary, policy())
    ) is None:
        return None
    events.report("cut", str(chunks), job.line(chunks.split.parts[1].positions[0]))
    del state.programs[key]
    return keep(state, job, key, chunks)


def _split_key(job: Job, key: Key) -> tuple[Key, bool]:
    return key, job.cut.region is None


def _standing(state: DeviceState, job: Job, key: Key, runs: int) -> Schedule | None:
    standing: Schedule | None = state.splits.find(_split_key(job, key)) if state.splits else None
    if standing is None:
        return _HAS_PROGRAM if key in state.programs else None
    if type(standing) is Blocks and runs >= standing.until:
        standing = choosing.next_tier(standing, runs, policy())
        del state.splits[_split_key(job, key)]
        if isinstance(standing, Parts):
            keep(state, job, key, standing)
    return standing


def _request(job: Job, key: Key) -> Request:
    meshes, allowed = shardings.mesh_shardings(job.graph, key.types), job.allowed
    is_preparing = _prepared.get() is not None
    if meshes:
        allowed &= ~Allowed.BLOCKS
    # Processes that share a mesh must all run one program, whatever else each has seen.
    if not all(sharding.is_fully_addressable for sharding in meshes):
        allowed &= ~Allowed.PADDING
    # Collectives cut a step into many small and similar graphs, which all come back.
    if meshes or key.options or is_preparing or job.cut.is_for_collective or not replay.can_read(job):
        allowed &= ~Allowed.REPLAY
    facts = bool(meshes), job.cut.is_for_collective, is_preparing
    return Request(job.graph, job.numbers, key.types, allowed, job.varying, *facts)


def _chosen(state: DeviceState, job: Job, key: Key, runs: int) -> Schedule:
    request, rules = _request(job, key), policy()
    past = state.history.observe(request, runs, rules)
    schedule = choosing.schedule(request, past, rules)
    if (family := past.family) is not None:
        if (prepared := _prepared.get()) is not None:
            prepared.add(family)
        if isinstance(schedule, Padded) and schedule.bucket is None:
            schedule = _with_new_bucket(job, schedule, family, request, past)
        if (refusal := schedule.refusal) is not None:
            state.history.note_refusal(family, refusal)
            if type(schedule) is not Parts:
                events.report(
                    "unpadded", f"its sizes change, but it cannot be padded: {refusal}", job.line(refusal.position)
                )
    if isinstance(schedule, Replay) or (isinstance(schedule, Parts) and schedule.replays):
        state.history.variants_of(job.graph.ops).were_replayed = True
    if isinstance(schedule, Whole | Blocks) and Allowed.PADDING in job.allowed and not past.covers:
        _note_compile(state, job, None if family is None else family.refusal)
    return keep(state, job, key, schedule) if isinstance(schedule, Blocks) else schedule


def _with_new_bucket(job: Job, schedule: Padded, family: Family, request: Request, past: Past) -> Schedule:
    """Only tracing shows whether each op can be padded. If one cannot, the schedule is asked again."""
    try:
        bucket = bucket_for(schedule.fit, schedule.bounds, schedule.variables, job.numbers)
    except Unbounded as refusal:
        family.refusal = refusal
        return replace(choosing.schedule(request, replace(past, is_miss=False), policy()), refusal=refusal)
    family.add(bucket, schedule.variables)
    if events.listeners:
        events.report("pad", str(bucket), job.line(next(i for i, form in enumerate(bucket.fit.forms) if form)))
    return replace(schedule, bucket=bucket)


def _note_compile(state: DeviceState, job: Job, refusal: Unbounded | None) -> None:
    """Count it, and warn the first time that the same ops have had too many shapes."""
    history, graph = state.history, job.graph
    if settings.mode == "eager" or (job.cut.is_for_collective and refusal is None):
        return
    previous, variants = history.note_compile(graph, policy()), history.variants_of(graph.ops)
    is_news = not (history.has_warned or variants.were_replayed or previous is None or previous.nodes == graph.nodes)
    if previous is not None and is_news and variants.compiled >= policy().variants_before_warning:
        history.has_warned = True
        cause, position = differences.between_nodes(previous.nodes, graph.nodes)
        why = "" if refusal is None else f" They cannot be padded: {refusal}."
        warnings.warn(
            f"torch_pjrt has compiled the same ops for {variants.compiled} different shapes or settings. The last "
            f"time, {cause}, at {source.describe(job.line(position))}.{why} A few fixed sizes would compile less. "
            "`with torch_pjrt.explain():` shows the cause of each compile.",
            stacklevel=2,
        )
