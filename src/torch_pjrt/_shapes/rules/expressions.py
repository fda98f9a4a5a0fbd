"""Evaluates JAX's symbolic sizes. Their text has the syntax of Python, and is all of them that JAX makes public."""

import ast
import functools
import itertools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

_PRODUCT = re.compile(r"(?:\d+\*)?_size\d+(?:\^\d+|\*_size\d+)*")


def name_of(variable: int) -> str:
    return f"_size{variable}"


def named(values: Sequence[Any]) -> dict[str, Any]:
    return {name_of(variable): value for variable, value in enumerate(values)}


@dataclass(frozen=True)
class Range:
    """All that an expression can be. Both ends are included."""

    low: int
    high: int

    @staticmethod
    def of(value: "Range | int") -> "Range":
        return value if isinstance(value, Range) else Range(value, value)

    def at_corners(self, other: "Range | int", function: Any) -> "Range":
        other = Range.of(other)
        corners = list(itertools.starmap(function, itertools.product((self.low, self.high), (other.low, other.high))))
        return Range(min(corners), max(corners))

    def __add__(self, other: "Range | int") -> "Range":
        return self.at_corners(other, operator.add)

    def __mul__(self, other: "Range | int") -> "Range":
        return self.at_corners(other, operator.mul)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Range":
        return self * -1

    def __sub__(self, other: "Range | int") -> "Range":
        return self + -other

    def __rsub__(self, other: int) -> "Range":
        return -self + other

    def __pow__(self, exponent: int) -> "Range":
        return functools.reduce(operator.mul, [self] * exponent)


def _quotient_range(a: Range | int, b: Range | int) -> Range:
    a, b = Range.of(a), Range.of(b)
    if b.low <= 0 <= b.high:
        largest = max(abs(a.low), abs(a.high))
        return Range(-largest, largest)
    return a.at_corners(b, operator.floordiv)


_ON_NUMBERS = {"floordiv": operator.floordiv, "mod": operator.mod, "max": max, "min": min}
_ON_ARRAYS = _ON_NUMBERS | {"max": jnp.maximum, "min": jnp.minimum}
_ON_RANGES = {
    "floordiv": _quotient_range,
    "mod": lambda _, b: Range(min(0, Range.of(b).low + 1), max(0, Range.of(b).high - 1)),
    "max": lambda a, b: Range.of(a).at_corners(b, max),
    "min": lambda a, b: Range.of(a).at_corners(b, min),
}


Formula = Callable[[Mapping[str, Any]], Any]  # of the variables and the functions, by their names
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.Eq: operator.eq,
    ast.GtE: operator.ge,
}


def _formula(node: ast.expr) -> Formula:
    match node:
        case ast.Constant(int(number)):
            return lambda _: number
        case ast.Name(name):
            return operator.itemgetter(name)
        case ast.UnaryOp(ast.USub(), operand):
            return _applied(lambda _: operator.neg, [operand])
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            return _applied(lambda _: _OPERATORS[type(sign)], [left, right])
        case ast.Call(function, arguments):
            return _applied(_formula(function), arguments)
    raise ValueError(f"a size has a part that is not understood: {ast.unparse(node)}")


def _applied(function: Formula, nodes: Sequence[ast.expr]) -> Formula:
    arguments = list(map(_formula, nodes))
    return lambda names: function(names)(*[each(names) for each in arguments])


@functools.lru_cache(maxsize=4096)
def _parsed(text: str) -> Formula:
    return _formula(ast.parse(text.replace("^", "**"), mode="eval").body)


def as_number(expression: Any, numbers: Mapping[str, int]) -> Any:
    """It may also be a comparison of two sizes."""
    return _parsed(str(expression))({**_ON_NUMBERS, **numbers})


def as_array(expression: Any, scalars: Mapping[str, Any]) -> Any:
    return _parsed(str(expression))({**_ON_ARRAYS, **scalars})


def as_range(expression: Any, ranges: Mapping[str, Range]) -> Range:
    return Range.of(_parsed(str(expression))({**_ON_RANGES, **ranges}))


def with_names(message: str) -> str:
    """Return the text with the variables called as `explain()` calls them."""
    return re.sub(r"_size(?=\d)", "n", message)


def with_true_sizes(message: str, variables: Sequence[int]) -> str:
    return _PRODUCT.sub(lambda found: str(as_number(found.group(), named(variables))), message)
