"""The collectives of torch.distributed, from XLA's.

Each function takes the groups of replicas, a rank's flattened tensor and one option, and gives a flat result.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_pjrt._lowering import steering
from torch_pjrt._lowering.replicas import Groups
from torch_pjrt._runtime import client, executables

_UNSIGNED = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint32}  # a TPU has no collectives of 64-bit integers
_FOLDS = {
    "SUM": "add",
    "AVG": "add",
    "PRODUCT": "multiply",
    "MIN": "minimum",
    "MAX": "maximum",
    "BAND": "bitwise_and",
    "BOR": "bitwise_or",
    "BXOR": "bitwise_xor",
}
Collective = Callable[..., Array]


def check_reduction(name: str, dtype: torch.dtype) -> None:
    is_inexact = dtype.is_floating_point or dtype.is_complex
    if name not in _FOLDS:
        raise NotImplementedError(f'The backend "xla" has no ReduceOp.{name}.')
    if is_inexact if name.startswith("B") else name == "AVG" and not is_inexact:
        raise TypeError(f"ReduceOp.{name} cannot reduce tensors of {dtype}.")


def _is_wide_integer(x: Array) -> bool:
    return x.dtype.kind in "iu" and x.dtype.itemsize == 8


def _is_plain_sum(x: Array, name: str) -> bool:
    """XLA has no collective for some of the other reductions, and its minimum and maximum can lose NaN."""
    return name in ("SUM", "AVG") and x.dtype != np.bool_ and not _is_wide_integer(x)


def _averaged(ranks: Groups, total: Array, name: str) -> Array:
    return total / ranks.size if name == "AVG" else total


def _folded(ranks: Groups, joined: Array, name: str) -> Array:
    return functools.reduce(getattr(jnp, _FOLDS[name]), jnp.split(joined, ranks.size))


def _as_bits(move: Callable[[Array], Array], x: Array) -> Array:
    if x.dtype.kind == "c":
        return lax.complex(_as_bits(move, x.real), _as_bits(move, x.imag))
    if x.dtype == np.bool_:
        return move(x.astype(np.uint8)) != 0
    return lax.bitcast_convert_type(move(lax.bitcast_convert_type(x, _UNSIGNED[x.dtype.itemsize])), x.dtype)


def _moved(move: Callable[[Array], Array], x: Array) -> Array:
    return _as_bits(move, x) if _is_wide_integer(x) else move(x)


def all_reduce(ranks: Groups, x: Array, name: str) -> Array:
    if _is_plain_sum(x, name):
        return _averaged(ranks, ranks.sum(x), name)
    return _folded(ranks, all_gather(ranks, x), name)


def reduce_scatter(ranks: Groups, x: Array, name: str) -> Array:
    if _is_plain_sum(x, name):
        return _averaged(ranks, ranks.scattered_sum(x), name)
    return _folded(ranks, all_to_all(ranks, x), name)


def all_gather(ranks: Groups, x: Array, _: None = None) -> Array:
    return _moved(ranks.gathered, x)


def all_to_all(ranks: Groups, x: Array, _: None = None) -> Array:
    return _moved(ranks.swapped, x)


def permute(ranks: Groups, x: Array, pairs: tuple[tuple[int, int], ...]) -> Array:
    return _moved(lambda x: ranks.permuted(x, pairs), x)


def _only_at(ranks: Groups, root: int, bits: Array) -> Array:
    return jnp.where(ranks.rank() == root, bits, 0)


def broadcast(ranks: Groups, x: Array, root: int) -> Array:
    """Sum the root's bits and zeros, as a sum of numbers would turn -0.0 into 0.0."""
    if x.dtype == np.float64:  # a TPU has no bits of those
        return jnp.split(ranks.gathered(x), ranks.size)[root]
    return _as_bits(lambda bits: ranks.sum(_only_at(ranks, root, bits)), x)


def scatter(ranks: Groups, x: Array, root: int) -> Array:
    if x.dtype == np.float64:
        return jnp.split(ranks.swapped(x), ranks.size)[root]
    return _as_bits(lambda bits: ranks.scattered_sum(_only_at(ranks, root, bits)), x)


def result_size(collective: Collective, size: int, ranks: int) -> int:
    return (
        size * ranks if collective is all_gather else size // ranks if collective in (reduce_scatter, scatter) else size
    )


def on_host(collective: Collective, option: Any, rows: np.ndarray, rank: int) -> np.ndarray:
    """Return the collective's result, from a row for each rank."""
    if collective in (reduce_scatter, scatter, all_to_all):
        rows = np.split(rows, len(rows), axis=1)[rank]
    if collective in (all_gather, all_to_all):
        return rows.ravel()
    if collective in (broadcast, scatter):
        return rows[option]
    if collective is permute:
        return next((rows[sender] for sender, receiver in option if receiver == rank), np.zeros_like(rows[0]))
    total = functools.reduce(getattr(np, _FOLDS[option]), rows)
    return (total / len(rows)).astype(rows.dtype) if option == "AVG" else total


def split(flat: Any, shapes: tuple[tuple[int, ...], ...]) -> list[Any]:
    ends = list(itertools.accumulate(map(math.prod, shapes)))
    return [flat[start:end].reshape(shape) for start, end, shape in zip([0, *ends], ends, shapes)]


@functools.lru_cache(maxsize=256)
def program(
    collective: Collective,
    option: Any,
    result_shapes: tuple[tuple[int, ...], ...],
    devices: tuple[Any, ...],
    shape: tuple[int, ...],
    dtype: np.dtype,
) -> jax.stages.Compiled:
    """Return one collective's own program. A flag follows its results, whose buffers later programs may be given."""
    ranks, where = Groups((tuple(range(len(devices))),)), client.sharding_of(0)

    def on_each_rank(x: Array) -> list[Array]:
        return [*split(collective(ranks, x.ravel(), option), result_shapes), jnp.ones(1, bool)]

    with client.numerics():
        entry = jax.jit(steering.as_entry(on_each_rank, -1), keep_unused=True)
        lowered = entry.lower(jax.ShapeDtypeStruct(shape, dtype, sharding=where))
    return executables.compile_lowered(lowered, where, devices)
