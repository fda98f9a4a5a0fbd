"""Runs a job that has collectives. Callers hold the device's lock.

If every rank holds the same job, it is one program. If not, they try again without its ends. Else it is split at its
collectives, each a program of its own. All ways make the same calls in one order, so ranks may differ at any time.
"""

import copy
import functools
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist

from torch_pjrt._cache import Cache
from torch_pjrt._execute import compiling, launching, placement, recovery, scheduling
from torch_pjrt._execute.jobs import Job, Kind
from torch_pjrt._execute.state import MOST_PROGRAMS, Queue
from torch_pjrt._execute.values import Failure, poison
from torch_pjrt._ir.graph import Graph, Key
from torch_pjrt._ir.plans import digest_of
from torch_pjrt._lowering.replicas import Groups
from torch_pjrt._passes import collectives, numbers, parts, shardings
from torch_pjrt._programs.joint import JointProgram
from torch_pjrt._runtime import events, memory, settings, watchdog
from torch_pjrt._schedule import chunks, joint
from torch_pjrt._schedule.schedules import Parts
from torch_pjrt._shim import native

_POLL_SECONDS = 0.05  # how soon a signal is answered
_MOST_SPLITS = 64


class Terms(NamedTuple):
    """What the ranks have settled on for a program that they are yet to build."""

    devices: Sequence[Any]
    groups: Sequence[Groups]  # for each of the graph's
    constants: set[int]  # the numbers that are the same on every rank, and have not changed


class Group(Protocol):
    """What a collective's plan has for its ranks. All of a process's groups share one order."""

    def start_alone(self, queue: Queue, job: Job) -> None:
        """Start a job of one collective, whose outputs then arrive."""

    def offer(
        self, groups: Sequence[Any], job: str, program: str | None, constants: Callable[[], dict[int, Any]]
    ) -> Future[Terms | bool]:
        """Offer the job to the ranks of these groups, and of theirs. True means that all now launch the program."""

    def follow(self, devices: Sequence[Any], status: Any) -> None:
        """Have later transfers come after the program that was just launched."""


@dataclass(eq=False)
class _Step:
    """What the jobs with one key, and the same inputs to donate, have in common."""

    name: str  # the same in every process
    groups: Sequence[Group]
    program: JointProgram | None = None
    program_name: str | None = None
    refusal: str | None = None


@dataclass(eq=False)
class _Offer:
    """How far a queue's first job has come."""

    job: Job
    key: Key
    donatable: frozenset[int]
    step: _Step
    answer: Future[Terms | bool] | None = None
    is_last: bool = False


@dataclass(eq=False)
class Joints:
    """What a device remembers of jobs with collectives."""

    steps: Cache[tuple[Key, frozenset[int]], _Step] = field(default_factory=lambda: Cache(MOST_PROGRAMS))
    splits: Cache[tuple[Graph, Any], parts.Split] = field(default_factory=lambda: Cache(_MOST_SPLITS))
    recent: Cache[int, deque[int]] = field(default_factory=lambda: Cache(MOST_PROGRAMS))  # graphs' hashes, by their ops
    offers: dict[Queue, _Offer] = field(default_factory=dict)


def start_alone(queue: Queue, job: Job) -> None:
    collectives.groups_of(job.graph)[0].start_alone(queue, job)
    _take_unawaited(queue, job)
    queue.jobs.popleft()
    native.stop_reading(job.inputs)


def _take_unawaited(queue: Queue, job: Job) -> bool:
    """Return whether the job has such a collective. Other ranks may then need this host to go on before they join."""
    found = {place for place in list(queue.unawaited) if place <= job.cut.start + job.places[-1]}
    queue.unawaited -= found
    return bool(found)


def advance(queue: Queue, job: Job) -> bool:
    """Take the queue's first job one move further. Return whether a flight has to be settled for that."""
    known = queue.state.joints = queue.state.joints or Joints()
    if (offer := known.offers.get(queue)) is None or offer.job is not job:
        # A rank that has failed must not take part, so it has to know.
        if any(flight.program.interface.checks for flight in queue.flights):
            return True
        if isinstance(begun := _begun(queue, job, known), str):
            return _split(queue, job, begun)
        offer = known.offers[queue] = begun
    return _make(queue, offer) if offer.answer is None else _act_on_answer(queue, offer, offer.answer)


def _begun(queue: Queue, job: Job, known: Joints) -> _Offer | str:
    """Return the job's offer, or why it makes none."""
    graph, policy = job.graph, scheduling.policy()
    if settings.checks:
        return "TORCH_PJRT_CHECK compares only one rank's own work"
    if _take_unawaited(queue, job) or job.cut.is_for_collective:
        return "the host is not to wait for the other ranks"
    recent = known.recent.find(graph.ops) or known.recent.put(graph.ops, deque(maxlen=policy.recent_joint_runs))
    recent.append(hash(graph))
    uploads = placement.uploads_of(job)
    if recovery.may_be_affected(queue, job, key := job.key()):
        return "some of it may depend on a failure"
    donatable = compiling.donatable_of(job)
    if (step := known.steps.find((key, donatable))) is None:
        if not joint.is_worth_compiling(graph, recent, job.cut.region is not None, policy):
            return "it may not come back"
        if shardings.mesh_shardings(graph, key.types):
            return "it is on a mesh"
        groups = collectives.groups_of(graph)
        order = [groups.index(plan.group) for plan in graph.plans if plan.is_collective]  # type: ignore[attr-defined]
        name = digest_of((graph.digest, order, list(map(str, key.types)), key.options, sorted(donatable)))
        step = known.steps.put((key, donatable), _Step(name, groups))
    placement.keep_uploads(job, uploads)
    return step.refusal or _Offer(job, key, donatable, step)


def _make(queue: Queue, offer: _Offer) -> bool:
    """Make the offer, once nothing but the other ranks can keep the job from being launched."""
    job, step = offer.job, offer.step
    program = step.program
    if program is not None and not program.built.done():
        compiling.wait_for(queue, program)
        return False
    if program is not None and not program.has_run and (refusal := _refusal(program)):
        step.program, step.refusal = None, refusal
        return _split(queue, job, refusal)
    if program is not None and not memory.is_free(program.needs, program.devices):
        return bool(queue.flights) or _split(queue, job, "its one program needs more memory than is free")
    name = step.program_name if program is not None and program.numbers.fits(job.numbers) else None
    constants = functools.partial(_constants, job.graph, job.numbers, None if program is None else program.numbers)
    offer.answer = step.groups[0].offer(step.groups, step.name, name, constants)
    return False


def _refusal(program: JointProgram) -> str | None:
    try:
        program.built.result()
        memory.require_fit(needs := program.needs)
    except Exception as error:  # its parts will show what is at fault
        return f"it has no one program: {error}"
    if chunks.chunk_edges(program.graph, needs.temporary, needs.total - needs.temporary, scheduling.policy()):
        return "one program would take far more memory"
    return "it calls Python" if program.interface.calls_python else None


def _constants(graph: Graph, given: Sequence[Any], last: numbers.NumberLayout | None) -> dict[int, Any]:
    """Return the numbers that can be compiled in, with None for those that have changed on this rank."""
    found = numbers.lay_out(graph, given, (), {}).constants
    return {i: each if last is None or last.constants.get(i) == each else None for i, each in found.items()}


def _act_on_answer(queue: Queue, offer: _Offer, answer: Future[Terms | bool]) -> bool:
    if not answer.done():
        queue.state.lock.pause(functools.partial(futures.wait, [answer], _POLL_SECONDS))
        return False
    if (terms := answer.result()) is True:
        return _launch(queue, offer)
    if terms is False and offer.job.kind is Kind.RECORDED:
        return _split(queue, offer.job, "the ranks may differ only at its ends", collectives.trimmed)
    if terms is False or offer.is_last:
        return _split(queue, offer.job, "the ranks hold different work")
    job, step = offer.job, offer.step
    events.report("compile", f"a graph of {len(job.graph.plans)} ops with its collectives")
    layout = numbers.lay_out(job.graph, job.numbers, set(range(len(job.numbers))) - terms.constants, {})
    groups, region = dict(zip(step.groups, terms.groups)), job.cut.region
    step.program = JointProgram(terms.devices, groups, offer.key, 0, layout, offer.donatable, region, job.lines())
    step.program_name = digest_of(([device.id for device in terms.devices], terms.groups, layout))
    offer.answer, offer.is_last = None, True
    return False


def _launch(queue: Queue, offer: _Offer) -> bool:
    job, program = offer.job, offer.step.program
    assert program is not None
    try:
        with watchdog.waiting_for(device.process_index for device in program.replicas):
            if not launching.launch(queue, job, program):
                return True
    except Exception as error:  # the others have started, so there is no other way left
        failure = Failure(dist.DistBackendError, f"A step with collectives failed. A rank may have died: {error}")
        queue.fail(failure, job.cut.start)
        for value in job.outputs:
            poison(value, failure)
        native.stop_reading(queue.jobs.popleft().inputs)
    else:
        offer.step.groups[0].follow(program.replicas, queue.flights[-1].status)
    del queue.state.joints.offers[queue]
    return False


def _split(queue: Queue, job: Job, reason: str, how: Callable[[Graph], parts.Split] = collectives.apart) -> bool:
    known, graph = queue.state.joints, job.graph
    known.offers.pop(queue, None)
    model = graph.like or graph
    split = known.splits.find((model, how)) or known.splits.put((model, how), how(model))
    if graph is not model:
        split = copy.copy(split)
        resized = [part.graph.resized(tuple([graph.plans[i] for i in part.positions])) for part in split.parts]
        split.parts = [replace(part, graph=each) for part, each in zip(split.parts, resized)]
    schedule = Parts(reason, split)
    if events.schedule_listeners:
        events.report("schedule", f"{len(graph.plans)} ops: {schedule}", job.line(-1))
    job.cut = job.cut._replace(is_for_collective=how is collectives.apart)
    queue.replace(0, job.in_parts(schedule))
    return False
