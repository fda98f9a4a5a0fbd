"""Confines a failure to the values that depend on it. Callers hold the device's lock."""

import contextlib
from collections.abc import Iterable

import numpy as np
import torch
from jax.errors import JaxRuntimeError

from torch_pjrt._execute import replay
from torch_pjrt._execute.jobs import Job, Split
from torch_pjrt._execute.state import Flight, Queue
from torch_pjrt._execute.tracing import EARLIER
from torch_pjrt._execute.values import Failure, Value, poison
from torch_pjrt._graph.array_types import POISONED
from torch_pjrt._graph.graph import UPDATE
from torch_pjrt._lowering.context import PASSED, Unsupported
from torch_pjrt._padding import expressions
from torch_pjrt._passes import parts
from torch_pjrt._passes.failures import Damage, damage_from
from torch_pjrt._runtime import source
from torch_pjrt._runtime.metrics import count_fallback
from torch_pjrt._shim import native

_REFUSAL_CODES = ("UNIMPLEMENTED", "INVALID_ARGUMENT", "INTERNAL")


def without_victims(queue: Queue, job: Job) -> list[Job] | None:
    """If the job depends on a failure that is already known: what is left of it to run. Its victims are marked."""
    damage = _damage(queue, job, stops_updates=queue.failure is not None and job.graph.has_update)
    if not (any(s >= 0 for s in damage.lost) or damage.first_held is not None):
        return None
    failure = queue.failure or next(value.failure for value in job.inputs if value.type is POISONED)
    if damage.first_held is not None:  # a write that is not made must not go unnoticed
        failure.was_raised &= failure is queue.failure
        first_update = next((i for i, node in enumerate(job.graph.nodes) if node.phase == UPDATE), len(job.places))
        queue.fail(failure, job.start + job.places[min(first_update, damage.first_held)] - 1)
    outputs = dict(zip(job.graph.outputs, job.outputs))
    _mark(job, damage, outputs, failure)
    unchanged = {output: ~old for output, old in damage.inputs_kept.items() if output in outputs}
    for output, index in unchanged.items():
        _take_over(outputs[output], job.inputs[index], is_shared=index not in job.spent)
    job.spent -= set(unchanged.values())
    kept = [output for output in outputs if output not in damage.lost and output not in unchanged]
    steps = parts.without_dead(damage.steps, kept)
    return Split(job.graph, parts.split([steps], kept) if steps else []).jobs_for(job)


def apply_outcome(queue: Queue, flight: Flight) -> None:
    """For a flight that has ended: mark the victims of its checks, and of failures found since its launch."""
    job, interface = flight.job, flight.program.interface
    earlier = queue.failure
    failures = {} if earlier is None else {EARLIER: earlier}
    if interface.checks:
        codes = np.asarray(flight.codes)
        for index in np.flatnonzero(codes != PASSED).tolist():
            position, name, check = interface.checks[index]
            message = f"{name}: {check.describe(int(codes[index]))}, at {source.describe(job.line(position))}"
            if job.padding is not None:
                message = expressions.with_true_sizes(message, job.padding.variables)
            failures[index] = Failure(check.error_type, message)
            queue.fail(failures[index], job.start + job.places[position])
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


def after_error(queue: Queue, job: Job, error: Exception) -> list[Job]:
    """For a job that could not be run: its halves, until the node at fault is alone."""
    error.__traceback__ = None  # its frames hold the job's arrays
    lost = [value for value in job.inputs if hasattr(value.array, "is_deleted") and value.array.is_deleted()]
    if lost:
        lose(queue, job, error, lost)
    graph = job.graph
    if len(graph.nodes) > 1:
        return halves(job).jobs_for(job)
    (plan, sources, _), line = graph.nodes[0], job.line(0)
    if is_refusal(error) and not lost and replay.serves(plan) and replay.can_read(job):
        with contextlib.suppress(Exception):
            replay.run(job)
            count_fallback(plan.name, str(error).partition("\n")[0], line)
            native.stop_reading(job.inputs)
            return []
    failure = Failure(_error_type(error), f"{plan.name} failed, at {source.describe(line)}: {error}", error)
    queue.fail(failure, job.start + job.places[0])
    for output, value in zip(graph.outputs, job.outputs):
        index = ~sources[plan.written[output]] if output < len(plan.written) else None
        if index is None or job.inputs[index].array is None:
            poison(value, failure)
        else:  # as on the CPU, a write that fails is not made
            _take_over(value, job.inputs[index], is_shared=index not in job.spent)
            value.failure = failure
    native.stop_reading(job.inputs)
    return []


def halves(job: Job) -> Split:
    return Split(job.graph, parts.split_at(job.graph, [len(job.graph.nodes) // 2]))


def lose(queue: Queue, job: Job, error: Exception, values: Iterable[Value]) -> None:
    """For a program that failed while it ran, and had been given its inputs."""
    message = (
        f"The program that ends at {source.describe(job.line(-1))} failed while it ran, and the tensors that "
        f"it was updating in place are lost: {error}"
    )
    failure = queue.failure or Failure(_error_type(error), message, error)
    queue.fail(failure, job.start + job.places[0])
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
    old.pinned |= is_shared
    value.array, value.type, value.pinned = old.array, old.type, old.pinned


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "RESOURCE_EXHAUSTED" in str(error)


def is_refusal(error: BaseException) -> bool:
    """Whether the platform cannot compile the program: by a lowering's word, by JAX's or by XLA's."""
    if isinstance(error, JaxRuntimeError):
        return str(error).startswith(_REFUSAL_CODES) and not is_out_of_memory(error)
    return isinstance(error, Unsupported | NotImplementedError)


def _error_type(error: Exception) -> type[Exception]:
    return torch.OutOfMemoryError if is_out_of_memory(error) else RuntimeError
