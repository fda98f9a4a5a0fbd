"""Finds the bounds that would have saved a family's recent runs the most work."""

import operator
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

Sizes = tuple[int, ...]

_MOST_VARIABLES_TO_HALVE = 4


class Run(NamedTuple):
    sizes: Sizes
    cost: int  # in the bucket that served it


def rounded_up(size: float, steps: int) -> int:
    """On a scale with this many steps for each doubling."""
    unit = max(1, (1 << int(size).bit_length() - 1) // steps)
    return int(-(-size // unit) * unit)


def best_bounds(runs: Sequence[Run], work_at: Callable[[Sizes], int]) -> Sizes:
    candidates = dict.fromkeys(map(_bounds_of, _groups(runs, work_at)))
    return max(candidates, key=lambda bounds: mean_saving(runs, bounds, work_at(bounds)))


def mean_saving(runs: Sequence[Run], bounds: Sizes, work: int) -> int:
    covered = (run for run in runs if all(map(operator.le, run.sizes, bounds)))
    return sum(max(0, run.cost - work) for run in covered) // len(runs)


def _groups(runs: Sequence[Run], work_at: Callable[[Sizes], int]) -> Iterator[Sequence[Sizes]]:
    """The lightest runs, in growing numbers, and those in the lower half of one size."""
    ordered = sorted((run.sizes for run in runs), key=work_at)
    for eighths in range(8, 0, -1):
        yield ordered[: -(-len(ordered) * eighths // 8)]
    for variable, column in enumerate(list(zip(*ordered))[:_MOST_VARIABLES_TO_HALVE]):
        middle = statistics.median_low(column)
        yield [sizes for sizes in ordered if sizes[variable] <= middle]


def _bounds_of(group: Sequence[Sizes]) -> Sizes:
    return tuple(rounded_up(max(column), 8) for column in zip(*group))
