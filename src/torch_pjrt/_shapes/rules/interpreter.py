"""Evaluates a jaxpr on padded arrays, by a rule for each primitive that meets a size which varies."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive

from torch_pjrt._lowering.sizes import varies
from torch_pjrt._shapes.rules.arrays import Bounds, NoRule, Padded

F = TypeVar("F", bound=Callable[..., Any])


class Site(NamedTuple):
    """One use of a primitive. A rule is given this, then the operands, then the parameters by name."""

    bounds: Bounds
    primitive: Primitive
    params: dict[str, Any]
    results: list[Any]  # their abstract values

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.results[0].shape

    def bind(self, *operands: Padded, **changed: Any) -> Any:
        return self.primitive.bind(*(x.array for x in operands), **self.params | changed)


_rules: dict[str, Callable[..., Any]] = {}
_CALLS = frozenset(["jit", "pjit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call", "checkpoint"])


def rule(names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        _rules.update(dict.fromkeys(names.split(), function))
        return function

    return register


def evaluate(bounds: Bounds, closed: ClosedJaxpr | Jaxpr, operands: Sequence[Padded]) -> list[Padded]:
    jaxpr: Any = getattr(closed, "jaxpr", closed)
    constants = map(Padded.plain, getattr(closed, "consts", ()))
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))

    def read(atom: Any) -> Padded:
        return Padded.plain(atom.val) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, _apply(bounds, equation, list(map(read, equation.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(bounds: Bounds, equation: JaxprEqn, operands: list[Padded]) -> Sequence[Padded]:
    primitive = equation.primitive
    site = Site(bounds, primitive, dict(equation.params), [atom.aval for atom in equation.outvars])
    if primitive.name in _CALLS:
        return evaluate(bounds, next(_jaxprs_in(list(equation.params.values()))), operands)
    if not _is_symbolic(equation):
        results = site.bind(*operands)
        return list(map(Padded.plain, results if primitive.multiple_results else [results]))
    if primitive.name not in _rules:
        raise NoRule(f"JAX's {primitive.name} has no rule for padded arrays")
    results = _rules[primitive.name](site, *operands, **equation.params)
    results = [results] if isinstance(results, Padded) else results
    # An axis of fixed size never has padding, so that a primitive which sees no other needs no rule.
    return [_trimmed(bounds, result, each.shape) for result, each in zip(results, site.results, strict=True)]


def _trimmed(bounds: Bounds, x: Padded, shape: Sequence[Any]) -> Padded:
    return bounds.like(
        x, [axis if varies(size) else bounds.axis(size) for axis, size in zip(x.axes, shape, strict=True)]
    )


def _is_symbolic(equation: JaxprEqn) -> bool:
    atoms: list[Any] = [*equation.invars, *equation.outvars]
    return any(varies(*atom.aval.shape) for atom in atoms) or any(
        varies(leaf) if not _is_jaxpr(leaf) else any(map(_is_symbolic, leaf.eqns))
        for leaf in _leaves(list(equation.params.values()))
    )


def _is_jaxpr(value: Any) -> bool:
    return isinstance(value, ClosedJaxpr | Jaxpr)


def _jaxprs_in(value: Any) -> Iterator[Any]:
    return filter(_is_jaxpr, _leaves(value))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value
