"""Which sharding each value of a graph has to have."""

from torch_pjrt._graph.array_types import ArrayType, InputTypes
from torch_pjrt._graph.graph import Graph
from torch_pjrt._graph.plans import Constraint


def settled_types(graph: Graph, inputs: InputTypes) -> dict[int, ArrayType]:
    """By source: inputs on a mesh, constrained values, and in-place updates of either."""
    types = {~index: each for index, each in enumerate(inputs) if each is not None and each.on_mesh}
    for step in graph.steps():
        if type(step.plan) is Constraint:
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
    types = [*(plan.type for plan in graph.plans if type(plan) is Constraint), *inputs]
    return [each for each in dict.fromkeys(types) if each is not None and each.on_mesh]
