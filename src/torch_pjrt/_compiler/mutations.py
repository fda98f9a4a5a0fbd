"""A compiled graph's writes to its inputs. AOTAutograd gives each as a new tensor that is copied back at the end."""

import torch
from torch import fx

from torch_pjrt._private.internals import pytree

aten = torch.ops.aten
# These change few elements of a large tensor, such as a cache. Only in place do they leave the rest alone.
_IN_PLACE = {aten.index_copy.default: aten.index_copy_.default, aten.index_put.default: aten.index_put_.default}


def in_place(graph: fx.Graph) -> list[int]:
    """Have such ops write to the input itself, where nothing can tell. Return the inputs that the graph writes."""
    inputs, order = graph.find_nodes(op="placeholder"), {node: place for place, node in enumerate(graph.nodes)}
    copies = [
        node for node in graph.find_nodes(op="call_function", target=aten.copy_.default) if node.args[0] in inputs
    ]
    written = sorted({inputs.index(copy.args[0]) for copy in copies})
    for copy in copies:
        target, new = copy.args[:2]
        if new.target not in _IN_PLACE or new.args[0] is not target or copy.users or _is_returned(new):
            continue
        others = (user for user in target.users if user not in (new, copy))
        is_own_operand = target in pytree.tree_leaves(new.args[1:])
        if not is_own_operand and all(order[user] < order[new] and not _may_alias(user) for user in others):
            new.target = _IN_PLACE[new.target]
            graph.erase_node(copy)
    return written


def is_other_write(node: fx.Node) -> bool:
    """Return whether it changes an input in a way that `in_place` does not report, as `set_` does."""
    is_mutable = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
    return is_mutable and node.target not in (aten.copy_.default, *_IN_PLACE.values())


def _may_alias(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is None or any(each.alias_info for each in schema.returns)


def _is_returned(node: fx.Node) -> bool:
    """Return whether it, or a view of it, leaves the graph."""
    views = (user for user in node.users if _may_alias(user) and user.target is not aten.copy_.default)
    return any(user.op == "output" or _is_returned(user) for user in views)
