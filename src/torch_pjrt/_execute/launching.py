"""Starts a queue's first job: by its program, or by a replay. Callers hold the device's lock."""

import functools
import operator
from typing import Any

import numpy as np
import torch

from torch_pjrt._execute import checking, padded_jobs, profiling, replay
from torch_pjrt._execute.jobs import Job
from torch_pjrt._execute.state import Flight, Queue
from torch_pjrt._private import internals
from torch_pjrt._programs.programs import Program
from torch_pjrt._runtime import client, events, memory, peers
from torch_pjrt._runtime.metrics import counts
from torch_pjrt._schedule.schedules import Replay
from torch_pjrt._shim import native

_array_of = operator.attrgetter("array")


def launch(queue: Queue, job: Job, program: Program) -> bool:
    """Launch the job, or return False if an earlier flight has to be settled first."""
    earlier = _latest_with_checks(queue) if program.interface.takes_status else None
    is_short = not memory.is_free(program.needs, program.devices)
    if queue.flights and (is_short or (earlier and earlier.program.where != program.where)):
        return False
    if is_short:
        needed = program.needs.allocated >> 20
        raise torch.OutOfMemoryError(f"xla out of memory: it needs {needed} MiB more, which is not free.")
    _meet_peers(job, program)
    status = earlier.status if earlier else _constant_status(program.where, queue.failure is None)
    if (collection := profiling.active) is not None:
        collection.note_launch(job, program)
    checked = checking.inputs_to_check(job, program)
    with internals.RecordFunctionFast("torch_pjrt::execute"):
        results = program.run(map(_array_of, program.pick_passed(job.inputs)), job.numbers, status)
    for value, array, array_type in zip(program.pick_results(job.outputs), results, program.result_types or ()):
        value.array = array
        value.type = array_type
    if job.padding is not None:
        padded_jobs.mark_outputs(job, job.padding)
        counts.padded_runs += 1
    queue.flights.append(Flight(job, program, results[len(program.interface.order)], results[-1], checked))
    queue.jobs.popleft()
    if not program.interface.calls_python:  # or it may raise, and be run again in parts
        native.stop_reading(job.inputs)
    counts.executions += 1
    live, peak = native.usage(job.cut.device)
    native.set_peak(job.cut.device, max(peak, live + job.carried_bytes + program.needs.temporary))
    return True


def run_replay(queue: Queue, job: Job, schedule: Replay) -> None:
    with internals.RecordFunctionFast("torch_pjrt::replay"):
        replay.run(job)
    queue.jobs.popleft()
    native.stop_reading(job.inputs)
    counts.replays += 1
    events.report("replay", f"{len(job.graph.nodes)} ops ran on torch's CPU kernels, as {schedule.reason}")


def _meet_peers(job: Job, program: Program) -> None:
    """Before a program that exchanges data between processes, wait until each has compiled it, and has this job."""
    for sharding in program.meshes:
        if not (sharding.is_fully_addressable or sharding.is_fully_replicated):
            details = (job.graph.digest, list(map(str, program.types)), job.cut.options)
            return peers.require_agreement(client.devices_of(sharding), "run a program on a mesh", details)


def _latest_with_checks(queue: Queue) -> Flight | None:
    """Return the flight whose status says whether all checks so far have passed, before the host knows."""
    return next((flight for flight in reversed(queue.flights) if flight.program.interface.checks), None)


@functools.cache
def _constant_status(where: Any, has_passed: bool) -> Any:
    return client.put(np.asarray(has_passed), where)
