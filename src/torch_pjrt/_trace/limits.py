"""When to cut a tape that nothing else cuts.

A cut after a fixed number of ops would fall at another point of a loop each time, and each piece
would be compiled anew. So a tape that is seen to loop is cut just before one chosen op instead.
"""

from collections import Counter

from torch_pjrt._trace.evaluation import Plan
from torch_pjrt._trace.tape import Tape

FIRST_REVIEW = 512  # nodes; the tape is reviewed again each time it has doubled
MOST_NODES = 1 << 16
MOST_DEAD_BYTES = 128 << 20


def loop_anchor(tape: Tape) -> Plan | None:
    """The op to cut before, if the tape's second half only repeats the first on the same tensors.

    The layers of a deep model repeat too, but each brings weights of its own.
    """
    half = len(tape.nodes) // 2
    early, late = tape.nodes[:half], tape.nodes[half:]
    newest_early_input = min((source for _, sources in early for source in sources), default=0)
    if any(source < newest_early_input for source in tape.values() if source < 0):
        return None
    if not {plan for plan, _ in late} <= {plan for plan, _ in early}:
        return None
    # Nodes without a line come from autograd's thread: a backward pass is better left whole.
    forward = {plan for (plan, _), line in zip(late, tape.lines[half:]) if line is not None}
    counts = Counter(plan for plan, _ in late)
    rarest = min((counts[plan] for plan in forward), default=0)
    # The half holds a part of an iteration, so ops that occur once in each can differ by one.
    return min((plan for plan in forward if counts[plan] <= rarest + 1), key=id, default=None)


def dead_bytes(tape: Tape) -> int:
    """The size of the inputs that only the tape still holds."""
    inputs = zip(tape.inputs, tape.serials)
    return sum(value.array.nbytes for value, serial in inputs if value.array is not None and serial not in tape)
