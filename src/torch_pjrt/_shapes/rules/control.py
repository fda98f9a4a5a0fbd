"""Rules for loops and branches. What passes through one keeps a single layout."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from torch_pjrt._lowering.sizes import varies
from torch_pjrt._runtime import client
from torch_pjrt._shapes.rules.arrays import INDEX, Axis, Bounds, Padded, bound_of
from torch_pjrt._shapes.rules.interpreter import Site, evaluate, rule

Layouts = Sequence[tuple[Axis, ...]]


def _arrays(bounds: Bounds, values: Sequence[Padded], layouts: Layouts) -> list[Any]:
    return [jnp.asarray(bounds.like(x, axes).array, x.dtype) for x, axes in zip(values, layouts, strict=True)]


def _values(arrays: Sequence[Any], layouts: Layouts) -> list[Padded]:
    return [Padded(array, axes) for array, axes in zip(arrays, layouts, strict=True)]


def _result_layouts(site: Site) -> list[tuple[Axis, ...]]:
    return [tuple(map(site.bounds.axis, result.shape)) for result in site.results]


@rule("cond")
def _branch(site: Site, index: Padded, *operands: Padded, branches: Sequence[Any], **_: Any) -> list[Padded]:
    layouts = _result_layouts(site)

    def run(branch: Any) -> list[Any]:
        return _arrays(site.bounds, evaluate(site.bounds, branch, operands), layouts)

    return _values(lax.switch(index.array, [functools.partial(run, branch) for branch in branches]), layouts)


@rule("while")
def _while(
    site: Site, *operands: Padded, cond_jaxpr: Any, cond_nconsts: int, body_jaxpr: Any, body_nconsts: int
) -> list[Padded]:
    bounds, layouts, first = site.bounds, _result_layouts(site), cond_nconsts + body_nconsts

    def goes_on(state: list[Any]) -> Any:
        return evaluate(bounds, cond_jaxpr, [*operands[:cond_nconsts], *_values(state, layouts)])[0].array

    def turn(state: list[Any]) -> list[Any]:
        given = [*operands[cond_nconsts:first], *_values(state, layouts)]
        return _arrays(bounds, evaluate(bounds, body_jaxpr, given), layouts)

    return _values(lax.while_loop(goes_on, turn, _arrays(bounds, operands[first:], layouts)), layouts)


@rule("scan")
def _scan(site: Site, *operands: Padded, jaxpr: Any, length: Any, reverse: bool, **_: Any) -> list[Padded]:
    """It takes as many turns as the true length. If the host would wait to learn that, the rest are taken idly."""
    bounds, turns = site.bounds, site.bounds.compact_axis(length)
    # Releases of JAX differ in how they give these counts. In all, a sequence has one more axis than the body's item.
    num_carry = sum(result.ndim == item.ndim for result, item in zip(site.results, jaxpr.out_avals, strict=True))
    num_consts = sum(len(x.axes) == item.ndim for x, item in zip(operands, jaxpr.in_avals, strict=True)) - num_carry
    layouts = _result_layouts(site)
    carried, rows = layouts[:num_carry], [axes[1:] for axes in layouts[num_carry:]]
    sequences = [bounds.laid_out(x, 0, turns) for x in operands[num_consts + num_carry :]]
    count = bounds.value(length) if varies(length) else INDEX.type(length)
    has_idle_turns = varies(length) and client.platform().waits_to_branch

    def turn(number: Any, state: tuple[list[Any], list[Any]]) -> tuple[list[Any], list[Any]]:
        place = jnp.where(number < count, count - 1 - number, number) if reverse else number
        items = [Padded(lax.dynamic_index_in_dim(x.array, place, keepdims=False), x.axes[1:]) for x in sequences]
        results = evaluate(bounds, jaxpr, [*operands[:num_consts], *_values(state[0], carried), *items])
        made = zip(state[1], _arrays(bounds, results[num_carry:], rows))
        stacks = [lax.dynamic_update_index_in_dim(stack, row, place, 0) for stack, row in made]
        carry = _arrays(bounds, results[:num_carry], carried)
        if has_idle_turns:
            carry = [jnp.where(number < count, new, old) for new, old in zip(carry, state[0])]
        return carry, stacks

    stacked = [(turns, *axes) for axes in rows]
    blanks = [jnp.zeros(list(map(bound_of, axes)), r.dtype) for axes, r in zip(stacked, site.results[num_carry:])]
    start = _arrays(bounds, operands[num_consts : num_consts + num_carry], carried)
    state, stacks = lax.fori_loop(
        INDEX.type(0), INDEX.type(bound_of(turns)) if has_idle_turns else count, turn, (start, blanks)
    )
    return _values([*state, *stacks], [*carried, *stacked])
