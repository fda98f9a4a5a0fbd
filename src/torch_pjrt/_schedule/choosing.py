"""The schedule: pure functions from a graph and its past to the way that it runs."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from torch_pjrt._ir.plans import ForeachPlan
from torch_pjrt._passes import failures, numbers, parts
from torch_pjrt._passes.replayable import is_replayable
from torch_pjrt._schedule import blocks, bounds, chunks
from torch_pjrt._schedule.history import Past
from torch_pjrt._schedule.policy import Policy
from torch_pjrt._schedule.schedules import Allowed, Blocks, Parts, Replay, Request, Schedule, Whole
from torch_pjrt._shapes.fitting import Unbounded


def schedule(request: Request, past: Past, policy: Policy) -> Schedule:
    """Return how to run a graph that has no program and no parts yet."""
    if past.covers:
        chosen = bounds.in_known_bucket(request, past, policy)
        return _compiled(request, past, policy, chosen.reason) if isinstance(chosen, Whole) else chosen
    refusal = None if past.family is None else past.family.refusal
    if cheaper := _with_foreach_apart(request, refusal) or _replayed(request, past, policy):
        return cheaper
    try:
        padded = bounds.in_new_bucket(request, past, policy)
    except Unbounded as refusal:
        exact = _with_foreach_apart(request, refusal) or _compiled(request, past, policy, "it cannot be padded")
        return replace(exact, refusal=refusal)
    return padded or _compiled(request, past, policy, "it is new" if past.runs == 1 else "it has come back")


def next_tier(standing: Blocks, runs: int, policy: Policy) -> Schedule:
    """Return how to run a graph that has run in blocks so far."""
    if runs < standing.until:
        return standing
    if standing.compiles_whole:
        return Whole(f"it has run {runs} times")
    reason, until = "its whole program is being compiled", standing.until * policy.wait_for_whole
    return replace(standing, reason=reason, until=until, compiles_whole=True)


def for_memory(request: Request, temporary_bytes: int, other_bytes: int, policy: Policy) -> Parts | None:
    """Return chunks to run in place of a program that takes this much memory, if they take far less."""
    if not (edges := chunks.chunk_edges(request.graph, temporary_bytes, other_bytes, policy)):
        return None
    split = parts.split_at(request.graph, edges)
    return Parts("one program would keep all these chunks in memory at once", split, _varying(split, request))


def _replayed(request: Request, past: Past, policy: Policy) -> Schedule | None:
    graph, family = request.graph, past.family
    if not policy.replays or Allowed.REPLAY not in request.allowed:
        return None
    # One padded program would serve the family, so all its runs count.
    may_pad, runs = (True, family.runs) if family is not None and family.refusal is None else (False, past.runs)
    if runs > policy.most_replays:
        return None
    if not may_pad and past.variants >= policy.variants_before_replay:
        replay = Replay("their shapes keep changing")
    elif past.one_offs >= policy.one_offs_before_replay and blocks.is_small(graph, policy):
        replay = Replay("small graphs like theirs have seldom come back")
    else:
        return None
    stretches = [(kind, len(list(group))) for kind, group in itertools.groupby(graph.plans, is_replayable)]
    if len(stretches) == 1:
        return replay if stretches[0][0] else None
    split = parts.split_at(graph, itertools.accumulate(length for _, length in stretches[:-1]))
    return Parts("only some of its ops can be replayed", split, replays=[replay if k else None for k, _ in stretches])


def _with_foreach_apart(request: Request, refusal: Unbounded | None) -> Parts | None:
    graph = request.graph
    if refusal is None or not isinstance(graph.plans[refusal.position], ForeachPlan):
        return None
    statements = list(graph.single_statements())
    if tuple([statement.plan for statement in statements]) == graph.plans:
        return None
    return Parts("a foreach op is padded element by element", parts.Split(graph, [statements]))


def _compiled(request: Request, past: Past, policy: Policy, reason: str) -> Schedule:
    graph, turns_vary = request.graph, past.lengths >= policy.lengths_before_blocks
    if Allowed.BLOCKS not in request.allowed or (groups := blocks.into_blocks(graph, policy, turns_vary)) is None:
        return Whole(reason)
    blank = [index for index, each in enumerate(request.types) if each is None]
    split = parts.Split(graph, failures.guarded_across(groups, blank))
    is_too_wide = blocks.is_wide(graph, policy) and graph.inputs - len(blank) > policy.most_inputs_of_a_wide_whole
    joined_at = policy.training_step_that_compiles_whole if graph.has_update else policy.run_that_compiles_whole
    until = math.inf if turns_vary or is_too_wide or blocks.size_of(graph) > policy.largest_whole else joined_at
    reason = "they serve any count of turns" if turns_vary else "they compile sooner"
    return Blocks(reason, split, _varying(split, request), until=until, first_numbers=request.numbers)


def _varying(split: parts.Split, request: Request) -> Sequence[frozenset[int]]:
    """Numbers in which equal parts differ would otherwise cost their program a second compile."""
    runs = defaultdict(list)
    for part in split.parts:
        runs[part.graph].append([request.numbers[index] for index in part.numbers])
    varying = {graph: set(numbers.differing(each)) for graph, each in runs.items()}
    for part in split.parts:
        varying[part.graph].update(place for place, index in enumerate(part.numbers) if index in request.varying)
    return [frozenset(varying[part.graph]) for part in split.parts]
