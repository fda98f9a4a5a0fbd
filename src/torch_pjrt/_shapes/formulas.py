"""Sizes that vary, as products of a graph's variables."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


class Formula(NamedTuple):
    factor: int
    variables: tuple[int, ...] = ()  # in ascending order

    @classmethod
    def product(cls, formulas: Iterable["Formula"]) -> "Formula":
        factor, variables = 1, list[int]()
        for formula in formulas:
            factor *= formula.factor
            variables += formula.variables
        return cls(factor, tuple(sorted(variables)))

    def at(self, values: Sequence[Any]) -> Any:
        """The values are numbers, or JAX's symbolic sizes."""
        size = self.factor
        for variable in self.variables:
            size = size * values[variable]
        return size

    def __repr__(self) -> str:
        names = [f"n{variable}" for variable in self.variables]
        return "*".join([str(self.factor)] * (self.factor != 1 or not names) + names)


Shape = tuple[Formula, ...]
Sizes = tuple[int, ...]  # a number for each variable


def shape_at(shape: Shape, values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([formula.at(values) for formula in shape])


def rounded_up(size: float, steps: int) -> int:
    """Round a size up, on a scale with this many steps for each doubling."""
    unit = max(1, (1 << int(size).bit_length() - 1) // steps)
    return int(-(-size // unit) * unit)
