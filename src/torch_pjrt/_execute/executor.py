"""Launches a queue's jobs in order, and settles its flights. Callers hold the device's lock.

Each wait lets go of the lock, and another thread or a signal handler may then move the queue on. So
every function here makes one move from whatever state it finds, and its caller looks again.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch_pjrt._execute import (
    arrivals,
    checking,
    compiling,
    downloads,
    joining,
    launching,
    padded_jobs,
    placement,
    recovery,
    scheduling,
)
from torch_pjrt._execute.jobs import Job, Kind
from torch_pjrt._execute.state import Flight, Queue
from torch_pjrt._execute.values import Value
from torch_pjrt._ir.graph import Key
from torch_pjrt._passes import shardings
from torch_pjrt._runtime import memory
from torch_pjrt._runtime.metrics import counts
from torch_pjrt._schedule.schedules import Blocks, Padded, Parts, Replay

MOST_CUTS_IN_FLIGHT = 3  # it bounds how far the host runs ahead, and so the memory that waiting work holds


def launch_all(queue: Queue) -> None:
    try:
        while True:  # on Python 3.13.0, Ctrl-C at a loop's own test would skip the finally
            if not queue.jobs:
                break
            _advance(queue)
    finally:
        if (progress := queue.progress) is not None:
            queue.progress = None
            progress.finish()


def finish(queue: Queue) -> None:
    """Return once all of the queue's work is done, and each failure has marked what depends on it."""
    while queue.jobs or queue.flights:
        launch_all(queue)
        if queue.flights:
            _settle_oldest(queue)
    downloads.deliver(queue)


def finish_before(queue: Queue, position: int) -> None:
    """Finish the work that began before the queue's thread had recorded this many nodes."""
    launch_all(queue)
    while queue.flights and queue.flights[0].job.cut.start < position:
        _settle_oldest(queue)
        launch_all(queue)
    downloads.deliver(queue)


def wait_for(queue: Queue, value: Value, for_checks: bool = True) -> None:
    """For a read: wait for the job that fills `value`, and for this queue's checks, whose errors are then due."""
    while True:
        launch_all(queue)
        if arrivals.pause_for_one(queue.state.lock, [value]):
            continue
        if other := _other_queue_filling(queue, [value]):
            _move_on(other, [value])
            continue
        due = (f for f in reversed(queue.flights) if (for_checks and f.program.delays_reads) or value in f.job.outputs)
        if (last := next(due, None)) is None:
            return
        while last in queue.flights:
            _settle_oldest(queue)


def _advance(queue: Queue) -> None:
    """Take the queue's first job one move further: wait, deal with a failure, or carry out its schedule."""
    job, state = queue.jobs[0], queue.state
    if job.graph.has_collectives:
        return _advance_with_collectives(queue, job)
    if _has_waited(queue, job):
        return None
    key, uploads = job.key(), list[int]()
    if job.error is None and job.kind is not Kind.BLOCK:  # a block's inputs were placed with its whole graph's
        meshes = shardings.mesh_shardings(job.graph, key.types)
        if arrivals.pause_for_transfers(state.lock, meshes):
            return None
        try:
            key, uploads = _with_inputs_placed(queue, job, key, meshes)
        except Exception as error:  # such as a lack of memory, or tensors on two different meshes
            job.error = error
    if recovery.may_be_affected(queue, job, key):
        if queue.flights:
            return _settle_oldest(queue)
        if (rest := recovery.what_is_left(queue, job)) is not None:
            return queue.replace(0, rest)
    schedule = scheduling.schedule_of(state, job, key)
    if isinstance(schedule, Padded):
        return queue.replace(0, [padded_jobs.padded(job, schedule)])
    placement.keep_uploads(job, uploads)
    if isinstance(schedule, Blocks) and schedule.compiles_whole:
        compiling.start_whole(state, job, key, schedule)
    if isinstance(schedule, Parts):
        return queue.replace(0, job.in_parts(schedule))
    return _replay(queue, job, schedule) if isinstance(schedule, Replay) else _run_whole(queue, job, key)


def _advance_with_collectives(queue: Queue, job: Job) -> None:
    if len(job.graph.plans) == 1:
        joining.start_alone(queue, job)
    elif not _has_waited(queue, job) and joining.advance(queue, job):
        _settle_oldest(queue)


def _has_waited(queue: Queue, job: Job) -> bool:
    """If something must happen before the job can start, wait for a part of that, and return True."""
    if arrivals.pause_for_one(queue.state.lock, job.inputs):
        return True
    if job.kind is Kind.RECORDED and (other := _other_queue_filling(queue, job.inputs)):
        _move_on(other, job.inputs)
        return True
    if queue.flights and _needs_a_flight_settled(queue, job):
        _settle_oldest(queue)
        return True
    return False


def _needs_a_flight_settled(queue: Queue, job: Job) -> bool:
    flights = queue.flights
    if flights[-1].program.can_fail_unannounced:
        return True
    if job.kind is Kind.BLOCK:
        return False
    if len({flight.job.cut.start for flight in flights}) >= MOST_CUTS_IN_FLIGHT:
        return True
    to_pad = {job.inputs[index] for index in job.padding.inputs_to_pad} if job.padding is not None else ()
    if to_pad and any(value in to_pad for flight in flights for value in flight.job.outputs):
        return True
    # Only an update can be held back by another program's check. Other writes to old tensors wait for the outcome.
    return any(job.inputs[index].type is not None for index in job.graph.changed_inputs) and any(
        flight.program.interface.checks for flight in flights
    )


def _with_inputs_placed(queue: Queue, job: Job, key: Key, meshes: list[Any]) -> tuple[Key, list[int]]:
    """Return the job's key once its inputs are padded and on its devices, and those that still wait on the host."""
    if job.padding is not None and job.padding.inputs_to_pad:
        padded_jobs.pad_inputs(queue.state, job, job.padding)
        meshes = shardings.mesh_shardings(job.graph, (key := job.key()).types)
    uploads = placement.uploads_of(job)
    if meshes:
        placement.replicate_strays(job, meshes)
    return job.key() if meshes or (uploads and job.padding is None) else key, uploads


def _replay(queue: Queue, job: Job, schedule: Replay) -> None:
    if queue.flights:
        return _settle_oldest(queue)
    try:
        launching.run_replay(queue, job, schedule)
    except Exception:
        recovery.after_failed_replay(job)


def _run_whole(queue: Queue, job: Job, key: Key) -> None:
    program = compiling.program_for(queue.state, job, key)
    if not program.built.done():
        return compiling.wait_for(queue, program)
    if not program.has_run:
        try:
            program.built.result()
            if chunks := scheduling.for_memory(queue.state, job, key, program.needs):
                return queue.replace(0, job.in_parts(chunks))
            memory.require_fit(program.needs)
        except Exception as error:
            return recovery.after_failed_build(queue.state, job, key, error)
    try:
        is_launched = launching.launch(queue, job, program)
    except Exception as error:
        job.error = error
        return None
    return checking.compare(queue.flights[-1]) if is_launched else _settle_oldest(queue)


def _other_queue_filling(queue: Queue, values: Any) -> Queue | None:
    """Return the queue of another thread that is still computing one of `values`."""
    others = [other for other in queue.state.queues if other is not queue and (other.jobs or other.flights)]
    wanted = set(values) if others else set()
    for other in others:
        if any(not wanted.isdisjoint(job.outputs) for job in (*other.jobs, *(flight.job for flight in other.flights))):
            return other
    return None


def _move_on(queue: Queue, values: Any) -> None:
    if any(not set(values).isdisjoint(job.outputs) for job in queue.jobs):
        _advance(queue)
    else:
        _settle_oldest(queue)


def _settle_oldest(queue: Queue) -> None:
    flight = queue.flights[0]
    errors: list[Exception] = []
    wait: Callable[[], None] = functools.partial(_wait_until_ended, flight, errors)
    if flight.status.is_ready():
        wait()
    else:
        queue.state.lock.pause(wait)
    if not queue.flights or queue.flights[0] is not flight:
        return
    queue.flights.popleft()
    counts.waits += not queue.flights
    recovery.after_flight(queue, flight, errors[0] if errors else None)


def _wait_until_ended(flight: Flight, errors: list[Exception]) -> None:
    # Signal handlers are held back here, so what is caught is the program's.
    try:
        flight.status.block_until_ready()
    except Exception as error:
        errors.append(error)
