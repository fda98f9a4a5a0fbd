"""Settles how a job is run: by a program, in parts, or by a replay. The passes decide, and this applies it."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch_pjrt._execute import arrivals, padding, placement, replay
from torch_pjrt._execute.jobs import Job, Split
from torch_pjrt._execute.programs import Program
from torch_pjrt._execute.state import DeviceState
from torch_pjrt._passes import blocks, differences, failures, numbers, parts
from torch_pjrt._passes.differences import Key
from torch_pjrt._passes.families import Family
from torch_pjrt._runtime import client, events, settings, source

RUNS_BEFORE_JOINING = 128


class Unfinished(NamedTuple):
    """A program that is being built. Ask again when it is."""

    program: Program


def schedule(state: DeviceState, job: Job, key: Key) -> Program | Unfinished | Job | list[Job] | str:
    """The job's program; or its padded form; or the parts that take its place; or why it is to be replayed."""
    if (program := state.programs.find(key)) is not None:
        is_built = program.built.done()
        if is_built and program.chunk_edges:
            return _in_chunks(state, job, key, program.chunk_edges)
        if not program.has_interface or program.serves(job):
            return program if is_built else Unfinished(program)
        if events.listeners:
            cause, position = differences.from_layout(job.graph, job.numbers, program.numbers)
            events.report("recompile", cause, job.line(position))
        return Unfinished(state.keep(key, Program(job, program)))
    if (split := state.splits.find((key, job.name is None))) is not None:
        return schedule(state, job, key) if _is_joined(state, job, key, split) else split.jobs_for(job)
    # Processes that share a mesh must all run one program, whatever else each has seen.
    meshes = placement.mesh_shardings(job.graph, key.types)
    is_local = all(sharding.is_fully_addressable for sharding in meshes)
    is_free = job.name is None and is_local
    family = state.families.of(job.graph) if is_local and padding.may_pad(job) else None
    if family is not None and (padded := padding.in_known_bucket(family, job)):
        return padded
    if family is not None and (apart := padding.with_foreach_apart(family, job)):
        return apart
    # Collectives cut a step into many small and similar graphs, which all come back.
    may_shun = is_free and not job.is_block and job.padding is None and not arrivals.has_peers
    if may_shun and (stretches := _stable_apart(state, job)):
        return stretches
    if may_shun and (cheaper := _replayed(state, job, family)):
        return cheaper
    if family is not None and not job.stays_exact and (padded := padding.in_new_bucket(state, family, job)):
        return padded
    if not job.is_block and job.padding is None and not (arrivals.has_peers and family and not family.refusal):
        _warn_of_changing_shapes(state, job, family)
    if is_free and not meshes and (split := _into_blocks(job, key)):
        return state.splits.put((key, True), split).jobs_for(job)
    if events.listeners:
        _explain_compile(state, job, key)
    return Unfinished(state.keep(key, Program(job)))


def _in_chunks(state: DeviceState, job: Job, key: Key, edges: Sequence[int]) -> list[Job]:
    events.report("cut", f"as one program, {len(edges) + 1} chunks would take memory at once", job.line(edges[0]))
    split = Split(job.graph, parts.split_at(job.graph, edges))
    split.varying = _varying_between(split.parts, job)
    del state.programs[key]
    return state.splits.put((key, job.name is None), split).jobs_for(job)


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
    state.keep(key, split.whole)
    del state.splits[key, True]
    return True


def _stable_apart(state: DeviceState, job: Job) -> list[Job] | None:
    if job.is_part or job.stays_exact or not (found := state.stable_stretches.split(job.graph, job.numbers)):
        return None
    events.report("cut", "a part of the graph keeps changing, and is run apart from the rest", job.line(-1))
    split = Split(job.graph, [part for part, _ in found])
    split.varying = [varying for _, varying in found]
    return split.jobs_for(job)


def _replayed(state: DeviceState, job: Job, family: Family | None) -> list[Job] | str | None:
    graph = job.graph
    if settings.mode != "auto" or not client.platform().is_host or job.options or job.replay_failed:
        return None
    if job.stays_exact or padding.is_preparing():
        return None
    served = list(map(replay.serves, graph.plans))
    if not (any(served) and replay.can_read(job)):
        return None
    may_pad = family is not None and family.refusal is None
    reason = job.reason_to_replay or state.history.reason_to_replay(graph, may_pad)
    if reason is None and family is not None and all(served) and padding.is_watched(state, family, job):
        return "the range of their sizes is not yet known"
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
    if not job.is_block and job.padding is None and (change := differences.from_nearest(key, state.programs)):
        events.report("recompile", change[0], job.line(change[1]))
    else:
        events.report("compile", describe(job))


def describe(job: Job) -> str:
    kind = "block" if job.is_block else "new graph" if job.padding is None else "padded graph"
    what = f"a {kind} of {len(job.graph.nodes)} ops"
    return f"{what} in {job.name}" if job.name else what


def _warn_of_changing_shapes(state: DeviceState, job: Job, family: Family | None) -> None:
    if settings.mode != "eager" and not job.stays_exact and (noted := state.history.note_compile(job.graph)):
        why = f" They cannot be padded: {family.refusal}." if family is not None and family.refusal else ""
        cause, position = differences.between_nodes(noted[0].nodes, job.graph.nodes)
        warnings.warn(
            f"torch_pjrt has compiled the same ops for {noted[1]} different shapes or settings. The last "
            f"time, {cause}, at {source.describe(job.line(position))}.{why} A few fixed sizes would compile less. "
            "`with torch_pjrt.explain():` shows the cause of each compile.",
            stacklevel=2,
        )
