"""Compiles the programs for a range of sizes before they are needed."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch_pjrt._device import module
from torch_pjrt._execute import scheduling
from torch_pjrt._runtime import settings


def prepare(function: Callable[..., Any], /, **ranges: range) -> None:
    """Call `function(**sizes)` with a few sizes from each range, so that calls with any others compile nothing."""
    if not ranges:
        raise TypeError("prepare: expected a range for at least one of the function's arguments, as length=range(1, 9)")
    for name, sizes in ranges.items():
        if not isinstance(sizes, range):
            raise TypeError(f"prepare: expected a range for {name}, got {type(sizes).__name__}")
        if not sizes or sizes.step < 0 or sizes.start < 0:
            raise ValueError(f"prepare: expected rising sizes for {name}, got {sizes}")
    if not settings.pads or settings.mode == "eager":
        raise RuntimeError("prepare needs padding, which TORCH_PJRT_PADDING=off and TORCH_PJRT_MODE=eager turn off")
    with scheduling.preparing():
        for sizes_of_call in dict.fromkeys(_samples(list(ranges.values()))):
            result = function(**dict(zip(ranges, sizes_of_call)))
            module._sync("prepare() called its function", wait=True)
            del result  # not before, as a result that nobody keeps is not computed


def _samples(ranges: Sequence[range]) -> Iterator[tuple[int, ...]]:
    """A size of 0 or 1 makes other graphs, so each combination of those is sampled by itself."""
    kinds = [[*filter(None, [_from_two(each)]), *(range(n, n + 1) for n in (1, 0) if n in each)] for each in ranges]
    for chosen in itertools.product(*kinds):
        yield tuple(each[-1] for each in chosen)
        # The second sample shows which sizes vary. Each drops by another amount, so that no two are taken for one.
        yield tuple(each[max(-2 - place, -len(each))] for place, each in enumerate(chosen))
        yield from itertools.product(*map(_halvings, chosen))


def _from_two(sizes: range) -> range:
    return sizes[(0 in sizes) + (1 in sizes) :]


def _halvings(sizes: range) -> list[int]:
    halves = (sizes[-1] >> count for count in range(sizes[-1].bit_length() + 1))
    return [sizes[max(0, (half - sizes.start) // sizes.step)] for half in halves]
