"""The torch.compile backend "pjrt".

Each graph from AOTAutograd is captured once, and from then on recorded as a single node. So the
forward pass, the backward pass and an uncompiled optimizer still end up in one XLA program. Outside training,
a large function is a program of its own.
"""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from torch_pjrt._cache import Cache
from torch_pjrt._compiler import mutations, regions
from torch_pjrt._compiler.index_proofs import IndexProof
from torch_pjrt._device import dispatch
from torch_pjrt._device.functions import ArrayFunction
from torch_pjrt._execute import scheduling
from torch_pjrt._ir.graph import BACKWARD, FORWARD
from torch_pjrt._ir.views import View
from torch_pjrt._lowering.table import Lowering
from torch_pjrt._passes.numbers import picker
from torch_pjrt._private import internals
from torch_pjrt._private.internals import pytree
from torch_pjrt._record import capture, planner, recorder
from torch_pjrt._runtime import settings
from torch_pjrt._shim import native

MOST_CAPTURES = 64  # for one graph with dynamic shapes
_CONTROL_FLOW = ("cond", "while_loop", "scan", "map_impl")
aten = torch.ops.aten
Runner = Callable[[list[Any]], list[Any]]


def pjrt(
    graph: GraphModule, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """`options` are XLA's. `mode` picks among Inductor's strategies, and means nothing here."""
    region = None if options is None else regions.compile(name="torch.compile", custom_compile_options=options)

    def compile_graph(aten_graph: GraphModule, _inputs: Sequence[Any]) -> Runner:
        runner: Any = _GraphRunner(aten_graph)
        runner = runner if region is None else region(runner)
        runner._boxed_call = True
        return runner

    def compile_backward(aten_graph: GraphModule, inputs: Sequence[Any]) -> Runner:
        _keep_recomputation_apart(aten_graph)
        return compile_graph(aten_graph, inputs)

    is_trained = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in example_inputs)
    backend = internals.aot_autograd(
        fw_compiler=compile_graph, bw_compiler=compile_backward, keep_inference_input_mutations=not is_trained
    )
    compiled = backend(graph, example_inputs)
    if not native.device_count() or len(graph.graph.nodes) < scheduling.policy().smallest_compiled_alone:
        return compiled
    return functools.partial(_starting_a_turn if is_trained else _alone, compiled)


def _alone(compiled: Callable[..., Any], *inputs: Any) -> Any:
    """Run a large function as a program of its own, which then serves any loop around it."""
    if recorder.phase() != FORWARD:  # it is a part of a training step
        return compiled(*inputs)
    recorder.automatic_cut("a large compiled function began")
    results = compiled(*inputs)
    recorder.automatic_cut("a large compiled function ended")
    return results


def _starting_a_turn(compiled: Callable[..., Any], *inputs: Any) -> Any:
    """Run a forward pass, but not in one program with an earlier turn's backward pass."""
    tapes = recorder.current().tapes.values()
    if recorder.phase() == FORWARD and any(BACKWARD in tape.recording.phases() for tape in tapes):
        recorder.automatic_cut("a large compiled function began after a backward pass")
    return compiled(*inputs)


def _keep_recomputation_apart(graph: GraphModule) -> None:
    """XLA would merge each block that activation checkpointing computes again with the forward pass."""
    seen = {None}
    for node in list(graph.graph.nodes):
        if node.op == "call_function" and (block := node.meta.get("ac_graph_id")) not in seen:
            seen.add(block)
            with graph.graph.inserting_before(node):
                graph.graph.call_function(recorder.keep_apart, ("activation checkpointing recomputes a block",))


class _GraphRunner:
    def __init__(self, graph: GraphModule) -> None:
        graphs = [each for each in graph.modules() if isinstance(each, GraphModule)]  # with its branches and bodies
        for node in (node for each in graphs for node in each.graph.nodes):
            # The real strides can differ from the traced ones, and then a view may not exist.
            if node.target in (aten.view.default, aten._unsafe_view.default):
                node.target = aten.reshape.default
        self.written = mutations.in_place(graph.graph)
        for each in graphs:
            each.recompile()
        self.graph = graph
        self.is_capturable = all(_is_capturable(node) for each in graphs for node in each.graph.nodes)
        inputs = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
        self.is_static = all(isinstance(x, torch.Tensor) and all(type(n) is int for n in x.shape) for x in inputs)
        self.proof = IndexProof(graph.graph, self.written) if self.is_capturable and self.is_static else None
        self.captures = Cache[Any, Runner](MOST_CAPTURES)

    def __call__(self, arguments: list[Any]) -> list[Any]:
        inputs = list(arguments)
        arguments.clear()
        # A capture serves one shape, but ops can be padded.
        if not self.is_capturable or dispatch.overridden or settings.checks or (settings.pads and not self.is_static):
            return self._op_by_op(inputs)
        shapes = None if self.is_static else tuple([_layout(value) for value in inputs])
        has_good_indices = self.proof is not None and self.proof.holds(inputs)
        key = (shapes, planner.matmul_precision(), has_good_indices)
        runner = self.captures.find(key) or self.captures.put(key, self._capture(inputs, has_good_indices))
        return runner(inputs)

    def _op_by_op(self, inputs: list[Any]) -> list[Any]:
        return self.graph.forward(*inputs)

    def _capture(self, inputs: list[Any], has_good_indices: bool) -> Runner:
        positions = [position for position, value in enumerate(inputs) if isinstance(value, torch.Tensor)]
        if not positions:
            return self._op_by_op
        stand_ins = list(inputs)
        for position in positions:
            tensor = inputs[position]
            stand_ins[position] = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
            )
        owners = {native.locate(stand_ins[position])[0]: position for position in positions}
        makers: list[Callable[[list[Any], list[torch.Tensor]], Any]] = []

        def run() -> list[torch.Tensor]:
            made = _storages_and_makers(self.graph.forward(*stand_ins), stand_ins, owners, makers)
            return [*(stand_ins[position] for position in self.written), *made]

        try:
            segment, results = capture.capture(
                run, [stand_ins[i] for i in positions], inputs[positions[0]].device.index, has_good_indices
            )
        except recorder.CutInCapture:
            return self._op_by_op
        lowering = Lowering(
            lambda op, _, arrays, __: segment(op, arrays),
            draws=segment.draws,
            holds_back=True,
            label="torch.compile graph",
            identity=segment.identity,
            serves_any_size=False,
        )
        views = [planner.dense_like(result) for result in results[len(self.written) :]]
        function, pick = (
            ArrayFunction(lambda *_: (lowering, views), list(map(positions.index, self.written))),
            picker(positions),
        )

        def runner(inputs: list[Any]) -> list[Any]:
            made = function(list(pick(inputs)))
            return [make(inputs, made) for make in makers]

        return runner


def _layout(value: Any) -> Any:
    return (value.shape, value.stride()) if isinstance(value, torch.Tensor) else repr(value)


def _is_capturable(node: torch.fx.Node) -> bool:
    """A capture would fix the results of CPU work, and the effects of a custom op's Python code."""
    if node.op == "get_attr" or node.target is aten.lift_fresh_copy.default:
        return True
    values = [value for value in pytree.tree_leaves(node.meta.get("val")) if isinstance(value, torch.Tensor)]
    if any(not value.is_xla or value.is_conj() or value.is_neg() for value in values):
        return False
    if isinstance(node.target, internals.OpOverload):
        return node.target.namespace in ("aten", "prims", "pjrt") and not mutations.is_other_write(node)
    return not isinstance(node.target, internals.HigherOrderOperator) or node.target.name() in _CONTROL_FLOW


def _storages_and_makers(
    outputs: Sequence[Any], inputs: list[Any], owners: dict[int, int], makers: list[Any]
) -> list[torch.Tensor]:
    """Return the new storages behind a graph's outputs. `makers` gets how to rebuild each output, with its aliasing."""
    storage_ids = [native.locate(output)[0] if isinstance(output, torch.Tensor) else None for output in outputs]
    uses, results, result_of = Counter(storage_ids), list[torch.Tensor](), dict[int, int]()
    for output, storage_id in zip(outputs, storage_ids):
        if storage_id is None:
            makers.append(lambda inputs, made, constant=output: constant)
            continue
        _, nbytes, offset = native.locate(output)
        view = View.of(output, nbytes)
        if storage_id in owners and output is inputs[owners[storage_id]]:
            makers.append(lambda inputs, made, position=owners[storage_id]: inputs[position])
        elif storage_id in owners:
            makers.append(lambda inputs, made, at=owners[storage_id], v=view, o=offset: _view_of(inputs[at], v, o))
        elif uses[storage_id] == 1 and view == planner.dense_like(output):
            result_of[storage_id] = len(results)
            makers.append(lambda inputs, made, at=result_of[storage_id]: made[at])
            results.append(output)
        else:
            if storage_id not in result_of:
                result_of[storage_id] = len(results)
                results.append(output.as_strided((nbytes // output.itemsize,), (1,), 0))
            makers.append(lambda inputs, made, at=result_of[storage_id], v=view, o=offset: _view_of(made[at], v, o))
    return results


def _view_of(base: torch.Tensor, view: View, offset: int) -> torch.Tensor:
    if base.dtype == view.dtype:
        return base.as_strided(view.sizes, view.strides, base.storage_offset() + offset)
    start = base.storage_offset() * base.itemsize // view.dtype.itemsize + offset
    return base.new_empty(0, dtype=view.dtype).set_(base.untyped_storage(), start, view.sizes, view.strides)
