"""A JAX primitive that keeps a function under its own settings while it is inside another's program.

We compute with 64-bit types on, and most JAX code has them off. JAX traces parts of a jaxpr again
when it batches and lowers it, under the settings of that moment, so one `with` at the call is not enough.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

Function = Callable[..., Sequence[jax.Array]]
Scope = Callable[[], AbstractContextManager[Any]]

_scoped = Primitive("torch_pjrt_scoped")
_scoped.multiple_results = True


def call_in_scope(function: Function, scope: Scope, arrays: Sequence[Any]) -> list[jax.Array]:
    """`function(*arrays)`, always traced within `scope()`. It has no derivative, and closes over no tracer."""
    return _scoped.bind(*arrays, function=function, scope=scope)


@_scoped.def_impl
def _run(*arrays: Any, function: Function, scope: Scope) -> Sequence[jax.Array]:
    with scope():
        return jax.jit(function)(*arrays)


@_scoped.def_effectful_abstract_eval
def _shapes(*types: Any, function: Function, scope: Scope) -> tuple[list[Any], Any]:
    with scope():
        jaxpr = jax.make_jaxpr(function)(*types)
    return jaxpr.out_avals, jaxpr.effects


def _lower(context: Any, *operands: Any, function: Function, scope: Scope) -> Any:
    with scope():
        return mlir.lower_fun(function, multiple_results=True)(context, *operands)


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, function: Function, scope: Scope) -> Any:
    results = call_in_scope(jax.vmap(function, tuple(axes)), scope, arrays)
    return results, [0] * len(results)


mlir.register_lowering(_scoped, _lower)
batching.primitive_batchers[_scoped] = _batch
