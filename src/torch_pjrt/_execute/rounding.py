"""Tells rounding from a wrong value, element by element.

No fixed tolerance serves: a difference of large numbers magnifies an error, and `floor` turns it into a step. So the
CPU computes the same again and again, each time with other rounding errors, and a value has to lie among the results.
"""

from collections.abc import Callable, Sequence

import torch

from torch_pjrt._execute.jitter import Jitter, as_reals, is_inexact

MOST_TRIALS = 72
_MARGIN = 2  # beyond the trials' results, as a multiple of their spread


def outliers(found: Sequence[torch.Tensor], compute: Callable[[], Sequence[torch.Tensor]]) -> list[torch.Tensor]:
    """Return, for each of `found`, which elements rounding cannot explain. `compute` gives the CPU's results."""
    steps = [torch.finfo(x.dtype).eps if is_inexact(x) else 0 for x in found]
    found, wanted = list(map(as_reals, found)), list(map(as_reals, compute()))
    wrong = [~_are_same(*pair) for pair in zip(found, wanted, strict=True)]
    lows, highs = list(wanted), list(wanted)
    for trial in range(MOST_TRIALS):
        if not any(each.any() for each in wrong):
            break
        with Jitter(trial) as jitter:
            results = compute()
        if trial == 0 and not jitter.has_moved:  # every op is exact
            break
        for place, other in enumerate(map(as_reals, results)):
            low, high = lows[place], highs[place] = lows[place].minimum(other), highs[place].maximum(other)
            margin = _MARGIN * (high - low)
            if steps[place] and (high > low).any():  # an error that cancels still changes how later ops round
                margin += _MARGIN * steps[place] * wanted[place].abs()
            is_unstable = ~_are_same(other, wanted[place]) & ~margin.isfinite()
            wrong[place] &= ~(is_unstable | ((found[place] >= low - margin) & (found[place] <= high + margin)))
    return wrong


def _are_same(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a == b) | ((a != a) & (b != b))
