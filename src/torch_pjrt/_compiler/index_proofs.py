"""Lets the host judge the indices of a compiled graph, whose ops it no longer sees one by one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from torch_pjrt._device import dispatch, indices
from torch_pjrt._ir.operators import Operator
from torch_pjrt._private import internals


class IndexProof:
    """The graph's ops on integers alone, up to each op that takes an index."""

    def __init__(self, graph: fx.Graph, written: Sequence[int]) -> None:
        """The host does not follow the graph's writes, so it cannot judge by the inputs that are `written`."""
        self._graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        self._is_complete, verdicts = True, []
        inputs = graph.find_nodes(op="placeholder")
        unknown = {inputs[position] for position in written}
        for node in graph.nodes:
            is_whole = _is_whole(node) and all(each in copies for each in node.all_input_nodes)
            if node.op == "placeholder" or (node.op == "call_function" and is_whole and not node.is_impure()):
                copies[node] = self._graph.node_copy(node, copies.__getitem__)
            if node in unknown:
                del copies[node]
            if isinstance(node.target, internals.OpOverload):
                verdicts += self._verdict(node, copies)
        self._graph.output(verdicts)
        self._graph.eliminate_dead_code()
        self._run = fx.GraphModule({}, self._graph).forward if verdicts else None

    def holds(self, inputs: Sequence[Any]) -> bool:
        """Return whether every index is known to be good. Raise for a bad one that came from the host."""
        return self._run is not None and all(self._run(*inputs)) and self._is_complete

    def _verdict(self, node: fx.Node, copies: dict[fx.Node, fx.Node]) -> list[fx.Node]:
        operator = Operator(node.target._schema)
        if (indexing := indices.indexing_of(operator)) is None:
            return []
        named = {each.name: each.default_value for each in operator.arguments}
        named |= dict(zip(operator.argument_names, node.args)) | node.kwargs
        judged = {name: named[name] for name in (indexing.indices, "offsets") if name in named}
        if not all(each in copies for each in internals.pytree.tree_leaves(judged) if each is not None):
            self._is_complete = False
            return []
        others = fx.node.map_arg(named, _shape_of)

        def judge(given: dict[str, Any]) -> bool:
            return dispatch.has_good_indices(operator, list({**others, **given}.values()))

        return [self._graph.call_function(judge, (fx.node.map_arg(judged, copies.__getitem__),))]


def _is_whole(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and not (value.is_floating_point() or value.is_complex())


def _shape_of(node: fx.Node) -> Any:
    value = node.meta["val"]
    with internals.DisableTorchDispatch():
        return torch.empty(value.shape, device="meta") if isinstance(value, torch.Tensor) else value
