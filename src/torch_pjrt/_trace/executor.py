"""Runs jobs in order, and confines a failure to the values that depend on it.

Callers hold the recorder's lock. A job leaves the queue only once it was launched, so Ctrl-C during
a compile loses nothing. Each device has at most one job in flight, which is settled before the next
starts: the host still records a step while the device runs the previous one.
"""

import contextlib
import signal
import threading
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torch_pjrt._lowering.context import PASSED, Unsupported
from torch_pjrt._runtime import events, source
from torch_pjrt._runtime.metrics import count_fallback, counts
from torch_pjrt._shim import native
from torch_pjrt._trace import churn, differences, placement, replay, stable_parts
from torch_pjrt._trace.jobs import Job, Key
from torch_pjrt._trace.programs import Program
from torch_pjrt._trace.values import Failure

MOST_PROGRAMS = 256


@dataclass
class _Flight:
    job: Job
    program: Program
    results: list[Any]


queue: deque[Job] = deque()
programs: OrderedDict[Key, Program] = OrderedDict()
_in_flight: dict[int, _Flight] = {}
_unreported: list[Failure] = []


def run_queue() -> None:
    while queue:
        job = queue[0]
        if job.device in _in_flight:
            _settle(job.device)
            continue
        try:
            placement.place_inputs(job)
        except Exception as error:  # such as tensors on two different meshes
            queue.popleft()
            _recover(job, error)
            continue
        key = job.key()
        program = programs.pop(key, None)
        if program is not None:
            programs[key] = program  # the programs used longest ago go first
        elif job.name is None and _avoid_compiling(job):
            continue
        needs_compile = program is None or not program.serves(job)
        if needs_compile:
            _announce_compile(job, key, program)
        try:
            if needs_compile or program is None:
                program = _compile(job, key, program)
            placement.meet_peers(job)
            with _sigint_deferred():
                _launch(job, program)
                queue.popleft()
        except Exception as error:
            queue.popleft()
            _recover(job, error)


def wait() -> None:
    """Return once all queued work is done, and each failure has poisoned its values."""
    run_queue()
    while _in_flight:
        _settle(next(iter(_in_flight)))
        run_queue()


def raise_unreported() -> None:
    """Raise the oldest failure that the user has not seen. Later ones mostly follow from it."""
    if _unreported:
        failure = _unreported[0]
        _unreported.clear()
        raise failure.exception()


def _report(failure: Failure) -> None:
    if not _unreported:
        _unreported.append(failure)


def _replace_first(parts: list[Job]) -> None:
    with _sigint_deferred():
        queue.popleft()
        queue.extendleft(reversed(parts))


def _avoid_compiling(job: Job) -> bool:
    """Split or replay the first job of the queue, which has no program, if that is the better way."""
    if placement.spans_processes(job):  # they must all run one program, whatever else each has seen
        return False
    if parts := stable_parts.split_around_stable(job):
        events.report("cut", "a part of the graph keeps changing, and is run apart from the rest", job.lines[-1])
        _replace_first(parts)
        return True
    served = [replay.serves(plan) for plan, _ in job.nodes]
    if not (any(served) and replay.can_read(job) and (job.must_replay or churn.should_replay(job))):
        return False
    if not all(served):
        parts = job.split([i for i in range(1, len(served)) if served[i] != served[i - 1]])
        for part in parts:
            part.must_replay = True
        _replace_first(parts)
        return True
    try:
        with torch._C._profiler._RecordFunctionFast("torch_pjrt::replay"):
            replay.run(job)
    except Exception:  # such as an index out of range, which XLA's checks confine to what depends on it
        return False
    queue.popleft()
    counts.replays += 1
    events.report("replay", f"{len(job.nodes)} ops ran on torch's CPU kernels, as their shapes keep changing")
    return True


def _announce_compile(job: Job, key: Key, stale: Program | None) -> None:
    if events.listeners:
        change = differences.from_program(job, stale) if stale else differences.from_nearest(job, key, programs)
        if change is not None:
            events.report("recompile", *change)
        else:
            events.report("compile", f"a new graph of {len(job.nodes)} ops" + (f" in {job.name}" if job.name else ""))
    churn.note_compile(job)


def _compile(job: Job, key: Key, stale: Program | None) -> Program:
    program = Program(job, stale)
    with torch._C._profiler._RecordFunctionFast("torch_pjrt::compile"):
        program.compile(job)
    programs[key] = program
    if len(programs) > MOST_PROGRAMS:
        programs.popitem(last=False)
    return program


def _launch(job: Job, program: Program) -> None:
    with torch._C._profiler._RecordFunctionFast("torch_pjrt::execute"):
        _in_flight[job.device] = _Flight(job, program, program.launch(job))
    counts.executions += 1
    live, peak = native.usage(job.device)
    native.set_peak(job.device, max(peak, live + program.temporary_bytes))


@contextlib.contextmanager
def _sigint_deferred() -> Iterator[None]:
    """A launch gives its donated inputs away, so its results must be kept before Ctrl-C can strike."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])


def _settle(device: int) -> None:
    flight = _in_flight[device]
    try:
        if flight.results:
            flight.results[-1].block_until_ready()
    except Exception as error:
        del _in_flight[device]
        _recover(flight.job, error)
        return
    if flight.program.checks:
        _apply_checks(flight.job, flight.program, np.asarray(flight.results[-1]))
    del _in_flight[device]


def _apply_checks(job: Job, program: Program, codes: np.ndarray) -> None:
    failures: dict[int, Failure] = {}
    for index in np.flatnonzero(codes != PASSED).tolist():
        position, name, check = program.checks[index]
        if check is None:
            failure = job.inputs[position].failure
            assert failure is not None
        else:
            where = source.describe(job.lines[position])
            failure = Failure(check.error_type, f"{name}: {check.describe(int(codes[index]))}, at {where}")
        failures[index] = failure
        if check is not None or index in program.guarding:
            _report(failure)
    if failures:
        for value, doubts in zip(job.outputs.values(), program.doubts):
            if failed := doubts & failures.keys():
                value.poison(failures[min(failed)])


def _recover(job: Job, error: Exception) -> None:
    """Run the halves of a failed job apart, until the node at fault is alone."""
    out_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
    error_type = torch.OutOfMemoryError if out_of_memory else RuntimeError
    error.__traceback__ = None  # its frames hold the job's arrays
    lost = [v for v in job.inputs if hasattr(v.array, "is_deleted") and v.array.is_deleted()]
    if lost:
        failure = Failure(
            error_type,
            f"The program that ends at {source.describe(job.lines[-1])} failed while it ran, and the tensors that "
            f"it was updating in place are lost: {error}",
            error,
        )
        _report(failure)
        for value in lost:
            value.poison(failure)
    if len(job.nodes) > 1:
        queue.extendleft(reversed(job.split([len(job.nodes) // 2])))
        return
    (plan, sources), line = job.nodes[0], job.lines[0]
    if isinstance(error, Unsupported) and replay.serves(plan) and replay.can_read(job):  # see planner._intern
        with contextlib.suppress(Exception):
            replay.run(job)
            count_fallback(plan.name, str(error), line)
            return
    failure = Failure(error_type, f"{plan.name} failed, at {source.describe(line)}: {error}", error)
    _report(failure)
    for output, value in job.outputs.items():
        old = job.inputs[~sources[plan.written[output]]] if output < len(plan.written) else None
        if old is None or old.array is None:
            value.poison(failure)
        else:  # as on the CPU, a write that fails is not made
            value.array, value.kind, value.pinned = old.array, old.kind, old.pinned
