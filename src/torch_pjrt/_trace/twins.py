"""Finds the run-time numbers of a job that are one number, such as the step size of each parameter.

XLA compiles equal kernels once, but kernels that read different places in the vector of numbers
are not equal. So twins share a place, for as long as their values stay the same.
"""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from torch_pjrt._runtime import source
from torch_pjrt._trace import placement
from torch_pjrt._trace.jobs import Job
from torch_pjrt._trace.plans import ForeachPlan

# Numbers that are equal by chance cost a second compile when they part, so it takes some evidence.
FEWEST = 3


def find(job: Job) -> dict[int, int]:
    """For each float that repeats an earlier one, at the same place in the user's code, that one's index."""
    if placement.spans_processes(job):  # each must get the same program, whatever its numbers
        return {}
    groups: dict[Hashable, list[int]] = defaultdict(list)
    indices = itertools.count()
    for position, ((plan, _), line) in enumerate(zip(job.nodes, job.lines)):
        for place, (slot, index) in enumerate(zip(plan.slots, indices)):
            number = job.numbers[index]
            if slot.varies and isinstance(number, float):
                where = position if isinstance(plan, ForeachPlan) else (plan, source.describe(line), place)
                groups[where, slot, number.hex()].append(index)
    return {index: group[0] for group in groups.values() if len(group) >= FEWEST for index in group[1:]}


def still_equal(twins: dict[int, int], numbers: Sequence[Any]) -> bool:
    """Bit for bit, since 0.0 is not -0.0."""
    later, first = (array("d", [numbers[index] for index in indices]) for indices in (twins, twins.values()))
    return later.tobytes() == first.tobytes()
