"""Rewrites a function that the user's JAX will compile, and so without the options that guard values here."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from torch_pjrt._lowering.sealing import sealed
from torch_pjrt._runtime.forms import replaceable


def under_any_options(function: Callable[..., Any]) -> Callable[..., Any]:
    def rewritten(*arrays: Array) -> Any:
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*arrays)
        return jax.tree.unflatten(jax.tree.structure(results), _evaluate(jaxpr, *arrays))

    return rewritten


def _evaluate(closed: ClosedJaxpr, *operands: Array) -> list[Array]:
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *operands], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, _apply(equation, list(map(read, equation.invars)))))
    return list(map(read, jaxpr.outvars))


@functools.lru_cache(maxsize=1024)
def _jitted(closed: ClosedJaxpr, name: str) -> Any:
    function: Any = functools.partial(_evaluate, closed)
    function.__name__ = name
    return jax.jit(function)


def _apply(equation: JaxprEqn, operands: list[Any]) -> Sequence[Array]:
    primitive, params = equation.primitive, equation.params
    if primitive.name == "jit":
        return _jitted(params["jaxpr"], params["name"])(*operands)
    if primitive.name in ("while", "scan", "cond"):
        equation = equation.replace(params={name: _with_bodies_rewritten(each) for name, each in params.items()})
    results = bind(equation, operands)
    if primitive is lax.convert_element_type_p and results.dtype.itemsize < 4:  # or XLA may skip the rounding
        return [sealed(results)]
    return results if primitive.multiple_results else [results]


def _with_bodies_rewritten(parameter: Any) -> Any:
    if type(parameter) is tuple:
        return tuple(map(_with_bodies_rewritten, parameter))
    if isinstance(parameter, ClosedJaxpr):
        return jax.make_jaxpr(functools.partial(_evaluate, parameter))(*parameter.in_avals)
    return parameter


@replaceable
def bind(equation: JaxprEqn, operands: list[Any]) -> Any:
    return equation.primitive.bind(*operands, **equation.primitive.get_bind_params(equation.params))
