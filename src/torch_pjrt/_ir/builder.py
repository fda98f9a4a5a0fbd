"""Builds a new graph from the statements of an old one. Every pass that changes a graph goes through here."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch_pjrt._ir.graph import Graph, Node, Statement
from torch_pjrt._ir.plans import Plan


@dataclass(frozen=True)
class Part:
    """A new graph, and what its inputs, outputs, numbers and nodes are in the old one."""

    graph: Graph
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    numbers: tuple[int, ...]
    positions: tuple[int, ...]


class Builder:
    """Statements name values by the old graph's sources. Any other integer can name a value that a pass adds."""

    def __init__(self, inputs: int = 0) -> None:
        """The first `inputs` inputs keep their places. Any other value that is read and not defined becomes one too."""
        self._inputs = [~index for index in range(inputs)]
        self._renamed = {source: source for source in self._inputs}
        self._defined: list[int] = []
        self._nodes: list[Node] = []
        self._numbers: list[int] = []
        self._positions: list[int] = []

    def add(self, statement: Statement) -> None:
        renamed = self._renamed
        for source in statement.sources:
            if source not in renamed:
                renamed[source] = ~len(self._inputs)
                self._inputs.append(source)
        self._nodes.append(Node(statement.plan, tuple([renamed[s] for s in statement.sources]), statement.phase))
        for source in statement.outputs:
            renamed[source] = len(self._defined)
            self._defined.append(source)
        self._numbers += statement.numbers
        self._positions.append(statement.position)

    def replace(self, statement: Statement, plan: Plan, sources: Sequence[int]) -> None:
        """Add a node that defines the statement's outputs in another way."""
        self.add(statement._replace(plan=plan, sources=tuple(sources)))

    def finish(self, kept: Collection[int]) -> Part:
        """Return the graph. Its outputs are those of `kept` that it defines."""
        outputs = [source for source in self._defined if source in kept]
        graph = Graph.of(self._nodes, len(self._inputs), [self._renamed[source] for source in outputs])
        return Part(graph, tuple(self._inputs), tuple(outputs), tuple(self._numbers), tuple(self._positions))
