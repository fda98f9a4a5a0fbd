"""XLA's collectives between one device of each rank, as programs of their own: ranks may cut their tapes differently.

Each function takes a rank's flattened tensor and one option, and gives a flat result.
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
from jax.sharding import NamedSharding

from torch_pjrt._lowering import steering
from torch_pjrt._runtime import client, executables

AXIS = "ranks"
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


def _averaged(total: Array, name: str) -> Array:
    return total / lax.axis_size(AXIS) if name == "AVG" else total


def _folded(joined: Array, name: str) -> Array:
    return functools.reduce(getattr(jnp, _FOLDS[name]), jnp.split(joined, lax.axis_size(AXIS)))


def _as_bits(move: Callable[[Array], Array], x: Array) -> Array:
    if x.dtype.kind == "c":
        return lax.complex(_as_bits(move, x.real), _as_bits(move, x.imag))
    if x.dtype == np.bool_:
        return move(x.astype(np.uint8)) != 0
    return lax.bitcast_convert_type(move(lax.bitcast_convert_type(x, _UNSIGNED[x.dtype.itemsize])), x.dtype)


def _moved(move: Callable[[Array], Array], x: Array) -> Array:
    return _as_bits(move, x) if _is_wide_integer(x) else move(x)


def all_reduce(x: Array, name: str) -> Array:
    return _averaged(lax.psum(x, AXIS), name) if _is_plain_sum(x, name) else _folded(all_gather(x), name)


def reduce_scatter(x: Array, name: str) -> Array:
    if _is_plain_sum(x, name):
        return _averaged(lax.psum_scatter(x, AXIS, tiled=True), name)
    return _folded(all_to_all(x), name)


def all_gather(x: Array, _: None = None) -> Array:
    return _moved(lambda x: lax.all_gather(x, AXIS, tiled=True), x)


def all_to_all(x: Array, _: None = None) -> Array:
    return _moved(lambda x: lax.all_to_all(x, AXIS, 0, 0, tiled=True), x)


def permute(x: Array, pairs: tuple[tuple[int, int], ...]) -> Array:
    return _moved(lambda x: lax.ppermute(x, AXIS, pairs), x)


def _only_at(root: int, bits: Array) -> Array:
    return jnp.where(lax.axis_index(AXIS) == root, bits, 0)


def broadcast(x: Array, root: int) -> Array:
    """Sum the root's bits and zeros, as a sum of numbers would turn -0.0 into 0.0."""
    return _as_bits(lambda bits: lax.psum(_only_at(root, bits), AXIS), x)


def scatter(x: Array, root: int) -> Array:
    return _as_bits(lambda bits: lax.psum_scatter(_only_at(root, bits), AXIS, tiled=True), x)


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
    shape: tuple[int, ...],
    dtype: np.dtype,
    result_shapes: tuple[tuple[int, ...], ...],
    sharding: NamedSharding,
) -> jax.stages.Compiled:
    """After the results comes a flag to wait on, since later programs may be given the results' buffers."""

    def on_each_rank(x: Array) -> list[Array]:
        return [*split(collective(x.ravel(), option), result_shapes), jnp.ones(1, bool)]

    spec = sharding.spec
    body = steering.as_entry(on_each_rank, -1)
    each = jax.shard_map(body, mesh=sharding.mesh, in_specs=spec, out_specs=spec, check_vma=False)
    whole = jax.ShapeDtypeStruct((shape[0] * sharding.num_devices, *shape[1:]), dtype, sharding=sharding)
    with client.numerics():
        lowered = jax.jit(each).lower(whole)
    return executables.compile_lowered(lowered, sharding)
