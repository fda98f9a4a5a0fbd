"""Checks a graph before it is compiled, so that a faulty pass gives an error and not a wrong value."""

from torch_pjrt._ir.graph import Graph


class MalformedGraph(RuntimeError):
    pass


def verify(graph: Graph) -> None:
    """Raise unless each node has its plan's operands, and reads only values that exist and were not overwritten."""
    alive = {~index for index in range(graph.inputs)}

    def require(condition: bool, fault: str, position: int | None = None) -> None:
        if not condition:
            subject = "it" if position is None else f"node {position}, {graph.nodes[position].plan.name},"
            raise MalformedGraph(f"torch_pjrt has built a malformed graph: {subject} {fault}.")

    for plan, sources, _, position, outputs, _ in graph.statements():
        require(max((*plan.reads, *plan.written), default=-1) < len(sources), "lacks an operand", position)
        require(alive.issuperset(sources), "reads a value that is not defined, or was overwritten", position)
        alive.difference_update([sources[operand] for operand in plan.written])
        alive.update(outputs)
    require(alive.issuperset(graph.outputs), "keeps a value that is not defined, or was overwritten")
    require(list(graph.outputs) == sorted({s for s in graph.outputs if s >= 0}), "keeps an input, or is out of order")
