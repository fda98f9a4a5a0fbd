"""Reads and rewrites the FX graphs that torch makes of a branch or of a loop's body."""

import copy
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from torch_pjrt._private import internals

aten = torch.ops.aten
_READS = ("item", aten.item.default, aten._local_scalar_dense.default)
_SELECTS = ("select", torch.select, aten.select.int)
# These mean the same for an int and for a tensor of one int64.
_ARITHMETIC = [getattr(operator, name) for name in "add sub mul neg mod floordiv lt le gt ge eq ne".split()]  # noqa: SIM905
_ASSIGNMENTS = "setitem iadd isub imul itruediv ifloordiv imod ipow imatmul iand ior ixor ilshift irshift".split()  # noqa: SIM905
_CONSTANTS = (torch.tensor, aten.lift_fresh_copy.default)


def _nodes_of(graph: fx.GraphModule) -> Iterator[fx.Node]:
    """Those of the graphs inside it too."""
    return (node for each in graph.modules() if isinstance(each, fx.GraphModule) for node in each.graph.nodes)


def _value_of(node: fx.Node) -> Any:
    """What it gave when Dynamo or AOTAutograd traced it."""
    return node.meta.get("example_value", node.meta.get("val"))


def works_on_cpu(graph: fx.GraphModule, moved: int) -> bool:
    """A capture would do such work, and draw its random numbers, only once. The first inputs are `moved` from there."""
    on_device = set(graph.graph.find_nodes(op="placeholder")[:moved])
    for node in _nodes_of(graph):
        if node.op not in ("call_function", "call_method") or node.target in _CONSTANTS:
            continue
        sources = {each for each in node.all_input_nodes if not _is_whole(each)}
        if sources and sources <= on_device and "device" not in node.kwargs:
            on_device.add(node)
        elif any(getattr(each, "is_cpu", False) for each in internals.pytree.tree_leaves(_value_of(node))):
            return True
    return False


def foreign_op(graph: fx.GraphModule) -> str | None:
    """Return an op whose Python code may have effects, and so has to run in each turn."""
    ops = (
        node.target for node in _nodes_of(graph) if isinstance(node.target, internals.OpOverload | internals.OpPacket)
    )
    return next((str(op) for op in ops if not str(op).startswith(("aten.", "prims.", "pjrt."))), None)


def gives_random_results(graph: fx.GraphModule) -> bool:
    """Its ops have to be ATen's."""
    random = set[fx.Node]()
    for node in graph.graph.nodes:
        inner = operator.attrgetter(node.target)(graph) if node.op == "get_attr" else None
        is_source = gives_random_results(inner) if isinstance(inner, fx.GraphModule) else _draws(node)
        if is_source or not random.isdisjoint(node.all_input_nodes):
            random.add(node)
    return graph.graph.output_node() in random


def _draws(node: fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    named = {each.name: each.default_value for each in node.target._schema.arguments}
    named |= dict(zip(named, node.args)) | node.kwargs
    return not any(named.get(switch) == 0 for switch in ("dropout_p", "dropout", "p", "train", "training"))


def with_indices_on_device(graph: Any) -> Any:
    """Return the graph with each `x[i.item()]` as a gather, if that integer serves for nothing else.

    It is how torch writes `x[i]` in a body, and what its own gradient of a loop does.
    """
    if not isinstance(graph, fx.GraphModule) or not any(map(_is_read_for_indices, graph.graph.nodes)):
        return graph
    if any(map(_may_write, _nodes_of(graph))):  # it may do so through the view that `select` gives
        return graph
    changed, numbers = copy.deepcopy(graph.graph), set[fx.Node]()
    for node in changed.nodes:
        takes_number = not numbers.isdisjoint(node.all_input_nodes)
        if _is_read_for_indices(node):
            node.op, node.target, node.meta = "call_function", _as_int64, {}
            numbers.add(node)
        elif takes_number and node.target in _SELECTS:
            node.op, node.target = "call_function", _select
        elif takes_number and node.target is aten._assert_scalar.default:
            node.target = aten._assert_async.msg
        elif takes_number:
            node.meta = {}
            numbers.add(node)
    return fx.GraphModule(graph, changed)


def _is_read_for_indices(node: fx.Node) -> bool:
    is_read = node.op in ("call_function", "call_method") and node.target in _READS
    return is_read and isinstance(_value_of(node), torch.SymInt) and _serves_indices(node)


def _serves_indices(number: fx.Node) -> bool:
    return all(
        user.target is aten._assert_scalar.default
        or (user.target in _SELECTS and user.args[2:] == (number,))
        or (user.target in _ARITHMETIC and all(map(_is_whole, user.args)) and _serves_indices(user))
        for user in number.users
    )


def _is_whole(argument: Any) -> bool:
    return isinstance(_value_of(argument) if isinstance(argument, fx.Node) else argument, int | torch.SymInt)


def _may_write(node: fx.Node) -> bool:
    if isinstance(node.target, internals.OpOverload):
        return node.target._schema.is_mutable
    if node.op not in ("call_function", "call_method"):
        return False
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    is_functional = getattr(node.target, "__module__", None) == "torch.nn.functional"
    may_be_inplace = is_functional and any(each is True for each in (*node.args, *node.kwargs.values()))
    return name.endswith("_") or name in _ASSIGNMENTS or "out" in node.kwargs or may_be_inplace


def _as_int64(index: Tensor) -> Tensor:
    return index.reshape(()).long()


def _select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return aten.index(x, [*[None] * (dim % x.ndim), index.reshape(1).to(x.device)]).squeeze(dim)
