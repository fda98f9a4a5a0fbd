"""Whether to start a forward pass as soon as it is recorded, so that the device and the host work at the same time.

A read of the loss then waits for the forward pass alone, and the host records the next step during the rest.
That costs a second program, so it is done only where neither of them needs much longer than the other.
"""

from collections.abc import Sequence

from torch_pjrt._ir.plans import Plan
from torch_pjrt._schedule.policy import Policy


def is_worth_starting(forward: Sequence[Plan], policy: Policy) -> bool:
    if len(forward) >= policy.smallest_in_blocks:  # it will run in blocks, which overlap as it is
        return False
    recording = policy.work_of_recording * sum([len(plan.reads) + len(plan.output_bytes) for plan in forward])
    least, most = policy.overlap_range
    return least * recording < sum([plan.work for plan in forward]) <= most * recording
