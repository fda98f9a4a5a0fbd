"""Follows a failure through a graph, so that it costs what it would on the CPU and no more.

New tensors that depend on it are lost, and writes in place that depend on it are not made.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from torch_pjrt._ir.graph import UPDATE, Graph, Statement
from torch_pjrt._ir.plans import keep_as_it_is


@dataclass
class Damage:
    """Causes are inputs, by index. None stands for an earlier failure, which stops every update."""

    statements: list[Statement] = field(default_factory=list)  # those that are left to run
    lost: dict[int, int | None] = field(default_factory=dict)  # sources that have no value, with their causes
    held: dict[int, int | None] = field(default_factory=dict)  # sources that stay as they were before a write
    inputs_kept: dict[int, int] = field(default_factory=dict)  # for some of those, the input that they still are
    first_held: int | None = None  # the position from which writes are missing


def damage_from(
    graph: Graph, poisoned: Collection[int], held: Collection[int], blank: Collection[int], stops_updates: bool
) -> Damage:
    """`poisoned` inputs have no value, `held` ones miss a write, and `blank` ones were never written."""
    damage = Damage(lost={~index: index for index in poisoned}, held={~index: index for index in held})
    empty = {~index for index in blank}
    for statement in graph.single_statements():
        plan, targets = statement.plan, [statement.sources[position] for position in statement.plan.written]
        used = [source for position, source in enumerate(statement.sources) if position not in plan.replaced]
        causes = [damage.lost[source] for source in used if source in damage.lost]
        causes += [damage.held[source] for source in used if source in damage.held and source not in targets]
        if causes and statement.phase == UPDATE and not stops_updates:  # an update is made whole, or not at all
            return damage_from(graph, poisoned, held, blank, stops_updates=True)
        if not causes and not (stops_updates and statement.phase == UPDATE):
            damage.statements.append(
                statement._replace(sources=tuple([damage.inputs_kept.get(s, s) for s in statement.sources]))
            )
            damage.held.update(
                (new, damage.held[s]) for new, s in zip(statement.outputs, targets) if s in damage.held and s in used
            )
            continue
        cause = causes[0] if causes else None
        for output, old, nbytes in zip(
            statement.outputs, [*targets, *[None] * len(statement.outputs)], plan.output_bytes
        ):
            if old is None or old in damage.lost or old in empty:
                damage.lost[output] = cause
                continue
            damage.held[output] = cause
            damage.first_held = statement.position if damage.first_held is None else damage.first_held
            if (old := damage.inputs_kept.get(old, old)) < 0:
                damage.inputs_kept[output] = old
            else:
                damage.statements.append(
                    Statement(keep_as_it_is(nbytes), (old,), statement.phase % UPDATE, statement.position, [output], ())
                )
    return damage


def guarded_across(groups: Sequence[Sequence[Statement]], blank: Collection[int]) -> list[list[Statement]]:
    """Return the groups, with each write that depends on a check in an earlier group made an update.

    The device then holds it back by itself, and the host need not wait between the groups.
    """
    first_check: dict[int, int] = {}  # for a source, the earliest group that has a check which it depends on
    disposable = {~index for index in blank}  # sources that are lost anyway, if they depend on a failure
    guarded: list[list[Statement]] = []
    for index, group in enumerate(groups):
        guarded.append([])
        for statement in group:
            targets = [statement.sources[position] for position in statement.plan.written]
            depends = [first_check[s] for s in statement.sources if s in first_check and s not in targets]
            if min(depends, default=index) < index and not disposable.issuperset(targets):
                statement = statement._replace(phase=UPDATE)
            guarded[-1].append(statement)
            depends += [first_check[source] for source in targets if source in first_check]
            if depends or statement.plan.has_checks:
                first_check.update(dict.fromkeys(statement.outputs, min(depends, default=index)))
                disposable.update(statement.outputs[len(targets) :])
                disposable.update(output for output, old in zip(statement.outputs, targets) if old in disposable)
    return guarded
