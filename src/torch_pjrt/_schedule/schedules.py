"""What the schedule is asked, and the four answers that it has."""

import enum
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch_pjrt._ir.array_types import InputTypes
from torch_pjrt._ir.graph import Graph
from torch_pjrt._passes.parts import Split
from torch_pjrt._shapes.buckets import Bucket
from torch_pjrt._shapes.fitting import Fit, Unbounded
from torch_pjrt._shapes.formulas import Sizes


class Allowed(enum.Flag):
    """What may be done with a job, besides compiling it whole."""

    REPLAY = enum.auto()
    PADDING = enum.auto()
    BLOCKS = enum.auto()


ANY = ~Allowed(0)


@dataclass(frozen=True)
class Request:
    """A job, without its arrays."""

    graph: Graph
    numbers: Sequence[Any] = ()
    types: InputTypes = ()
    allowed: Allowed = ANY
    varying: frozenset[int] = frozenset()  # numbers that are already known to change
    is_on_mesh: bool = False
    ends_at_collective: bool = False
    is_preparing: bool = False  # whether `torch_pjrt.prepare` runs it


@dataclass(frozen=True)
class Schedule:
    reason: str
    refusal: Unbounded | None = field(default=None, kw_only=True)  # if padding was tried just now, why it failed


@dataclass(frozen=True)
class Whole(Schedule):
    def __str__(self) -> str:
        return f"one program, as {self.reason}"


@dataclass(frozen=True)
class Replay(Schedule):
    def __str__(self) -> str:
        return f"a replay on torch's CPU kernels, as {self.reason}"


@dataclass(frozen=True)
class Padded(Schedule):
    """The job becomes one on padded arrays, which is scheduled in its turn."""

    fit: Fit
    bounds: Sizes
    variables: Sizes
    bucket: Bucket | None = None  # None until a new one has been built

    def __str__(self) -> str:
        sizes = ", ".join(f"{size} to {bound}" for size, bound in zip(self.variables, self.bounds))
        return f"padded from {sizes}, as {self.reason}"


@dataclass(frozen=True)
class Parts(Schedule):
    """The job becomes one for each part. Each is scheduled in its turn, unless it is to be replayed."""

    split: Split
    varying: Sequence[frozenset[int]] = ()  # for each part, numbers that are known to change
    replays: Sequence[Replay | None] = ()

    def __str__(self) -> str:
        return f"{self._sizes('parts')}, as {self.reason}"

    def _sizes(self, noun: str) -> str:
        counts = Counter(part.graph for part in self.split.parts)
        sizes = [f"{count} x " * (count > 1) + str(len(graph.nodes)) for graph, count in counts.items()]
        return f"{len(self.split.parts)} {noun} of {' + '.join(sizes)} ops"


@dataclass(frozen=True)
class Blocks(Parts):
    """Parts that run with no wait for each other's checks. The graph's later jobs take them too."""

    until: float = math.inf  # the run at which the schedule is to be asked again
    first_numbers: Sequence[Any] = ()
    compiles_whole: bool = False  # in the background

    def __str__(self) -> str:
        return f"{self._sizes('blocks')}, as {self.reason}"
