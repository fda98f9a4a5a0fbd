"""Deals with every failure, and confines it to the values that depend on it. Callers hold the device's lock."""

import contextlib
from collections.abc import Iterable

import numpy as np
import torch
from jax.errors import JaxRuntimeError

from torch_pjrt._execute import padded_jobs, replay, scheduling
from torch_pjrt._execute.jobs import Job, Kind
from torch_pjrt._execute.state import DeviceState, Flight, Queue
from torch_pjrt._execute.values import Failure, Value, poison
from torch_pjrt._ir.array_types import POISONED
from torch_pjrt._ir.graph import UPDATE, Key
from torch_pjrt._lowering.context import PASSED, Unsupported
from torch_pjrt._passes import parts
from torch_pjrt._passes.failures import Damage, damage_from
from torch_pjrt._passes.replayable import is_replayable
from torch_pjrt._programs.tracing import EARLIER
from torch_pjrt._runtime import client, source, usage
from torch_pjrt._runtime.metrics import count_fallback
from torch_pjrt._schedule.schedules import Allowed, Parts
from torch_pjrt._shapes.rules import expressions
from torch_pjrt._shim import native

_REFUSAL_CODES = ("UNIMPLEMENTED", "INVALID_ARGUMENT", "INTERNAL")


def may_be_affected(queue: Queue, job: Job, key: Key) -> bool:
    """Return whether a job that is about to start has failed, or may depend on a failure."""
    # A tensor that misses another thread's write must not be used in silence.
    if job.kind is Kind.RECORDED and any(each.failure for each in queue.state.queues if each is not queue):
        for failure in (value.failure for value in job.inputs):
            if failure is not None and not failure.was_raised:
                queue.fail(failure, job.cut.start - 1)
    is_given_up = job.padding is not None and job.padding.is_given_up
    return job.error is not None or queue.failure is not None or is_given_up or POISONED in key.types


def what_is_left(queue: Queue, job: Job) -> list[Job] | None:
    """Return the jobs that take the place of such a job, or None if it runs as it is. No flight may be left."""
    if job.padding is not None:  # so that its error is the exact program's
        return [padded_jobs.exact(job, job.padding)]
    return _without_dependents(queue, job) if job.error is None else _after_error(queue, job, job.error)


def after_failed_replay(job: Job) -> None:
    """Leave the job to XLA, whose checks confine an error such as a bad index to what depends on it."""
    job.schedule, job.allowed = None, job.allowed & ~Allowed.REPLAY


def after_failed_build(state: DeviceState, job: Job, key: Key, error: Exception) -> None:
    """Note that the job has no usable program, so that the same failure is not traced again in each step."""
    job.error, is_one_op = error, len(job.graph.nodes) == 1
    if job.padding is not None or not (is_one_op and (_is_out_of_memory(error) or _is_refusal(error))):
        state.programs.pop(key, None)
    if job.padding is None and not is_one_op:
        scheduling.keep(state, job, key, _halves(job))


def after_flight(queue: Queue, flight: Flight, error: Exception | None) -> None:
    """Act on the outcome of a program that has ended."""
    job, interface = flight.job, flight.program.interface
    if interface.calls_python and error is not None:  # nothing was launched after it, and it still has its inputs
        job.error = error
        for value in job.outputs:
            value.array = value.type = None
        return queue.jobs.appendleft(job)
    if interface.calls_python:
        native.stop_reading(job.inputs)
    if error is not None:
        _lose(queue, job, error, job.outputs)
    elif interface.checks or queue.failure is not None:
        _apply_outcome(queue, flight)


def _without_dependents(queue: Queue, job: Job) -> list[Job] | None:
    """Mark the job's results that depend on a known failure, and return a job for the rest. None if none does."""
    damage = _damage(queue, job, stops_updates=queue.failure is not None and job.graph.has_update)
    if not (any(s >= 0 for s in damage.lost) or damage.first_held is not None):
        return None
    failure = queue.failure or next(value.failure for value in job.inputs if value.type is POISONED)
    if damage.first_held is not None:  # a write that is not made must not go unnoticed
        failure.was_raised &= failure is queue.failure
        first_update = next((i for i, node in enumerate(job.graph.nodes) if node.phase == UPDATE), len(job.places))
        queue.fail(failure, job.cut.start + job.places[min(first_update, damage.first_held)] - 1)
    outputs = dict(zip(job.graph.outputs, job.outputs))
    _mark(job, damage, outputs, failure)
    unchanged = {output: ~old for output, old in damage.inputs_kept.items() if output in outputs}
    for output, index in unchanged.items():
        _take_over(outputs[output], job.inputs[index], is_shared=index not in job.donatable)
    job.donatable -= set(unchanged.values())
    kept = [output for output in outputs if output not in damage.lost and output not in unchanged]
    rest = parts.without_dead(damage.statements, kept)
    return job.in_parts(Parts("some of it depends on a failure", parts.Split(job.graph, [rest] if rest else [], kept)))


def _apply_outcome(queue: Queue, flight: Flight) -> None:
    """Mark the results that depend on the flight's failed checks, or on failures found since its launch."""
    job, interface = flight.job, flight.program.interface
    earlier = queue.failure
    failures = {} if earlier is None else {EARLIER: earlier}
    if interface.checks:
        codes = np.asarray(flight.codes)
        client.count_download(codes.nbytes)
        for index in np.flatnonzero(codes != PASSED).tolist():
            position, name, check = interface.checks[index]
            message = f"{name}: {check.describe(int(codes[index]))}, at {source.describe(job.line(position))}"
            if job.padding is not None:
                message = expressions.with_true_sizes(message, job.padding.variables)
            failures[index] = Failure(check.error_type, message)
            queue.fail(failures[index], job.cut.start + job.places[position])
    if earlier is not None:
        damage = _damage(queue, job, stops_updates=True)
        for output, value in zip(job.graph.outputs, job.outputs):
            # Writes to its inputs were updates, or it would have waited. One to a tensor of its own was made.
            origin = job.graph.origins.get(output, output)
            if output in damage.lost or (output in damage.held and (origin >= 0 or job.inputs[~origin].type is None)):
                poison(value, earlier)
            elif output in damage.held:
                value.failure = earlier
    if failures:
        for value, checks, is_intact in zip(job.outputs, interface.depends_on, interface.is_intact):
            if failed := checks & failures.keys():
                value.failure = failures[min(failed)]
                if not is_intact:
                    poison(value, failures[min(failed)])


def _after_error(queue: Queue, job: Job, error: Exception) -> list[Job]:
    """Return the halves of a job that could not be run, until the node at fault is alone."""
    error.__traceback__ = None  # its frames hold the job's arrays
    lost = [value for value in job.inputs if hasattr(value.array, "is_deleted") and value.array.is_deleted()]
    if lost:
        _lose(queue, job, error, lost)
    graph = job.graph
    if len(graph.nodes) > 1:
        return job.in_parts(_halves(job))
    (plan, sources, _), line = graph.nodes[0], job.line(0)
    if _is_refusal(error) and not lost and is_replayable(plan) and replay.can_read(job):
        with contextlib.suppress(Exception):
            replay.run(job)
            count_fallback(plan.name, str(error).partition("\n")[0], line)
            native.stop_reading(job.inputs)
            return []
    failure = _failure(job, error, f"{plan.name} failed, at {source.describe(line)}: {error}")
    queue.fail(failure, job.cut.start + job.places[0])
    for output, value in zip(graph.outputs, job.outputs):
        index = ~sources[plan.written[output]] if output < len(plan.written) else None
        if index is None or job.inputs[index].array is None:
            poison(value, failure)
        else:  # as on the CPU, a write that fails is not made
            _take_over(value, job.inputs[index], is_shared=index not in job.donatable)
            value.failure = failure
    native.stop_reading(job.inputs)
    return []


def _halves(job: Job) -> Parts:
    return Parts("it cannot be run whole", parts.split_at(job.graph, [len(job.graph.nodes) // 2]))


def _lose(queue: Queue, job: Job, error: Exception, values: Iterable[Value]) -> None:
    """Give up the values that a program had been given when it failed."""
    message = (
        f"The program that ends at {source.describe(job.line(-1))} failed while it ran, and the tensors that "
        f"it was updating in place are lost: {error}"
    )
    failure = queue.failure or _failure(job, error, message)
    queue.fail(failure, job.cut.start + job.places[0])
    for value in values:
        poison(value, failure)


def _damage(queue: Queue, job: Job, stops_updates: bool) -> Damage:
    inputs = list(enumerate(job.inputs))
    poisoned = [index for index, value in inputs if value.type is POISONED]
    held = [i for i, value in inputs if value.type is not POISONED and value.failure and value.failure is queue.failure]
    return damage_from(job.graph, poisoned, held, [i for i, value in inputs if value.type is None], stops_updates)


def _mark(job: Job, damage: Damage, outputs: dict[int, Value], otherwise: Failure) -> None:
    for output, value in outputs.items():
        if output in damage.lost:
            cause = damage.lost[output]
            poison(value, otherwise if cause is None else job.inputs[cause].failure)
        elif output in damage.held:
            value.failure = otherwise


def _take_over(value: Value, old: Value, is_shared: bool) -> None:
    old.is_shared |= is_shared
    value.array, value.type, value.is_shared = old.array, old.type, old.is_shared


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "RESOURCE_EXHAUSTED" in str(error)


def _is_refusal(error: BaseException) -> bool:
    """Return whether the platform cannot compile the program: by a lowering's word, by JAX's or by XLA's."""
    if isinstance(error, JaxRuntimeError):
        return str(error).startswith(_REFUSAL_CODES) and not _is_out_of_memory(error)
    return isinstance(error, Unsupported | NotImplementedError)


def _failure(job: Job, error: Exception, message: str) -> Failure:
    if _is_out_of_memory(error):
        return Failure(torch.OutOfMemoryError, message + usage.note_shortage(job.cut.device), error)
    return Failure(RuntimeError, message, error)
