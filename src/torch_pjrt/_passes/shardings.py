"""Which sharding each value of a graph has to have.

A graph runs on a mesh if one of its inputs or constraints is on it, and its other inputs are then
replicated there. XLA's partitioner lays out the new tensors. An update keeps its tensor's sharding.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from torch_pjrt._ir.array_types import ArrayType, InputTypes
from torch_pjrt._ir.graph import Graph
from torch_pjrt._ir.plans import Constraint
from torch_pjrt._runtime import client


def settled_types(graph: Graph, inputs: InputTypes) -> dict[int, ArrayType]:
    """Return, by source, the types of inputs on a mesh, of constrained values, and of updates of either."""
    types = {~index: each for index, each in enumerate(inputs) if each is not None and each.on_mesh}
    for statement in graph.statements():
        if isinstance(statement.plan, Constraint):
            types[statement.outputs[0]] = statement.plan.type
            continue
        for output, position in zip(statement.outputs, statement.plan.written):
            if statement.sources[position] in types:
                types[output] = types[statement.sources[position]]
    return types


def mesh_shardings(graph: Graph, types: InputTypes) -> list[Any]:
    """Return those of the graph's constraints and inputs that are on a mesh, in the same order in every process."""
    distinct = dict.fromkeys((*[plan.type for plan in graph.constraints], *types))
    return [each.sharding for each in distinct if each is not None and each.on_mesh]


def common_sharding(graph: Graph, types: InputTypes, device: int) -> Sharding:
    """Return where a value goes that every device of the program needs, such as a vector of run-time numbers."""
    shardings = mesh_shardings(graph, types)
    return replicated_over(shardings) if shardings else client.sharding_of(device)


def output_shardings(graph: Graph, types: InputTypes, device: int, outputs: Sequence[Any]) -> list[Sharding | None]:
    """Return the sharding of each output. None leaves it to XLA."""
    shardings = mesh_shardings(graph, types)
    if not shardings:
        return [client.sharding_of(device)] * len(outputs)
    settled, replicated = settled_types(graph, types), replicated_over(shardings)
    is_split = any(not sharding.is_fully_replicated for sharding in shardings)

    def choose(source: int, array: Any) -> Sharding | None:
        if array is not None and source in settled and settled[source].shape == array.shape:
            return settled[source].sharding
        return None if is_split and array is not None and array.ndim else replicated

    return list(map(choose, graph.outputs, outputs))


def replicated_over(shardings: Sequence[Any]) -> NamedSharding:
    """Return a replicated sharding over the devices that the split tensors are on. Replicated tensors can move."""
    split = [sharding for sharding in shardings if not sharding.is_fully_replicated] or shardings[:1]
    devices = client.devices_of(split[0])
    for other in map(client.devices_of, split):
        if other != devices:
            raise RuntimeError(
                "Expected all tensors to be sharded over the same devices, in the same order, but found meshes of "
                f"the devices {[d.id for d in devices]} and {[d.id for d in other]}."
            )
    mesh = next((s.mesh for s in split if isinstance(s, NamedSharding)), None) or Mesh(np.array(devices), "devices")
    return NamedSharding(mesh, PartitionSpec())
