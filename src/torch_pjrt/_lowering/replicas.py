"""XLA's collectives between the replicas of a program (`_runtime/replicas.py`). They work along the first axis."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

Rows = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Groups:
    """The replicas, in groups of one size. Each exchanges data within its own, in which its place is its rank."""

    members: Rows

    @property
    def size(self) -> int:
        return len(self.members[0])

    def rank(self) -> Array:
        ranks = (np.argsort(np.ravel(self.members)) % self.size).astype(np.int32)
        return lax.dynamic_index_in_dim(jnp.asarray(ranks), _replica_p.bind(), keepdims=False)

    def sum(self, x: Array) -> Array:
        return _collective_p.bind(x, kind="all_reduce", rows=self.members, length=len(x))

    def scattered_sum(self, x: Array) -> Array:
        return _collective_p.bind(x, kind="reduce_scatter", rows=self.members, length=len(x) // self.size)

    def gathered(self, x: Array) -> Array:
        return _collective_p.bind(x, kind="all_gather", rows=self.members, length=len(x) * self.size)

    def swapped(self, x: Array) -> Array:
        return _collective_p.bind(x, kind="all_to_all", rows=self.members, length=len(x))

    def permuted(self, x: Array, pairs: Sequence[tuple[int, int]]) -> Array:
        rows = tuple((group[sender], group[receiver]) for group in self.members for sender, receiver in pairs)
        return _collective_p.bind(x, kind="collective_permute", rows=rows, length=len(x)) if rows else jnp.zeros_like(x)


def _lower(context: Any, x: Any, *, kind: str, rows: Rows, length: int) -> Any:
    element = x.type.element_type
    result = ir.RankedTensorType.get([length, *x.type.shape[1:]], element)
    table: Any = np.array(rows, np.int64)
    groups, first = ir.DenseIntElementsAttr.get(table), mlir.i64_attr(0)
    if kind == "all_gather":
        return stablehlo.AllGatherOp([result], [x], first, groups).results
    if kind == "all_to_all":
        return stablehlo.AllToAllOp([x], first, first, mlir.i64_attr(len(rows[0])), groups).results
    if kind == "collective_permute":
        return stablehlo.CollectivePermuteOp(x, groups).results
    is_scattered = kind == "reduce_scatter"
    op = (
        stablehlo.ReduceScatterOp(result, x, first, groups)
        if is_scattered
        else stablehlo.AllReduceOp([result], [x], groups)
    )
    block = op.regions[0].blocks.append(*[ir.RankedTensorType.get([], element)] * 2)
    with ir.InsertionPoint(block):
        stablehlo.return_([stablehlo.add(*block.arguments)])
    return op.results


_collective_p = Primitive("collective_of_replicas")
_collective_p.def_abstract_eval(lambda x, *, kind, rows, length: ShapedArray((length, *x.shape[1:]), x.dtype))
mlir.register_lowering(_collective_p, _lower)

_replica_p = Primitive("replica")
_replica_p.def_abstract_eval(functools.partial(ShapedArray, (), np.uint32))
mlir.register_lowering(_replica_p, lambda _: [stablehlo.replica_id()])
