"""Finds or starts a job's program, and waits for the compiler. Callers hold the device's lock."""

import functools
import operator
from concurrent import futures

from torch_pjrt._execute import scheduling
from torch_pjrt._execute.jobs import Job, Kind
from torch_pjrt._execute.state import DeviceState, Queue
from torch_pjrt._ir.graph import Key
from torch_pjrt._passes import differences, numbers, shardings
from torch_pjrt._private import internals
from torch_pjrt._programs.programs import Program
from torch_pjrt._runtime import events
from torch_pjrt._runtime.progress import Progress
from torch_pjrt._schedule.schedules import Blocks, Parts

_POLL_SECONDS = 0.05  # how soon a signal is answered during a compile
_is_shared = operator.attrgetter("is_shared")


def program_for(state: DeviceState, job: Job, key: Key) -> Program:
    """Return a program that serves the job, as far as is known. It may still be being built."""
    if (program := state.programs.find(key)) is None:
        if events.listeners:
            _explain(state, job, key)
        return _start(state, job, key, job.varying)
    if not program.has_interface or _serves(program, job):
        return program
    if events.listeners:
        cause, position = differences.from_layout(job.graph, job.numbers, program.numbers)
        events.report("recompile", cause, job.line(position))
    layout = numbers.loosened(job.graph, job.numbers, program.numbers)
    donatable = donatable_of(job) & program.interface.donated
    return state.keep(key, Program(key, job.cut.device, layout, donatable, job.cut.region, job.lines()))


def start_whole(state: DeviceState, job: Job, key: Key, blocks: Blocks) -> None:
    """Have the program that will take the place of these blocks built in the background."""
    if state.programs.find(key) is None:
        events.report("compile", f"a graph of {len(job.graph.nodes)} ops that has run in blocks so far")
        _start(state, job, key, job.varying | numbers.differing([blocks.first_numbers, job.numbers]))


def _start(state: DeviceState, job: Job, key: Key, varying: frozenset[int]) -> Program:
    # Processes that share a program must each get the same one, whatever their numbers are.
    is_local = all(each.is_fully_addressable for each in shardings.mesh_shardings(job.graph, key.types))
    shared = numbers.find_shared(job.graph, job.numbers, job.line) if is_local else {}
    layout = numbers.lay_out(job.graph, job.numbers, varying, shared)
    return state.keep(key, Program(key, job.cut.device, layout, donatable_of(job), job.cut.region, job.lines()))


def donatable_of(job: Job) -> frozenset[int]:
    return frozenset(index for index in job.donatable if not job.inputs[index].is_shared)


def _serves(program: Program, job: Job) -> bool:
    return (
        program.interface.donated <= job.donatable
        and program.numbers.fits(job.numbers)
        and not any(map(_is_shared, program.pick_donated(job.inputs)))
    )


def wait_for(queue: Queue, program: Program) -> None:
    """Wait a while, without the lock, for the program of the queue's first job."""
    job = queue.jobs[0]
    queue.progress = queue.progress or Progress()
    queue.progress.update(_describe(job), next(filter(None, map(job.line, range(len(job.places)))), None))
    awaited = [program.built, *_look_ahead(queue)]
    with internals.RecordFunctionFast("torch_pjrt::compile"):
        queue.state.lock.pause(functools.partial(futures.wait, awaited, _POLL_SECONDS, futures.FIRST_COMPLETED))


def _look_ahead(queue: Queue) -> list[futures.Future[None]]:
    """Start on the programs of the blocks that follow, so that they compile side by side. Return what holds that up."""
    place = 0
    while place < len(queue.jobs) and (job := queue.jobs[place]).kind is Kind.BLOCK and queue.failure is None:
        if job.padding is not None and job.padding.is_given_up:
            break
        if job.has_output_types:
            place += 1
            continue
        if isinstance(schedule := scheduling.schedule_of(queue.state, job, key := job.key()), Parts):
            queue.replace(place, job.in_parts(schedule))
            continue
        program = program_for(queue.state, job, key)
        if not program.traced.done():
            return [program.traced]
        if not program.has_interface or program.result_types is None:
            break
        if _serves(program, job):
            for value, array_type in zip(program.pick_results(job.outputs), program.result_types):
                value.type = array_type
            job.has_output_types = True
    return []


def _explain(state: DeviceState, job: Job, key: Key) -> None:
    is_recorded = job.kind is not Kind.BLOCK and job.padding is None
    if is_recorded and (change := differences.from_nearest(key, state.programs)):
        events.report("recompile", change[0], job.line(change[1]))
    else:
        events.report("compile", _describe(job))


def _describe(job: Job) -> str:
    kind = "block" if job.kind is Kind.BLOCK else "new graph" if job.padding is None else "padded graph"
    what = f"a {kind} of {len(job.graph.nodes)} ops"
    return f"{what} in {job.cut.region}" if job.cut.region else what
