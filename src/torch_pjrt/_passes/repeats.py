"""Finds where a sequence repeats itself, as the layers of a model and the turns of a loop do."""

from typing import NamedTuple

import numpy as np

_WINDOWS = (1, 4, 16, 64)  # an item can come back within a period, but a long run of items hardly does
_PERIODS_TRIED = 4  # for each window
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Repeat(NamedTuple):
    """From `start` to `end`, each item equals the one `period` before it. The last turn may be incomplete."""

    start: int
    end: int
    period: int

    @property
    def turns(self) -> int:
        return (self.end - self.start) // self.period


def find_repeats(items: np.ndarray, fewest_turns: int, shortest: int) -> list[Repeat]:
    """Return repeats that do not overlap, in order. The longest is taken first."""
    found, stretches = [], [(0, len(items))]
    while stretches:
        start, end = stretches.pop()
        best = _longest(items[start:end], fewest_turns) if end - start >= shortest else None
        if best is not None and best.end - best.start >= shortest:
            found.append(Repeat(start + best.start, start + best.end, best.period))
            stretches += [(start, start + best.start), (start + best.end, end)]
    return sorted(found)


def _longest(items: np.ndarray, fewest_turns: int) -> Repeat | None:
    repeats = [_longest_with(items, period) for period in sorted(_likely_periods(items, len(items) // fewest_turns))]
    return max((r for r in repeats if r.turns >= fewest_turns), key=lambda r: r.turns * r.period, default=None)


def _likely_periods(items: np.ndarray, longest: int) -> set[int]:
    """Return the commonest distances from a run of items to where that run comes next."""
    periods: set[int] = set()
    hashes, width = items.astype(np.uint64) + np.uint64(1), 1
    for window in _WINDOWS:
        while width < window:
            mixed = hashes[:-width] * _MULTIPLIER
            hashes, width = (mixed ^ (mixed >> np.uint64(29))) + hashes[width:], 2 * width
        order = np.argsort(hashes, kind="stable")
        distances = np.diff(order)[hashes[order[1:]] == hashes[order[:-1]]]
        counts = np.bincount(distances[distances <= longest])
        periods.update(int(p) for p in np.argsort(-counts, kind="stable")[:_PERIODS_TRIED] if counts[p])
    return periods


def _longest_with(items: np.ndarray, period: int) -> Repeat:
    breaks = np.concatenate([[-1], np.flatnonzero(items[period:] != items[:-period]), [len(items) - period]])
    longest = int(np.argmax(np.diff(breaks)))
    return Repeat(int(breaks[longest]) + 1, int(breaks[longest + 1]) + period, period)
