"""Which sharding each value of a graph has to have."""

import math
from collections.abc import Sequence

from jax.sharding import NamedSharding, PartitionSpec, Sharding

from torch_pjrt._graph.array_types import ArrayType, InputTypes
from torch_pjrt._graph.formulas import Shape, shape_at
from torch_pjrt._graph.graph import Graph
from torch_pjrt._graph.plans import Constraint


def settled_types(graph: Graph, inputs: InputTypes) -> dict[int, ArrayType]:
    """By source: inputs on a mesh, constrained values, and in-place updates of either."""
    types = {~index: each for index, each in enumerate(inputs) if each is not None and each.on_mesh}
    for step in graph.steps():
        if isinstance(step.plan, Constraint):
            types[step.outputs[0]] = step.plan.type
            continue
        for output, position in zip(step.outputs, step.plan.written):
            if step.sources[position] in types:
                types[output] = types[step.sources[position]]
    return types


def mesh_types(graph: Graph, inputs: InputTypes) -> list[ArrayType]:
    """Those of the graph's constraints and inputs, in an order that is the same in every process."""
    if not ArrayType.any_on_mesh:
        return []
    types = [*(plan.type for plan in graph.plans if isinstance(plan, Constraint)), *inputs]
    return [each for each in dict.fromkeys(types) if each is not None and each.on_mesh]


def is_split_where_it_varies(given: ArrayType, shape: Shape, variables: Sequence[int]) -> bool:
    """If so, padding would gather it on every device."""
    if not given.on_mesh or given.sizes is not None:
        return False
    sizes, roomier = shape_at(shape, variables), shape_at(shape, [size + 1 for size in variables])
    kept = carried_over(given.sharding, given.shape, sizes, roomier)
    return math.prod(kept.shard_shape(sizes)) > math.prod(given.sharding.shard_shape(given.shape))  # type: ignore[union-attr]


def carried_over(sharding: Sharding | None, old: Sequence[int], new: Sequence[int], bounds: Sequence[int]) -> Sharding:
    """For the same elements in a new shape, which is padded to `bounds`. An axis that gains padding is not split."""
    assert sharding is not None
    if not isinstance(sharding, NamedSharding):
        return sharding if len(sharding.device_set) == 1 else sharding.replicate()  # type: ignore[attr-defined]
    splits = {math.prod(old[:dim]): axes for dim, axes in enumerate(sharding.spec) if axes and old[dim] > 1}
    entries = []
    for dim, (size, bound) in enumerate(zip(new, bounds)):
        axes = splits.get(math.prod(new[:dim])) if size == bound > 1 else None
        ways = math.prod(sharding.mesh.shape[name] for name in ([axes] if isinstance(axes, str) else axes or ()))
        entries.append(None if size % ways else axes)
    while entries and entries[-1] is None:  # as JAX spells those of XLA's results
        entries.pop()
    return NamedSharding(sharding.mesh, PartitionSpec(*entries))
