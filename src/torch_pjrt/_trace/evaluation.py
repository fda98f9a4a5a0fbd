"""Traces recorded nodes with JAX, and follows which results depend on which run-time checks.

A failed check (an index out of range, say) is only found after the program ran. So that it costs
what it would on the CPU and no more, new tensors that depend on it are poisoned, and in-place
writes that depend on it are not made.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from torch_pjrt._lowering.context import PASSED, Check
from torch_pjrt._runtime import source

Doubts = frozenset[int]
NO_DOUBTS: Doubts = frozenset()


@dataclass(slots=True)
class Cell:
    """A storage during tracing."""

    array: Array | None = None
    doubts: Doubts = NO_DOUBTS  # the checks that it depends on
    intact: bool = True  # whether it is still worth reading if one of them fails
    origin: int | None = None  # the input that it is, or that it overwrites

    def copy(self) -> "Cell":
        return Cell(self.array, self.doubts, self.intact, self.origin)


class Slot(NamedTuple):
    """One of the numbers that a node is recorded with."""

    dtype: np.dtype
    varies: bool  # if not, it is compiled in until it is seen to change


class Plan:
    """What an op does for one signature. Plans are interned, so that keys hash them by identity."""

    name: str
    device: int
    slots: tuple[Slot, ...]
    written: tuple[int, ...]  # the operands that it changes
    outputs: int  # those, and then its new storages
    draws: int = 0  # random offsets used. If any, the seed and the first offset are its last numbers.
    has_checks: bool = False
    fingerprint: int  # the same for a plan that is made again

    def apply(self, evaluation: "Evaluation", cells: Sequence[Cell], numbers: Sequence[Any]) -> list[Cell]:
        """Update the written cells, and return the new ones."""
        raise NotImplementedError


# A plan, and where its operands come from: ~i is input i, and n >= 0 is the nth output of any node.
Node = tuple[Plan, tuple[int, ...]]


@dataclass
class Evaluation:
    node: int = 0
    checks: list[tuple[int, str, Check | None]] = field(default_factory=list)
    codes: list[Any] = field(default_factory=list)
    guarding: set[int] = field(default_factory=set)  # the checks that can hold back a write
    _verdicts: dict[Doubts, Array] = field(default_factory=dict)

    def add_checks(self, name: str, checks: Iterable[Check], codes: Iterable[Array]) -> Doubts:
        first = len(self.checks)
        self.checks += [(self.node, name, check) for check in checks]
        self.codes += codes
        return frozenset(range(first, len(self.checks)))

    def poisoned_input(self, index: int) -> Cell:
        """An input that failed earlier stands for a check that always fails."""
        self.checks.append((index, "", None))
        self.codes.append(np.int64(0))
        return Cell(None, frozenset([len(self.checks) - 1]), intact=False, origin=index)

    def all_passed(self, doubts: Doubts) -> Array:
        if doubts not in self._verdicts:
            self.guarding |= doubts
            self._verdicts[doubts] = jnp.all(jnp.stack([self.codes[i] for i in sorted(doubts)]) == PASSED)
        return self._verdicts[doubts]

    def run(
        self, nodes: Sequence[Node], inputs: Sequence[Cell], numbers: Sequence[Any], lines: Sequence[source.Line]
    ) -> list[Cell]:
        """Return the output of every node, in order."""
        produced: list[Cell] = []
        first_number = 0
        for self.node, (plan, sources) in enumerate(nodes):
            shared = {s: (produced[s] if s >= 0 else inputs[~s]).copy() for s in sources}
            cells = [shared[s] for s in sources]
            with jax.named_scope(os.path.basename(source.describe(lines[self.node]))):  # for XLA's profile
                fresh = plan.apply(self, cells, numbers[first_number : first_number + len(plan.slots)])
            first_number += len(plan.slots)
            produced += [cells[position] for position in plan.written]
            produced += fresh
        return produced
