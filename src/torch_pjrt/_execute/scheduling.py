"""Settles how a job is run: by a program, in parts, or by a replay. The passes decide, and this applies it."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch_pjrt._execute import placement, replay
from torch_pjrt._execute.jobs import Job, Split
from torch_pjrt._execute.programs import Program
from torch_pjrt._execute.state import DeviceState
from torch_pjrt._passes import blocks, differences, failures, numbers, parts
from torch_pjrt._passes.differences import Key
from torch_pjrt._runtime import client, events, settings, source

RUNS_BEFORE_JOINING = 128


class Unfinished(NamedTuple):
    """A program that is being built. Ask again when it is."""

    program: Program


def schedule(state: DeviceState, job: Job, key: Key) -> Program | Unfinished | list[Job] | str:
    """The job's program; or the jobs that take its place; or why it is to be replayed."""
    if (program := state.programs.find(key)) is not None:
        is_built = program.built.done()
        if not program.has_interface or program.serves(job):
            return program if is_built else Unfinished(program)
        if events.listeners:
            cause, position = differences.from_layout(job.graph, job.numbers, program.numbers)
            events.report("recompile", cause, job.line(position))
        return Unfinished(state.programs.put(key, Program(job, program)))
    if (split := state.splits.find((key, job.name is None))) is not None:
        return schedule(state, job, key) if _is_joined(state, job, key, split) else split.jobs_for(job)
    # Processes that share a mesh must all run one program, whatever else each has seen.
    meshes = placement.mesh_shardings(job.graph, key.types)
    is_free = job.name is None and all(sharding.is_fully_addressable for sharding in meshes)
    if is_free and not job.is_block and (cheaper := _without_compiling(state, job)):
        return cheaper
    if not job.is_block:
        _warn_of_changing_shapes(state, job)
    if is_free and not meshes and (split := _into_blocks(job, key)):
        return state.splits.put((key, True), split).jobs_for(job)
    if events.listeners:
        _explain_compile(state, job, key)
    return Unfinished(state.programs.put(key, Program(job)))


def _is_joined(state: DeviceState, job: Job, key: Key, split: Split) -> bool:
    """Blocks start sooner and run slower, so a training step that goes on gets one program, in the background."""
    if split.first_numbers is None:
        return False
    split.runs += 1
    if split.runs == RUNS_BEFORE_JOINING:
        events.report("compile", f"a step of {len(job.graph.nodes)} ops that has run in blocks so far")
        job.varying |= numbers.differing([split.first_numbers, job.numbers])
        split.whole = Program(job)
    if split.runs < 2 * RUNS_BEFORE_JOINING:  # by a count and not when it is ready, so that runs repeat
        return False
    state.programs.put(key, split.whole)
    del state.splits[key, True]
    return True


def _without_compiling(state: DeviceState, job: Job) -> list[Job] | str | None:
    graph = job.graph
    if not job.is_part and (found := state.stable_stretches.split(graph, job.numbers)):
        events.report("cut", "a part of the graph keeps changing, and is run apart from the rest", job.line(-1))
        split = Split(graph, [part for part, _ in found])
        split.varying = [varying for _, varying in found]
        return split.jobs_for(job)
    if settings.mode != "auto" or client.platform() != "cpu" or job.options or job.replay_failed:
        return None
    served = list(map(replay.serves, graph.plans))
    if not (any(served) and replay.can_read(job)):
        return None
    reason = job.reason_to_replay or state.history.reason_to_replay(graph)
    if reason is None or all(served):
        return reason
    edges = [position for position in range(1, len(served)) if served[position] != served[position - 1]]
    jobs = Split(graph, parts.split_at(graph, edges)).jobs_for(job)
    for each in jobs:
        each.reason_to_replay = reason
    return jobs


def _into_blocks(job: Job, key: Key) -> Split | None:
    graph = job.graph
    groups = blocks.into_blocks(graph)
    if groups is None:
        return None
    blank = [index for index, each in enumerate(key.types) if each is None]
    split = Split(graph, parts.split(failures.guarded_across(groups, blank), graph.outputs), are_blocks=True)
    split.varying = _varying_between(split.parts, job)
    if graph.has_update and not job.is_part and blocks.size_of(graph) <= blocks.LARGEST_TRAINING_STEP:
        split.first_numbers = job.numbers
    return split


def _varying_between(found: Sequence[parts.Part], job: Job) -> list[frozenset[int]]:
    """Numbers in which the blocks of one program differ would otherwise cost that program a second compile."""
    runs = defaultdict(list)
    for part in found:
        runs[part.graph].append([job.numbers[index] for index in part.numbers])
    varying = {graph: set(numbers.differing(each)) for graph, each in runs.items()}
    for part in found:
        varying[part.graph].update(place for place, index in enumerate(part.numbers) if index in job.varying)
    return [frozenset(varying[part.graph]) for part in found]


def _explain_compile(state: DeviceState, job: Job, key: Key) -> None:
    if not job.is_block and (change := differences.from_nearest(key, state.programs)):
        events.report("recompile", change[0], job.line(change[1]))
    else:
        events.report("compile", describe(job))


def describe(job: Job) -> str:
    what = f"a {'block' if job.is_block else 'new graph'} of {len(job.graph.nodes)} ops"
    return f"{what} in {job.name}" if job.name else what


def _warn_of_changing_shapes(state: DeviceState, job: Job) -> None:
    if settings.mode != "eager" and (noted := state.history.note_compile(job.graph)):
        cause, position = differences.between_nodes(noted[0].nodes, job.graph.nodes)
        warnings.warn(
            f"torch_pjrt has compiled the same ops for {noted[1]} different shapes or settings. The last "
            f"time, {cause}, at {source.describe(job.line(position))}. Pad inputs to a few fixed sizes, or use a "
            "static KV cache. `with torch_pjrt.explain():` shows the cause of each compile.",
            stacklevel=2,
        )
