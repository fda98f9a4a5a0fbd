"""`flex_attention` and its backward op. The user's functions are captured on one tile, and run in the loop over tiles.

Functions that cannot be captured, such as those that read a value, go to torch's own form, which holds all scores.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from torch_pjrt._cache import Cache
from torch_pjrt._device.attention import fused
from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._device.functions import ArrayFunction
from torch_pjrt._ir.plans import digest_of
from torch_pjrt._lowering.attention import blockwise, flex
from torch_pjrt._lowering.table import Lowering
from torch_pjrt._private import internals, patches
from torch_pjrt._record import capture, planner, recorder

MOST_FUNCTIONS = 256
_XLA, _AUTOCAST = internals.DispatchKey.XLA, internals.dispatch_key_parse("AutocastXLA")
_functions = Cache[Any, ArrayFunction](MOST_FUNCTIONS)


class _Call(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    score_mod: Any
    joint: Any  # the graph of its gradients, in the backward op
    block_mask: tuple[Any, ...]
    scale: float
    score_buffers: Sequence[Any]  # the tensors and integers that `score_mod` closes over
    mask_buffers: Sequence[Any]

    @property
    def buffers(self) -> list[Any]:
        return [*self.score_buffers, *self.mask_buffers]

    @property
    def tensors(self) -> list[Tensor]:
        return [buffer for buffer in self.buffers if isinstance(buffer, Tensor)]

    @property
    def needs_grad(self) -> list[int]:
        """By their places in `score_buffers`."""
        grads = [] if self.joint is None else self.joint.graph.output_node().args[0][5:]
        return [place for place, grad in enumerate(grads) if grad is not None]

    def run(self, *more: Tensor) -> list[Tensor] | None:
        """Return the result, or None if torch's own form has to serve the call."""
        query, graphs = self.query, (self.score_mod, self.block_mask[-1])
        if not all(isinstance(graph, GraphModule) for graph in graphs) or 0 in (*query.shape, *self.value.shape):
            return None  # plain functions could read anything
        if any(tensor.device != query.device for tensor in self.tensors) or len(self.key) not in (1, len(query)):
            return None
        layouts = [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in (*self[:3], *self.buffers)]
        options = self.joint is None, *self.needs_grad, self.block_mask[-3:-1], self.scale, planner.matmul_precision()
        key = (*graphs, tuple(layouts), options)
        try:
            function = _functions.find(key) or _functions.put(key, _function_for(self))
        except recorder.CutInCapture:
            return None
        counts, indices, full_counts, full_indices = self.block_mask[2:6]
        if full_counts is None:
            full_counts, full_indices = torch.zeros_like(counts), indices
        operands = [x.expand(len(query), -1, -1, -1) for x in self[:3]]
        return function([*operands, counts, indices, full_counts, full_indices, *self.tensors, *more])


def _function_for(call: _Call) -> ArrayFunction:
    count = len(call.score_buffers)
    shared = (None,) * count

    def mask_mod(positions: Any, _arrays: Any, buffers: Any) -> list[Tensor]:
        return [
            internals.vmap_for_bhqkv(call.block_mask[-1], (), (None,) * len(call.mask_buffers))(
                *positions, *buffers[count:]
            )
        ]

    def score_mod(positions: Any, arrays: Any, buffers: Any) -> list[Tensor]:
        return [internals.vmap_for_bhqkv(call.score_mod, (0,), shared)(*arrays, *positions, *buffers[:count])]

    def pull_back(positions: Any, arrays: Any, buffers: Any) -> list[Tensor]:
        # The gradient of an indexed tensor comes summed over the tile. That of a number does only from torch 2.14 on.
        are_summed = list[bool]()

        def wanted_grads(score: Tensor, *rest: Any) -> tuple[Tensor, ...]:
            grad, *others = call.joint(score, *rest)
            others = [others[4 + place] for place in call.needs_grad]
            are_summed.extend(not internals.is_batchedtensor(each) for each in others)
            return torch.zeros_like(score) if grad is None else grad, *others

        batched = internals.vmap_for_bhqkv(wanted_grads, (0,), (0, *shared))
        grad, *others = batched(arrays[0], *positions, arrays[1], *buffers[:count])
        return [grad, *(each[0, 0, 0, 0] if is_sum else each.sum() for each, is_sum in zip(others, are_summed))]

    is_backward = call.joint is not None
    functions = [mask_mod, score_mod, pull_back][: 2 + is_backward]
    segments = [_on_a_tile(call, function, arrays) for arrays, function in enumerate(functions)]
    places = tuple(sum(isinstance(x, Tensor) for x in call.buffers[:place]) for place in call.needs_grad)
    options = places, call.block_mask[-3:-1], call.scale
    settings = flex.Settings(segments[0], segments[1], segments[2] if is_backward else None, *options)
    lower, identities = flex.backward if is_backward else flex.forward, [each.identity for each in segments]
    lowering = Lowering(
        lambda op, _token, arrays, _numbers: lower(op, settings, *arrays),
        label="flex_attention_backward" if is_backward else "flex_attention",
        identity=None if None in identities else digest_of(("flex_attention", identities, options)),
        serves_any_size=False,
    )

    def prepare(tensors: list[Tensor], _numbers: Any) -> tuple[Lowering, list[Any]]:
        if is_backward:
            results = [fused.laid_out_like(x, x.shape[3]) for x in tensors[:3]]
            results += [torch.empty_like(tensors[7 + place], device="meta").contiguous() for place in places]
        else:
            results = fused.forward_results(*tensors)
        return lowering, list(map(planner.dense_like, results))

    return ArrayFunction(prepare)


def _on_a_tile(call: _Call, function: Callable[..., list[Tensor]], arrays: int) -> capture.Segment:
    """`function` takes a tile's positions, this many arrays of its shape, and the buffers."""
    query = call.query
    shape = (*query.shape[:2], *blockwise.tile_shape(query.shape[2], call.key.shape[2]))
    positions = [query.new_empty(size, dtype=torch.int32) for size in shape]
    tiles = [query.new_empty(shape, dtype=torch.promote_types(query.dtype, torch.float32)) for _ in range(arrays)]
    buffers = [x.new_empty(x.shape) if isinstance(x, Tensor) else x for x in call.buffers]
    parameters = [*positions, *tiles, *(x for x in buffers if isinstance(x, Tensor))]
    with internals.TransformGetItemToIndex(), internals.DisableAutocast():
        return capture.capture(lambda: function(positions, tiles, buffers), parameters, query.device.index)[0]


def _register(ops: ModuleType) -> None:
    @hidden_from_dynamo
    def forward(*arguments: Any) -> Any:
        query, key, value, score_mod, block_mask, scale, _options, score_buffers, mask_buffers = arguments
        results = _Call(query, key, value, score_mod, None, block_mask, scale, score_buffers, mask_buffers).run()
        return ops.sdpa_dense(*arguments) if results is None else tuple(results)

    @hidden_from_dynamo
    def backward(*arguments: Any) -> Any:
        out, logsumexp, grad, logsumexp_grad = arguments[3:7]
        call = _Call(*arguments[:3], *arguments[7:11], *arguments[12:])
        grad = torch.zeros_like(out) if grad is None else grad
        logsumexp_grad = torch.zeros_like(logsumexp) if logsumexp_grad is None else logsumexp_grad
        is_plain = isinstance(call.joint, GraphModule) and call.query.dtype == call.key.dtype == call.value.dtype
        if not is_plain or (grads := call.run(out, logsumexp, grad, logsumexp_grad)) is None:
            return ops.sdpa_dense_backward(*arguments)
        by_place = dict(zip(call.needs_grad, grads[3:]))
        own = (each.sum_to_size(x.shape) for each, x in zip(grads, arguments[:3]))
        return *own, tuple(map(by_place.get, range(len(call.score_buffers))))

    @hidden_from_dynamo
    def autocast(*arguments: Any) -> Any:
        operands = internals.autocast_arguments(arguments[:3], "xla", torch.get_autocast_dtype("xla"))
        with internals.ExcludeDispatchKeyGuard(internals.DispatchKeySet(_AUTOCAST)):
            return ops.flex_attention(*operands, *arguments[3:])

    ops.flex_attention.py_impl(_XLA)(forward)
    ops.flex_attention.py_impl(_AUTOCAST)(autocast)
    ops.flex_attention_backward.py_impl(_XLA)(backward)
    ops.flex_attention_backward.fallthrough(_AUTOCAST)


def _validate_device(original: Callable[..., None], query: Tensor, *others: Tensor) -> None:
    if query.device.type != "xla":
        original(query, *others)


def connect() -> None:
    patches.after_import("torch._higher_order_ops.flex_attention", _register)
    patches.apply("torch.nn.attention.flex_attention:_validate_device", _validate_device)
