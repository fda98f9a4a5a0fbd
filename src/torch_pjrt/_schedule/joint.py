"""Whether a graph with collectives is worth one program. Its parts are quicker to compile, and can be padded."""

from collections.abc import Sequence

from torch_pjrt._ir.graph import Graph
from torch_pjrt._schedule import blocks
from torch_pjrt._schedule.policy import Policy


def is_worth_compiling(graph: Graph, recent: Sequence[int], is_in_region: bool, policy: Policy) -> bool:
    """`recent` has the hashes of the last graphs with the same ops, this one included."""
    size, runs = blocks.size_of(graph), recent.count(hash(graph))
    if size > policy.largest_whole:
        return False
    if len(set(recent)) > policy.most_first_variants:
        return runs >= policy.runs_of_a_joint_size
    is_quick_step = graph.has_update and size < policy.smallest_training_step_in_blocks
    return is_in_region or is_quick_step or runs >= policy.runs_before_joining
