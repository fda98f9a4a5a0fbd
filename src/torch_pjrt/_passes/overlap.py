"""Whether to start a forward pass as soon as it is recorded, so that the device and the host work at the same time.

A read of the loss then waits for the forward pass alone, and the host records the next step during the rest.
That costs a second program, so it is done only where neither of them needs much longer than the other.
"""

from collections.abc import Sequence

from torch_pjrt._graph.plans import Plan
from torch_pjrt._passes.blocks import SMALLEST_GRAPH

LEAST_SHARE, MOST_SHARE = 0.5, 4  # of the host's time that the device needs


def is_worth_starting(forward: Sequence[Plan], work_of_recording: int) -> bool:
    """`work_of_recording` is the work that the device does while the host deals with one tensor."""
    if len(forward) >= SMALLEST_GRAPH:  # it will run in blocks, which overlap as it is
        return False
    tensors = sum([len(plan.reads) + len(plan.output_bytes) for plan in forward])
    work = sum([plan.work for plan in forward])
    return LEAST_SHARE * work_of_recording * tensors < work <= MOST_SHARE * work_of_recording * tensors
