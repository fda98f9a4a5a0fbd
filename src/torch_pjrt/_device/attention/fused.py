"""The two ops that attention is recorded as. They are real ops, so that torch.compile can trace them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_pjrt._device import dispatch
from torch_pjrt._device.attention import in_torch
from torch_pjrt._device.attention.in_torch import Call
from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._ir.operators import Operator
from torch_pjrt._lowering.attention import forms
from torch_pjrt._lowering.table import Lowering
from torch_pjrt._private import internals, patches
from torch_pjrt._record import planner

_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? windows, Tensor? seed, float dropout_p, "
    "bool is_causal, float? scale, bool allows_library"
)
_library = torch.library.Library("pjrt", "DEF")
_library.define(f"attention({_ARGUMENTS}) -> Tensor[]")
_library.define(f"attention_backward({_ARGUMENTS}, Tensor grad, Tensor[] results, bool mask_needs_grad) -> Tensor[]")
_forward, _backward = torch.ops.pjrt.attention.default, torch.ops.pjrt.attention_backward.default
_PLAIN_TYPES = {Tensor, torch.nn.Parameter, internals.fake_tensor.FakeTensor, internals.FunctionalTensor, type(None)}


def serves(*tensors: Tensor | None) -> bool:
    """torch.func, forward mode and tensor subclasses have no rules for these ops."""
    return (
        _PLAIN_TYPES.issuperset(map(type, tensors))
        and not internals.are_functorch_transforms_active()
        and not internals.is_in_forward_mode()
    )


def attend(call: Call) -> Tensor:
    """`call` is valid, with four dimensions everywhere, and has no seed yet."""
    if call.dropout_p:
        call = call._replace(seed=torch.randint(1 << 32, (2,), device=call.query.device))
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in call[:4]):
        return _Attend.apply(*call[:4], call[4:])
    return _forward(*call)[0]


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rest: Any) -> Tensor:
        out, largest, total = _forward(query, key, value, mask, *rest)
        ctx.save_for_backward(query, key, value, mask, *rest[:2], largest, total, out)
        ctx.options = rest[2:]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, largest, total, out = ctx.saved_tensors
        call, mask_needs_grad = Call(*tensors, *ctx.options), ctx.needs_input_grad[3]
        if torch.is_grad_enabled() or not serves(grad) or internals.is_legacy_batchedtensor(grad):
            with internals.DisableAutocast():
                grads = in_torch.gradients(call, grad, mask_needs_grad, call.query.shape[2])
        else:
            grads = _backward(*call, grad, [out, largest, total], mask_needs_grad)
        return *grads[:3], grads[3] if mask_needs_grad else None, None


def laid_out_like(x: Tensor, width: int) -> Tensor:
    """The fused kernels of the CPU and CUDA keep the heads of one position together, if their operand does."""
    batch, heads, length, _ = x.shape
    if 0 < x.stride(1) < x.stride(2):
        return torch.empty_permuted((batch, heads, length, width), (0, 2, 1, 3), dtype=x.dtype, device="meta")
    return torch.empty((batch, heads, length, width), dtype=x.dtype, device="meta")


def forward_results(query: Tensor, _key: Tensor, value: Tensor, *_: Any) -> list[Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    statistics = [torch.empty(query.shape[:3], dtype=wide, device="meta") for _ in range(2)]
    return [laid_out_like(query, value.shape[3]), *statistics]


def _backward_results(*arguments: Any) -> list[Tensor]:
    masks = [torch.empty(mask.shape, dtype=mask.dtype, device="meta") for mask in arguments[3 : 3 + arguments[-1]]]
    return [laid_out_like(x, x.shape[3]) for x in arguments[:3]] + masks


def _register(name: str, lower: Any, on_cpu: Any, results: Callable[..., Sequence[Tensor]]) -> None:
    operator = Operator(internals.get_schema(f"pjrt::{name}", ""))
    lowering = Lowering(lower, runtime=["dropout_p"], identity=operator.name, takes_rounded_numbers=True)

    def plan(call: Any) -> Any:
        with internals.DisableTorchDispatch():
            return planner.plan_function(call, lowering, list(map(planner.dense_like, results(*call.arguments))))

    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    _library.impl(name, hidden_from_dynamo(on_cpu), "CPU")
    _library.impl(name, results, "Meta")
    dispatch.add_kernel(dispatch.Route(operator, runtime=planner.runtime_positions(operator, lowering), plan=plan))


def _count_flops(counter: Any) -> None:
    def products(query: Any, key: Any, value: Any, *_: Any, with_keys: int, with_values: int, **__: Any) -> int:
        return 2 * query[0] * query[1] * query[2] * key[2] * (with_keys * key[3] + with_values * value[3])

    counter.register_flop_formula(_forward.overloadpacket)(functools.partial(products, with_keys=1, with_values=1))
    counter.register_flop_formula(_backward.overloadpacket)(functools.partial(products, with_keys=3, with_values=2))


def connect() -> None:
    _register("attention", forms.forward, in_torch.forward_on_cpu, forward_results)
    _register("attention_backward", forms.backward, in_torch.backward_on_cpu, _backward_results)
    patches.after_import("torch.utils.flop_counter", _count_flops)
