"""Decides which of a graph's numbers are compiled in, and where the others are passed when it runs.

Integers and offsets are compiled in until they are seen to change. Floats are always passed. XLA compiles
equal kernels once, but kernels that read different places are not equal, so floats that are really one
number (the step size of each parameter, say) share a place for as long as their values stay the same.
"""

import itertools
import operator
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from torch_pjrt._ir.graph import Graph
from torch_pjrt._ir.plans import ForeachPlan

# Numbers that are equal by chance cost a second compile when they part, so it takes some evidence.
FEWEST_SHARING = 3


def picker(indices: Collection[Any]) -> Callable[[Any], Sequence[Any]]:
    """Return a function that takes these items from a sequence, without a loop in Python."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return lambda items: tuple([items[index] for index in indices])


@dataclass(frozen=True)
class NumberLayout:
    """Numbers are given by their index among the graph's."""

    constants: dict[int, Any]
    shared: dict[int, int]  # the earlier number whose place it uses
    vectors: tuple[tuple[type, tuple[int, ...]], ...]  # the rest, by the dtype that they are passed in

    def fits(self, numbers: Sequence[Any]) -> bool:
        return self._pick_constants(numbers) == self._constant_values and self.still_shares(numbers)

    def still_shares(self, numbers: Sequence[Any]) -> bool:
        """Bit for bit, since 0.0 is not -0.0."""
        if not self.shared:
            return True
        later, first = self._pick_shared
        return array("d", later(numbers)).tobytes() == array("d", first(numbers)).tobytes()

    def arguments(self, numbers: Sequence[Any]) -> list[np.ndarray]:
        with np.errstate(over="ignore"):  # as in torch, 1e300 becomes a float32 infinity
            return [np.array(pick(numbers), dtype) for dtype, pick in self._pick_vectors]

    @cached_property
    def _pick_constants(self) -> Callable[[Any], Sequence[Any]]:
        return picker(self.constants)

    @cached_property
    def _constant_values(self) -> tuple[Any, ...]:
        return tuple(self.constants.values())

    @cached_property
    def _pick_shared(self) -> list[Callable[[Any], Sequence[Any]]]:
        return [picker(self.shared), picker(self.shared.values())]

    @cached_property
    def _pick_vectors(self) -> list[tuple[type, Callable[[Any], Sequence[Any]]]]:
        return [(dtype, picker(indices)) for dtype, indices in self.vectors]


def lay_out(graph: Graph, numbers: Sequence[Any], varying: Collection[int], shared: dict[int, int]) -> NumberLayout:
    """`varying` are known to change."""
    constants = {i: numbers[i] for i, slot in enumerate(graph.slots) if not slot.varies and i not in varying}
    vectors = defaultdict(list)
    for index, slot in enumerate(graph.slots):
        if index not in constants and index not in shared:
            vectors[_vector_dtype(slot.dtype)].append(index)
    return NumberLayout(constants, shared, tuple((dtype, tuple(indices)) for dtype, indices in vectors.items()))


def _vector_dtype(dtype: np.dtype) -> type:
    if dtype.kind in "fV":  # "V" is bfloat16
        return np.float64 if dtype.itemsize == 8 else np.float32
    return dtype.type if dtype.kind == "c" else np.int64


def loosened(graph: Graph, numbers: Sequence[Any], layout: NumberLayout) -> NumberLayout:
    """Return a layout that fits these numbers too. All sharing ends at once, so that it costs one compile at most."""
    steady = {index for index, value in layout.constants.items() if numbers[index] == value}
    shared = layout.shared if layout.still_shares(numbers) else {}
    return lay_out(graph, numbers, set(range(len(numbers))) - steady, shared)


def differing(runs: Sequence[Sequence[Any]]) -> frozenset[int]:
    """Return the numbers that are not the same in all these runs of one graph."""
    return frozenset(index for index, values in enumerate(zip(*runs)) if len(set(values)) > 1)


def find_shared(graph: Graph, numbers: Sequence[Any], line_of: Callable[[int], Hashable]) -> dict[int, int]:
    """Map each float that repeats an earlier one, at the same place in the user's code, to that one's index."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for plan, _, _, position, _, indices in graph.statements():
        for place, slot, index in zip(itertools.count(), plan.slots, indices):
            if slot.varies and isinstance(numbers[index], float):
                where = position if isinstance(plan, ForeachPlan) else (plan, line_of(position), place)
                groups[where, slot, numbers[index].hex()].append(index)
    return {index: group[0] for group in groups.values() if len(group) >= FEWEST_SHARING for index in group[1:]}
