"""Graphs that are made by hand, for tests that need no XLA."""

import numpy as np

from torch_pjrt._ir.graph import UPDATE, Graph, Node
from torch_pjrt._ir.plans import Element, ForeachPlan, Plan
from torch_pjrt._ir.signatures import Slot
from torch_pjrt._ir.verifying import verify

FLOAT, INTEGER = Slot(np.dtype(np.float64), varies=True), Slot(np.dtype(np.int64), varies=False)


def op(name, reads=1, nbytes=4, **details):
    return Plan(name, reads=tuple(range(reads)), output_bytes=(nbytes,), **details)


EXP, MUL, LOOKUP = op("exp"), op("mul", 2), op("lookup", 2, has_checks=True)
ADD_, SCALE_ = op("add_", 2, written=(0,)), op("scale_", written=(0,), slots=(FLOAT,))
ZERO_ = op("zero_", 0, written=(0,), replaced=(0,))


def graph_of(*nodes, outputs):
    nodes = tuple(Node(*node) for node in nodes)
    return Graph.of(nodes, -min(source for node in nodes for source in node.sources), outputs)


def meaning(graph, inputs, given):
    """What each output is, as a hash of the expression that computes it."""
    verify(graph)
    values = {~index: value for index, value in enumerate(inputs)}
    for step in graph.single_statements():
        expression = (step.plan.name, *(values[s] for s in step.sources), *(given[i] for i in step.numbers))
        values.update((output, hash((expression, place))) for place, output in enumerate(step.outputs))
    return [values[output] for output in graph.outputs]


def meaning_in_parts(graph, split, given):
    values = {~index: index for index in range(graph.inputs)}
    for part, wiring in zip(split.parts, split.wirings, strict=True):
        inputs = [values[source] for source in part.inputs]
        values.update(zip(part.outputs, meaning(part.graph, inputs, [given[i] for i in part.numbers])))
        for place in [*wiring.dead, *dict(wiring.last_reads)]:
            del values[part.inputs[place]]
    return [values[output] for output in graph.outputs]


def foreach(plan, length):
    width = max(plan.reads) + 1
    slots = len(plan.slots)
    return ForeachPlan.of(
        tuple(
            Element(plan, tuple(range(i, width * length, length)), tuple(range(i * slots, (i + 1) * slots)))
            for i in range(length)
        )
    )


def deep_step(layers):
    """Layers with a weight each, and then an update of all the weights."""
    kinds, nodes, x = [op(f"op{i}", 2, nbytes=4 if i == 2 else 400) for i in range(60)], [], ~0
    for layer in range(layers):
        for plan in kinds:
            nodes.append((plan, (x, ~(layer + 1))))
            x = len(nodes) - 1
    weights, made = tuple(~(layer + 1) for layer in range(layers)), len(nodes)
    for _ in range(50):
        nodes.append((foreach(SCALE_, layers) if len(nodes) == x + 1 else nodes[-1][0], weights, UPDATE))
        weights, made = tuple(range(made, made + layers)), made + layers
    return graph_of(*nodes, outputs=(x, *weights))
