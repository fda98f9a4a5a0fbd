"""Where to cut a tape that nothing else cuts.

A cut after a fixed number of ops would fall at another point of a loop each time, and each piece
would be compiled anew. So a tape that is seen to loop is cut just before one chosen op instead.
"""

from collections import Counter
from collections.abc import Sequence

from torch_pjrt._ir.graph import FORWARD
from torch_pjrt._ir.plans import Plan


def loop_anchor(plans: Sequence[Plan], phases: Sequence[int]) -> Plan | None:
    """Return the op to cut before, if the second half of these plans only repeats the first."""
    half = len(plans) // 2
    counts = Counter(plans[half:])
    if not counts.keys() <= set(plans[:half]):
        return None
    # A backward pass, or an update, is better left whole.
    forward = {plan for plan, phase in zip(plans[half:], phases[half:]) if phase == FORWARD}
    rarest = min((counts[plan] for plan in forward), default=0)
    # The half holds a part of an iteration, so ops that occur once in each can differ by one. Of those, the
    # digest picks the same in every run and every process, wherever in the loop the tape began.
    return min((plan for plan in forward if counts[plan] <= rarest + 1), key=lambda plan: plan.digest, default=None)
