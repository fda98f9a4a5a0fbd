"""Finds out whether all the ranks that a job's collectives connect hold that job, and one program for it.

A rank asks each of its groups in the order in which the job first uses them, as its collectives would, and passes on
what it has heard. On a mesh, that tells every rank about every other. It stops at the first group that differs.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax

from torch_pjrt._execute.joining import Terms
from torch_pjrt._lowering.replicas import Groups
from torch_pjrt._runtime import client
from torch_pjrt._runtime.agreement import Facts


class Asked(Protocol):
    devices: tuple[Any, ...]

    def ask(self, call: str, facts: Facts) -> Facts | None: ...


def answer(
    groups: Sequence[Asked], job: str, program: str | None, constants: Callable[[], dict[int, Any]]
) -> Terms | bool:
    if (facts := _ask_all(groups, f"a step with collectives ({job})", {"program": program})) is None:
        return False
    if facts["program"] is not None:
        return True
    mine = constants()
    facts = {f"number {index}": None if number is None else repr(number) for index, number in mine.items()}
    facts[f"device {client.devices()[0].id}"] = [[device.id for device in group.devices] for group in groups]
    if (facts := _ask_all(groups, f"the compile of a step with collectives ({job})", facts)) is None:
        return False
    table = {int(name.split()[1]): fact for name, fact in facts.items() if name.startswith("device")}
    if not all(member in table for row in table.values() for group in row for member in group):
        return False  # the groups form no mesh
    by_id, replicas = {device.id: device for device in jax.devices()}, {each: n for n, each in enumerate(sorted(table))}
    members = [sorted({tuple(map(replicas.__getitem__, group)) for group in each}) for each in zip(*table.values())]
    if any(len(set(map(len, rows))) > 1 for rows in members):
        return False
    same = {index for index in mine if facts[f"number {index}"] is not None}
    return Terms([by_id[each] for each in replicas], [Groups(tuple(rows)) for rows in members], same)


def _ask_all(groups: Sequence[Asked], call: str, facts: Any) -> Any:
    for place, group in enumerate(groups):
        if (facts := group.ask(f"{call}, in round {place},", facts)) is None:
            break
    return facts
