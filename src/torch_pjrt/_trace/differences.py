"""Says in words how one graph differs from another."""

from collections.abc import Iterable, Sequence

from torch_pjrt._runtime.source import Line
from torch_pjrt._trace import twins
from torch_pjrt._trace.evaluation import Node
from torch_pjrt._trace.jobs import Job, Key
from torch_pjrt._trace.programs import Program


def from_nearest(job: Job, key: Key, known: Iterable[Key]) -> tuple[str, Line] | None:
    """How the job differs from the most similar of `known`, and where. None if none is similar."""
    nearest = max(known, key=lambda other: _likeness(key, other), default=None)
    if nearest is None or 2 * _likeness(key, nearest)[0] <= max(len(key.nodes), len(nearest.nodes)):
        return None
    if key.nodes != nearest.nodes:
        cause, position = between_nodes(nearest.nodes, key.nodes)
        if len(key.kinds) == len(nearest.kinds) and len(key.nodes) == len(nearest.nodes):
            for source in key.nodes[position][1]:
                if source < 0 and (change := _input_change(key, nearest, ~source)):
                    return f"{change} in {key.nodes[position][0].name}", job.lines[position]
        return cause, job.lines[position]
    for index in range(len(key.kinds)):
        if change := _input_change(key, nearest, index):
            return change, next(line for (_, sources), line in zip(job.nodes, job.lines) if ~index in sources)
    if key.options != nearest.options:
        return f"the compile options went from {dict(nearest.options)} to {dict(key.options)}", job.lines[-1]
    output = min(set(key.outputs) ^ set(nearest.outputs))
    position = _holder([plan.outputs for plan, _ in job.nodes], output)
    fate = "is now kept" if output in key.outputs else "is no longer kept"
    return f"the result of {job.nodes[position][0].name} {fate}", job.lines[position]


def from_program(job: Job, program: Program) -> tuple[str, Line]:
    """Why a program with the job's key does not serve it."""
    for slot, old in program.constants.items():
        if job.numbers[slot] != old:
            position = _holder([len(plan.slots) for plan, _ in job.nodes], slot)
            change = f"a number or offset in {job.nodes[position][0].name} went from {old} to {job.numbers[slot]}"
            return f"{change}, and is passed at run time from now on", job.lines[position]
    for slot, first in program.twins.items():
        if not twins.still_equal({slot: first}, job.numbers):
            position = _holder([len(plan.slots) for plan, _ in job.nodes], slot)
            change = f"numbers in {job.nodes[position][0].name} that were equal are now {job.numbers[first]} and"
            return f"{change} {job.numbers[slot]}, and are passed apart from now on", job.lines[position]
    return "an input whose memory the program reused is now still needed", job.lines[-1]


def between_nodes(old: Sequence[Node], new: Sequence[Node]) -> tuple[str, int]:
    """The first difference, and its position in `new`."""
    position = next((i for i, pair in enumerate(zip(old, new)) if pair[0] != pair[1]), min(len(old), len(new)))
    if position == len(new):
        return f"the graph now ends before {old[position][0]}", position - 1
    if position == len(old):
        return f"the graph now goes on with {new[position][0]}", position
    if old[position][0] is new[position][0]:
        return f"{new[position][0].name} now reads other tensors", position
    if str(old[position][0]) == str(new[position][0]):
        return f"{new[position][0]} now has other strides or settings", position
    return f"{old[position][0]} became {new[position][0]}", position


def _input_change(key: Key, old: Key, index: int) -> str | None:
    if str(key.kinds[index]) == str(old.kinds[index]):
        return None if key.kinds[index] is old.kinds[index] else f"input {index} is placed differently"
    return f"input {index} went from {old.kinds[index]} to {key.kinds[index]}"


def _likeness(key: Key, other: Key) -> tuple[int, int, bool]:
    """How many ops have the same name when counted from the front or the back, and how many nodes are equal."""
    pairs = (list(zip(key.nodes, other.nodes)), list(zip(reversed(key.nodes), reversed(other.nodes))))
    named_alike = max(sum(a[0].name == b[0].name for a, b in side) for side in pairs)
    return named_alike, sum(a == b for a, b in pairs[0]), key.options == other.options


def _holder(counts: Sequence[int], index: int) -> int:
    """The position of the node that has item `index`, if each node has `counts[position]` items."""
    for position, count in enumerate(counts):
        index -= count
        if index < 0:
            return position
    raise IndexError(index)
