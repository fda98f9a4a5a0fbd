"""Launches a queue's jobs in order, and settles its flights. Callers hold the device's lock.

Each wait lets go of the lock, and another thread or a signal handler may then move the queue on. So
every function here takes one step from whatever state it finds, and its caller looks again.
"""

import functools
from collections.abc import Callable
from concurrent import futures
from typing import Any

import numpy as np
import torch

from torch_pjrt._execute import arrivals, checking, padding, placement, profiling, recovery, replay, scheduling
from torch_pjrt._execute.jobs import Job, Padding
from torch_pjrt._execute.programs import Program
from torch_pjrt._execute.scheduling import Unfinished
from torch_pjrt._execute.state import Flight, Queue
from torch_pjrt._execute.values import Value
from torch_pjrt._graph.array_types import POISONED
from torch_pjrt._runtime import client, events, memory
from torch_pjrt._runtime.metrics import counts
from torch_pjrt._runtime.progress import Progress
from torch_pjrt._shim import native

MOST_CUTS_IN_FLIGHT = 3  # it bounds how far the host runs ahead, and so the memory that waiting work holds
_POLL_SECONDS = 0.05  # how soon a signal is answered during a compile
_profiled = torch._C._profiler._RecordFunctionFast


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
    """Return once all of its work is done, and each failure has marked its victims."""
    while queue.jobs or queue.flights:
        launch_all(queue)
        if queue.flights:
            _settle_oldest(queue)


def finish_before(queue: Queue, position: int) -> None:
    """As `finish`, for the work that began before its thread had recorded this many nodes."""
    launch_all(queue)
    while queue.flights and queue.flights[0].job.start < position:
        _settle_oldest(queue)
        launch_all(queue)


def wait_for(queue: Queue, value: Value, for_checks: bool = True) -> None:
    """For a read: wait for the job that fills `value`, and for this queue's checks, whose errors are then due."""
    while True:
        launch_all(queue)
        if arrivals.pause_for_one(queue.state.lock, [value]):
            continue
        if other := _other_queue_filling(queue, [value]):
            _move_on(other, [value])
            continue
        due = (
            f for f in reversed(queue.flights) if (for_checks and f.program.holds_up_reads) or value in f.job.outputs
        )
        if (last := next(due, None)) is None:
            return
        while last in queue.flights:
            _settle_oldest(queue)


def _advance(queue: Queue) -> None:
    job, state = queue.jobs[0], queue.state
    if arrivals.pause_for_one(state.lock, job.inputs):
        return None
    if not job.is_part and (other := _other_queue_filling(queue, job.inputs)):
        return _move_on(other, job.inputs)
    if queue.flights and _must_wait(queue, job):
        return _settle_oldest(queue)
    if job.padding is not None and not _is_ready_padded(queue, job, job.padding):
        return None
    if job.error is not None:
        return queue.replace(0, recovery.after_error(queue, job, job.error))
    if not job.is_part and len(state.queues) > 1:
        _inherit_failure(queue, job)
    try:
        waiting = [] if job.is_block else placement.place_inputs(job)  # a block's were, with its whole graph's
    except Exception as error:  # such as tensors on two different meshes
        job.error = error
        return None
    key = job.key()
    if queue.failure is not None or POISONED in key.types:
        if queue.flights:
            return _settle_oldest(queue)
        if job.padding is not None:
            return queue.replace(0, [padding.exact(job)])
        if (rest := recovery.without_victims(queue, job)) is not None:
            return queue.replace(0, rest)
    way = scheduling.schedule(state, job, key)
    if isinstance(way, Job):
        return queue.replace(0, [way])
    placement.keep_uploads(job, waiting)
    if isinstance(way, list):
        return queue.replace(0, way)
    if isinstance(way, str):
        return _replay(queue, job, way)
    if isinstance(way, Unfinished):
        return _wait_for_compiler(queue, way.program)
    return _launch(queue, job, way)


def _is_ready_padded(queue: Queue, job: Job, padded: Padding) -> bool:
    """If not, take one step towards that, or go back to the exact shapes."""
    misfits = [job.inputs[index] for index in padded.misfits]
    if job.error is not None or padded.is_given_up or any(value.type is POISONED for value in misfits):
        queue.replace(0, [padding.exact(job)])
    elif misfits and any(not set(misfits).isdisjoint(flight.job.outputs) for flight in queue.flights):
        _settle_oldest(queue)
    elif misfits:
        try:
            padding.pad_inputs(job)
        except Exception as error:  # such as a lack of memory
            job.error = error
    else:
        return True
    return False


def _must_wait(queue: Queue, job: Job) -> bool:
    flights = queue.flights
    if job.error is not None or job.reason_to_replay is not None or flights[-1].program.may_surprise:
        return True
    if job.is_block:
        return False
    if len({flight.job.start for flight in flights}) >= MOST_CUTS_IN_FLIGHT:
        return True
    # Only an update can be held back by another program's check. Other writes to old tensors wait for the outcome.
    return any(job.inputs[index].type is not None for index in job.graph.changed_inputs) and any(
        flight.program.interface.checks for flight in flights
    )


def _other_queue_filling(queue: Queue, values: Any) -> Queue | None:
    """Another thread's, if one of these values is its work and is not yet settled."""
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


def _inherit_failure(queue: Queue, job: Job) -> None:
    """A tensor that misses another thread's write must not be used in silence."""
    if any(other.failure is not None for other in queue.state.queues if other is not queue):
        for failure in (value.failure for value in job.inputs):
            if failure is not None and not failure.was_raised:
                queue.fail(failure, job.start - 1)


def _replay(queue: Queue, job: Job, reason: str) -> None:
    job.reason_to_replay = reason
    if queue.flights:
        return
    try:
        with _profiled("torch_pjrt::replay"):
            replay.run(job)
    except Exception:  # such as an index out of range, which XLA's checks confine to what depends on it
        job.replay_failed = True
        return
    queue.jobs.popleft()
    native.stop_reading(job.inputs)
    counts.replays += 1
    events.report("replay", f"{len(job.graph.nodes)} ops ran on torch's CPU kernels, as {reason}")


def _wait_for_compiler(queue: Queue, program: Program) -> None:
    job = queue.jobs[0]
    queue.progress = queue.progress or Progress()
    queue.progress.update(scheduling.describe(job), next(filter(None, map(job.line, range(len(job.places)))), None))
    awaited = [program.built, *_look_ahead(queue)]
    with _profiled("torch_pjrt::compile"):
        queue.state.lock.pause(functools.partial(futures.wait, awaited, _POLL_SECONDS, futures.FIRST_COMPLETED))


def _look_ahead(queue: Queue) -> list[futures.Future[None]]:
    """Start on the programs of the blocks that follow, so that they compile side by side. Return what holds that up."""
    place = 0
    while place < len(queue.jobs) and (job := queue.jobs[place]).is_block and queue.failure is None:
        if job.padding is not None and job.padding.is_given_up:
            break
        if job.has_output_types:
            place += 1
            continue
        way = scheduling.schedule(queue.state, job, job.key())
        if isinstance(way, list):
            queue.replace(place, way)
            continue
        program = way.program if isinstance(way, Unfinished) else way
        assert isinstance(program, Program)
        if not program.traced.done():
            return [program.traced]
        if not program.has_interface or program.result_types is None:
            break
        if program.serves(job):
            for value, array_type in zip(program.pick_results(job.outputs), program.result_types):
                value.type = array_type
            job.has_output_types = True
    return []


def _launch(queue: Queue, job: Job, program: Program) -> None:
    state = queue.state
    try:
        program.built.result()
        memory.require_fit(program.needs)
    except Exception as error:
        job.error = error
        key = job.key()
        if job.padding is not None:
            state.programs.pop(key, None)
            return
        is_one_op = len(job.graph.nodes) == 1
        if not (is_one_op and (recovery.is_out_of_memory(error) or recovery.is_refusal(error))):
            state.programs.pop(key, None)
        if not is_one_op:  # so that it is not traced again at each step
            state.splits.put((key, job.name is None), recovery.halves(job))
        return
    earlier = _latest_status(queue) if program.interface.takes_status else None
    is_short = not memory.is_free(program.needs, list(program.where.addressable_devices))
    if queue.flights and (is_short or (earlier and earlier.program.where != program.where)):
        return _settle_oldest(queue)
    try:
        if is_short:
            needed = program.needs.allocated >> 20
            raise torch.OutOfMemoryError(f"xla out of memory: it needs {needed} MiB more, which is not free.")
        placement.meet_peers(job, program.types)
        status = earlier.status if earlier else _constant_status(program.where, queue.failure is None)
        if (collection := profiling.active) is not None:
            collection.note_launch(job, program)
        checked = checking.inputs_to_check(job, program)
        with _profiled("torch_pjrt::execute"):
            flight = Flight(job, program, *program.launch(job, status))
    except Exception as error:
        job.error = error
        return None
    queue.flights.append(flight)
    queue.jobs.popleft()
    if not program.interface.calls_python:  # or it may raise, and be run again in parts
        native.stop_reading(job.inputs)
    counts.executions += 1
    counts.padded_runs += job.padding is not None
    state.history.note_run(job.graph)
    live, peak = native.usage(job.device)
    native.set_peak(job.device, max(peak, live + job.carried_bytes + program.needs.temporary))
    if checked is not None:
        checking.compare(job, checked, flight.status)
    return None


def _latest_status(queue: Queue) -> Flight | None:
    """The last flight with checks. Its status says whether all so far have passed, before the host knows."""
    return next((flight for flight in reversed(queue.flights) if flight.program.interface.checks), None)


@functools.cache
def _constant_status(where: Any, has_passed: bool) -> Any:
    return client.put(np.asarray(has_passed), where)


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
    job = flight.job
    if errors and flight.program.interface.calls_python:  # nothing was launched after it
        job.error = errors[0]
        for value in job.outputs:
            value.array = value.type = None
        queue.jobs.appendleft(job)
        return
    if flight.program.interface.calls_python:
        native.stop_reading(job.inputs)
    if errors:
        recovery.lose(queue, job, errors[0], job.outputs)
    elif flight.program.interface.checks or queue.failure is not None:
        recovery.apply_outcome(queue, flight)


def _wait_until_ended(flight: Flight, errors: list[Exception]) -> None:
    # Signal handlers are held back here, so what is caught is the program's.
    try:
        flight.status.block_until_ready()
    except Exception as error:
        errors.append(error)
