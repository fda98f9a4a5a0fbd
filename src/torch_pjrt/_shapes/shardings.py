"""How an array that is split over a mesh is split once it is padded."""

import math
from collections.abc import Sequence

from jax.sharding import NamedSharding, PartitionSpec, Sharding

from torch_pjrt._ir.array_types import ArrayType
from torch_pjrt._shapes.formulas import Shape, shape_at

SPLIT_VARIES = "a tensor is split over devices along an axis whose size varies"


def is_split_where_it_varies(given: ArrayType, shape: Shape, variables: Sequence[int]) -> bool:
    """Return whether padding would gather the array on every device."""
    if not given.on_mesh or given.sizes is not None:
        return False
    sizes, roomier = shape_at(shape, variables), shape_at(shape, [size + 1 for size in variables])
    kept = carried_over(given.sharding, given.shape, sizes, roomier)
    return math.prod(kept.shard_shape(sizes)) > math.prod(given.sharding.shard_shape(given.shape))  # type: ignore[union-attr]


def carried_over(sharding: Sharding | None, old: Sequence[int], new: Sequence[int], bounds: Sequence[int]) -> Sharding:
    """Return the sharding for the same elements in a new shape, padded to `bounds`. A padded axis is not split."""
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
