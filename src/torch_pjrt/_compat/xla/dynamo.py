"""What torch's own Dynamo backend "openxla" imports from torch_xla."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from torch_pjrt._compiler import backend


def extract_compiled_graph(graph: GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
    if not all("val" in node.meta for node in graph.graph.find_nodes(op="placeholder")):
        return graph  # "openxla_eval" skips AOTAutograd, so the graph may write to its inputs
    runner = backend._GraphRunner(graph)
    return lambda *inputs: runner(list(inputs))
