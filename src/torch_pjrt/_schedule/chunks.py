"""Finds the chunks of a graph: stretches, such as micro-batches, that each take much memory and then give it back.

Torch runs them in turn. Nothing ties XLA to that order, and it would keep all of them alive at once.
"""

import bisect
from collections.abc import Sequence

import numpy as np

from torch_pjrt._ir.graph import Graph, Statement
from torch_pjrt._schedule.policy import Policy

_LEAST_DEPTH = 0.75  # of a drop between two chunks, as a share of the deepest


def chunk_edges(graph: Graph, temporary_bytes: int, other_bytes: int, policy: Policy) -> list[int]:
    """Return where to split a graph, if torch would take far less. `other_bytes` are its inputs' and results'."""
    if temporary_bytes <= policy.smallest_excess:
        return []
    statements = list(graph.statements())
    during, before = _live_bytes(graph, statements)
    if temporary_bytes - during.max() <= max(
        policy.smallest_excess, policy.excess_share * (during.max() + other_bytes)
    ):
        return []
    walls = np.minimum(np.maximum.accumulate(during)[:-1], np.maximum.accumulate(during[::-1])[::-1][1:])
    depth = _LEAST_DEPTH * (walls - before[1:]).max(initial=0)
    edges = _valleys(during, before, depth) if depth > 0 else []
    return edges if _has_independent_chunk(statements, edges, depth / 2) else []


def _live_bytes(graph: Graph, statements: Sequence[Statement]) -> tuple[np.ndarray, np.ndarray]:
    """Return the bytes of the storages that the graph makes and drops, during each statement and just before it."""
    kept = {graph.origins.get(output, output) for output in graph.outputs}
    last_use = {
        graph.origins.get(source, source): statement.position
        for statement in statements
        for source in statement.sources
    }
    born, dead = np.zeros((2, len(statements) + 1), np.int64)
    seen = set[int]()
    for statement in statements:
        for place, (output, nbytes) in enumerate(zip(statement.outputs, statement.plan.output_bytes)):
            storage = graph.origins.get(output, output)
            is_new = place >= len(statement.plan.written) or statement.plan.written[place] in statement.plan.replaced
            if is_new and storage not in seen and storage not in kept:
                born[statement.position] += nbytes
                dead[last_use.get(storage, statement.position) + 1] += nbytes
            seen.add(storage)
    during = np.cumsum(born - dead)[:-1]
    return during, during - born[:-1]


def _valleys(during: np.ndarray, before: np.ndarray, depth: float) -> list[int]:
    """Return the lowest point of each drop that is this deep on both sides."""
    edges, peak, lowest = [], 0, 0
    for position, level in enumerate(during.tolist()):
        if before[position] < before[lowest] or lowest < 0:
            lowest = position
        if min(peak, level) - before[lowest] >= depth:
            edges.append(lowest)
            peak, lowest = level, -1
        elif level > peak:
            peak, lowest = level, -1
    return edges


def _has_independent_chunk(statements: Sequence[Statement], edges: Sequence[int], nbytes: float) -> bool:
    """Return whether a chunk can make this many bytes before the last one has ended. A model's layers cannot."""
    latest: dict[int, int] = {}  # for each source, the last earlier chunk that it needs, if any
    owners: dict[int, int] = {}
    early_bytes = [0] * (len(edges) + 1)
    for statement in statements:
        chunk = bisect.bisect(edges, statement.position)
        made = [source for source in statement.sources if source >= 0]
        needs = max((owners[s] if owners[s] < chunk else latest[s] for s in made), default=-1)
        owners.update(dict.fromkeys(statement.outputs, chunk))
        latest.update(dict.fromkeys(statement.outputs, needs))
        if needs < chunk - 1:
            early_bytes[chunk] += sum(statement.plan.output_bytes)
    return max(early_bytes) >= nbytes > 0
