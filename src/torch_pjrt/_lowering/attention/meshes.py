"""Splits a fused kernel's work over a mesh. XLA cannot see into such a kernel, and would gather its operands."""

import math
from collections.abc import Sequence
from typing import Any

from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from torch_pjrt._lowering.either import Form
from torch_pjrt._runtime import client


def split_by_batch_and_heads(form: Form) -> Form:
    """Have each device of a mesh run `form` on its share of the first two axes. The first operand has all of both."""

    def on_one_device(*operands: Array) -> Sequence[Array]:
        with client.numerics():  # XLA calls it while it compiles, on any thread
            return tuple(form(*operands))

    def partition(mesh: Mesh, operands: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
        sizes = operands[0].shape[0], _key_heads([x.shape for x in operands])

        def usable_axes(x: Any) -> list[Any]:
            pairs = zip((*x.sharding.spec, None, None), sizes)
            return [each if size % _device_count(mesh, each) == 0 else None for each, size in pairs]

        axes = max(map(usable_axes, operands), key=lambda pair: math.prod(_device_count(mesh, each) for each in pair))

        def sharding(x: Any) -> NamedSharding:
            return NamedSharding(
                mesh, PartitionSpec(*(each if size > 1 else None for each, size in zip(axes, x.shape)))
            )

        def on_each_device(*shares: Array) -> Sequence[Array]:
            """Where all queries share one head of keys, each device has a part of its gradient."""
            pairs = zip(on_one_device(*shares), results)
            return tuple(lax.psum(x, axes[1]) if axes[1] and each.shape[1] == 1 else x for x, each in pairs)

        return mesh, on_each_device, tuple(map(sharding, results)), tuple(map(sharding, operands))

    split = custom_partitioning(on_one_device)
    split.def_partition(partition, sharding_rule=_sharding_rule)
    return split


def _key_heads(shapes: Sequence[Sequence[int]]) -> int:
    """Return the fewest heads that an array has, leaving out those whose one head is shared."""
    return min((shape[1] for shape in shapes if shape[1] > 1), default=1)


def _device_count(mesh: Mesh, axes: str | tuple[str, ...] | None) -> int:
    return math.prod(mesh.shape[name] for name in ((axes,) if isinstance(axes, str) else axes or ()))


def _sharding_rule(_mesh: Mesh, operands: Sequence[Any], results: Sequence[Any]) -> tuple[str, dict[str, int]]:
    """Return the rule in the notation of einsum. An axis whose name no other array has passes no sharding on."""
    shapes = [tuple(each.shape) for each in (*operands, *results)]
    heads = _key_heads(shapes)
    group = shapes[0][1] // heads

    def names(position: int, shape: Sequence[int]) -> str:
        shared = "batch", "heads" if shape[1] == heads else "(heads group)"
        own = [f"own{position}_{axis}" for axis in range(len(shape))]
        return " ".join([*(shared[axis] if shape[axis] > 1 else own[axis] for axis in range(2)), *own[2:]])

    arrays = [names(position, shape) for position, shape in enumerate(shapes)]
    rule = f"{', '.join(arrays[: len(operands)])} -> {', '.join(arrays[len(operands) :])}"
    return rule, {"group": group} if group > 1 else {}
