"""nn.LSTM, nn.GRU and nn.RNN, with one node for each layer and direction.

torch's own kernels for them unroll time, so that a program would grow with the sequence. They are
composites above autograd, so ours take their place there and bring their own gradient. What a scan
cannot serve (tensor subclasses, torch.func, forward mode, invalid arguments) still goes to torch's.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jax import Array
from torch import Tensor

from torch_pjrt._device import composites
from torch_pjrt._device.functions import ArrayFunction
from torch_pjrt._ir.views import View
from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.table import Lowering
from torch_pjrt._lowering.training import recurrence
from torch_pjrt._lowering.training.recurrence import CELLS
from torch_pjrt._private import internals

_WEIGHTS = ("w_ih", "w_hh", "b_ih", "b_hh", "w_hr")  # in torch's order


@dataclass(frozen=True)
class _Layer:
    kind: str
    reverse: bool
    saves: bool
    names: tuple[str, ...]  # of its tensors, as `recurrence.forward` calls them

    @property
    def states(self) -> int:
        return 1 + ("c" in self.names)

    @property
    def differentiable(self) -> list[str]:
        return [name for name in self.names if name != "live"]


def _view(sizes: Sequence[int], dtype: torch.dtype) -> View:
    return View.fresh(tuple(sizes), torch.empty(sizes, device="meta").stride(), dtype)


@functools.cache
def _forward(layer: _Layer) -> ArrayFunction:
    cell = CELLS[layer.kind]

    def lower(op: Context, _token: int, arrays: list[Array], _numbers: Any) -> list[Array]:
        return recurrence.forward(op, cell, layer.reverse, layer.saves, dict(zip(layer.names, arrays)))

    def prepare(tensors: list[Tensor], _numbers: Any) -> tuple[Lowering, list[View]]:
        x, *state = tensors[: 1 + layer.states]
        shapes = [(len(x), *state[0].shape), *(part.shape for part in state)]
        saved = [cell.gate_blocks * state[-1].shape[1], *(part.shape[1] for part in state)] if layer.saves else []
        wide = torch.promote_types(x.dtype, torch.float32)
        return lowering, [_view(s, x.dtype) for s in shapes] + [_view((*x.shape[:2], n), wide) for n in saved]

    lowering = Lowering(lower, label=f"aten::{layer.kind}", identity=str(layer))
    return ArrayFunction(prepare)


@functools.cache
def _backward(layer: _Layer) -> ArrayFunction:
    def lower(op: Context, _token: int, arrays: list[Array], _numbers: Any) -> list[Array]:
        given, rest = dict(zip(layer.names, arrays)), arrays[len(layer.names) :]
        saved, grads = rest[: 1 + layer.states], rest[1 + layer.states :]
        gradients = recurrence.backward(op, CELLS[layer.kind], layer.reverse, given, saved, grads)
        return [gradients[name] for name in layer.differentiable]

    def prepare(tensors: list[Tensor], _numbers: Any) -> tuple[Lowering, list[View]]:
        return lowering, [_view(tensor.shape, tensor.dtype) for tensor in tensors[: len(layer.differentiable)]]

    lowering = Lowering(lower, label=f"aten::{layer.kind}_backward", identity=str(layer))
    return ArrayFunction(prepare)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: _Layer, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = _forward(layer)(tensors)
        ctx.layer = layer
        ctx.save_for_backward(*tensors, *results[1 + layer.states :])
        return tuple(results[: 1 + layer.states])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        layer, tensors = ctx.layer, ctx.saved_tensors
        if torch.is_grad_enabled() or not _are_plain(grads):
            gradients = _unrolled_gradients(layer, tensors, grads)
        else:
            gradients = dict(zip(layer.differentiable, _backward(layer)([*tensors, *grads])))
        return None, *map(gradients.get, layer.names)


def _composite(kind: str, overload: str, *arguments: Any) -> Any:
    operator = getattr(getattr(torch.ops.aten, kind), overload)
    return internals.call_kernel(operator, internals.DispatchKey.CompositeImplicitAutograd, *arguments)


def _unrolled_gradients(layer: _Layer, tensors: Sequence[Tensor], grads: Sequence[Tensor]) -> dict[str, Tensor]:
    """Gradients that can themselves be differentiated, by running the layer again a step at a time."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that a tensor given twice, or made from another, gets only this layer's share each time.
        given = {name: tensor.view_as(tensor) for name, tensor in zip(layer.names, tensors)}
        state = [given[name][None] for name in "hc" if name in given]
        options = [given[name] for name in _WEIGHTS if name in given], "b_ih" in given, 1, 0.0, False, False, False
        outputs, direction = [], -1 if layer.reverse else 1
        for time in range(len(given["x"]))[::direction]:
            x, hx = given["x"][time, None], state if layer.kind == "lstm" else state[0]
            output, *new = _composite(layer.kind, "input", x, hx, *options)
            state = [a.where(given["live"][time, :, None], b) for a, b in zip(new, state)] if "live" in given else new
            outputs.append(output)
        results = [torch.cat(outputs[::direction]), *(part[0] for part in state)]
    wanted = {name: tensor for name, tensor in given.items() if tensor.requires_grad}
    heads, weights = zip(*((result, grad) for result, grad in zip(results, grads) if result.requires_grad))
    return dict(zip(wanted, torch.autograd.grad(heads, list(wanted.values()), weights, create_graph=create_graph)))


def _are_plain(tensors: Sequence[Tensor]) -> bool:
    return (
        all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in tensors)
        and not any(map(internals.is_legacy_batchedtensor, tensors))
        and not internals.are_functorch_transforms_active()
        and not internals.len_torch_dispatch_stack()
        and not internals.is_in_forward_mode()
    )


def _autocast(tensor: Tensor) -> Tensor:
    is_eligible = tensor.is_xla and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype("xla")) if is_eligible else tensor


@dataclass
class _Network:
    kind: str
    state: list[Tensor]
    weights: list[Tensor]
    has_biases: bool
    layers: int
    dropout: float
    train: bool
    bidirectional: bool

    @property
    def weight_names(self) -> list[str]:
        projects = self.state[0].shape[2] != self.state[-1].shape[2]
        return [*_WEIGHTS[: 4 if self.has_biases else 2], *_WEIGHTS[4:] * projects]

    def takes(self, x: Tensor, batch: int) -> bool:
        """Return whether a scan serves this input, whose last dimension is its features."""
        tensors, directions = [x, *self.state, *self.weights], 1 + self.bidirectional
        if not (_are_plain(tensors) and x.is_floating_point() and x.numel() and self.layers > 0):
            return False
        if len({(t.device, t.dtype) for t in tensors}) > 1 or len(self.state) != 1 + (self.kind == "lstm"):
            return False
        if any(part.shape[:-1] != (self.layers * directions, batch) for part in self.state):
            return False
        width, hidden = self.state[0].shape[2], self.state[-1].shape[2]
        rows, expected = CELLS[self.kind].weight_blocks * hidden, []
        for features in [x.shape[-1], *[width * directions] * (self.layers - 1)]:
            shapes = dict(zip(_WEIGHTS, [(rows, features), (rows, width), (rows,), (rows,), (width, hidden)]))
            expected += [shapes[name] for name in self.weight_names] * directions
        return [weight.shape for weight in self.weights] == expected

    def __call__(self, x: Tensor, live: Tensor | None = None) -> tuple[Tensor, ...]:
        """Return the outputs as (time, batch, features), and the last state."""
        names = ("x", *"hc"[: len(self.state)], *self.weight_names, *([] if live is None else ["live"]))
        weights, first_states, last_states = iter(self.weights), zip(*(part.unbind() for part in self.state)), []
        for depth in range(self.layers):
            if depth and self.dropout:
                x = torch.dropout(x, self.dropout, self.train)
            outputs = []
            for reverse in (False, True)[: 1 + self.bidirectional]:
                tensors = [x, *next(first_states), *(next(weights) for _ in self.weight_names)]
                saves = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
                layer = _Layer(self.kind, reverse, saves, names)
                output, *state = _Scan.apply(layer, *tensors, *([] if live is None else [live]))
                outputs.append(output)
                last_states.append(state)
            x = torch.cat(outputs, 2) if self.bidirectional else outputs[0]
        return x, *map(torch.stack, zip(*last_states))


def _prepared(kind: str, x: Tensor, hx: Any, weights: list[Tensor], *options: Any) -> tuple[Tensor, _Network]:
    state = list(hx) if kind == "lstm" else [hx]
    if torch.is_autocast_enabled("xla"):
        x, state, weights = _autocast(x), list(map(_autocast, state)), list(map(_autocast, weights))
    return x, _Network(kind, state, weights, *options)


def _padded(kind: str, *arguments: Any) -> tuple[Tensor, ...]:
    (x, network), batch_first = _prepared(kind, *arguments[:-1]), arguments[-1]
    if x.ndim != 3 or not network.takes(x, x.shape[0 if batch_first else 1]):
        return _composite(kind, "input", *arguments)
    outputs, *state = network(x.transpose(0, 1) if batch_first else x)
    return outputs.transpose(0, 1) if batch_first else outputs, *state


def _packed(kind: str, data: Tensor, batch_sizes: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """Run on the padded batch, so that the lengths are data and no part of the program."""
    # torch's kernel reads them through a pointer, and an xla tensor's leads nowhere.
    if batch_sizes.is_xla or batch_sizes.dtype != torch.int64 or batch_sizes.ndim != 1:
        raise RuntimeError(
            f"{kind}: batch_sizes should be a 1D CPU int64 tensor, but got a {batch_sizes.ndim}D "
            f"{batch_sizes.device} {batch_sizes.dtype} tensor"
        )
    x, network = _prepared(kind, data, *rest)
    is_valid = _are_plain([batch_sizes]) and len(batch_sizes) and x.ndim == 2 and batch_sizes.sum() == len(x)
    if not (
        is_valid and batch_sizes.diff().le(0).all() and batch_sizes[-1] > 0 and network.takes(x, int(batch_sizes[0]))
    ):
        return _composite(kind, "data", data, batch_sizes, *rest)
    live = torch.arange(int(batch_sizes[0]), device="cpu") < batch_sizes[:, None]
    places = live.ravel().nonzero().ravel().to(x.device)
    padded = x.new_zeros(live.numel(), x.shape[1]).index_copy(0, places, x).unflatten(0, live.shape)
    outputs, *state = network(padded, live.to(x.device))
    return outputs.flatten(0, 1).index_select(0, places), *state


def connect() -> None:
    for kind, (overload, kernel) in itertools.product(CELLS, [("input", _padded), ("data", _packed)]):
        composites.replace(getattr(getattr(torch.ops.aten, kind), overload), kernel, kind)
