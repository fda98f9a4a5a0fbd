"""What a graph's collectives have to wait for in one program, and how the graph is split if they run one by one."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_pjrt._ir.collectives import Collective
from torch_pjrt._ir.graph import Graph, Statement
from torch_pjrt._passes import parts


class Wait(NamedTuple):
    """From some node on, and up to a collective, these sources are read only after work that they do not depend on."""

    sources: list[int]
    collective: int  # the position of an earlier one
    result: int | None  # of other work


def groups_of(graph: Graph) -> list[Any]:
    """Return the groups of its collectives, in the order of their first use."""
    return list(dict.fromkeys(plan.group for plan in graph.plans if type(plan) is Collective))


def waits_of(graph: Graph) -> dict[int, list[Wait]]:
    """Return the waits, by the positions at which they begin.

    A collective follows the last one of its group. A gather of weights, with the work that prepares its operand, also
    follows the work that was recorded before that one, so it overlaps one layer's arithmetic. XLA would else gather
    every layer at once, and keep it for the backward pass.
    """
    statements = list(graph.statements())
    last_read = {source: statement.position for statement in statements for source in statement.sources}
    latest: dict[int, int] = {}  # for each source that depends on collectives, the position of the last
    previous: dict[Any, int] = {}  # by group
    waits = defaultdict(list)
    for plan, sources, _, position, outputs, _ in statements:
        follows = max((latest[sources[i]] for i in plan.reads if sources[i] in latest), default=None)
        if type(plan) is Collective:
            before = previous.get(plan.group)
            if before is not None and follows is None and sum(plan.output_bytes) > plan.source.storage_nbytes:
                earlier = (output for place in reversed(range(before)) for output in statements[place].outputs)
                result = next((each for each in earlier if each in latest and last_read.get(each, 0) > before), None)
                start, weights = _preparation(statements[before + 1 : position + 1])
                waits[start].append(Wait(weights, before, result))
            elif before not in (None, follows):
                waits[position].append(Wait([sources[0]], before, None))
            follows = previous[plan.group] = position
        if follows is not None:
            latest.update(dict.fromkeys(outputs, follows))
    return dict(waits)


def _preparation(statements: Sequence[Statement]) -> tuple[int, list[int]]:
    """Return where among these the work for the last one begins, and what that reads from before them."""
    needed, start = set(statements[-1].outputs), statements[-1].position
    for statement in reversed(statements):
        if not needed.isdisjoint(statement.outputs):
            needed.difference_update(statement.outputs)
            needed.update(statement.sources[operand] for operand in statement.plan.reads)
            start = statement.position
    return start, sorted(needed)


def trimmed(graph: Graph) -> parts.Split:
    """Return parts for the first nodes that no collective needs, for those up to the last collective, and for the rest.

    Ranks often differ only there: in what they do with the last step's loss, or in the sizes of the shards they update.
    """
    needed, first, end = set[int](), 0, 0
    for plan, sources, _, position, outputs, _ in reversed(list(graph.statements())):
        if plan.is_collective or not needed.isdisjoint(outputs):
            needed.update(sources)
            first, end = position, end or position + 1
    return parts.split_at(graph, [edge for edge in (first, end) if 0 < edge < len(graph.plans)])


def apart(graph: Graph) -> parts.Split:
    """Return a part for each collective, and one for each stretch between them.

    A part cannot start before the results that it reads have come. So a copy of one is put off until it is needed.
    """
    groups: list[list[Statement]] = [[]]
    results: set[int] = set()
    put_off: dict[int, Statement] = {}  # by their outputs
    for statement in graph.statements():
        plan, sources = statement.plan, statement.sources
        for source in sources:
            if source in put_off:
                groups[-1].append(put_off.pop(source))
        if type(plan) is Collective:
            groups += [[statement], []]
            results = set(statement.outputs)
        elif (
            plan.name == "aten::copy_" and not groups[-1] and sources[-1] in results and _is_last_read(graph, statement)
        ):
            put_off[statement.outputs[0]] = statement
        else:
            groups[-1].append(statement)
    groups[-1] += put_off.values()
    return parts.Split(graph, list(filter(None, groups)))


def _is_last_read(graph: Graph, copy: Statement) -> bool:
    return not any(copy.sources[-1] in sources for sources in graph.skeleton.sources[copy.position + 1 :])
