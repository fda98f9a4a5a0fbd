"""The device's kernels for torch's control flow. A call that cannot be a part of a program gets torch's own."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from torch_pjrt._device.control import graphs
from torch_pjrt._device.control.calls import Call, NeedsHost, is_on_device, may_read, types_of
from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._lowering.control import Arrays, Flow
from torch_pjrt._private import internals, patches
from torch_pjrt._record import recorder
from torch_pjrt._runtime import events

# A gradient needs the carry of each turn, and their count is not known. So its loop runs in stretches of at most these.
MOST_LOGGED_TURNS, MOST_LOGGED_BYTES = 128, 32 << 20
_Key = internals.DispatchKey
_RECOMPUTING_NODES = ("CondAutogradOpBackward", "WhileLoopAutogradOpBackward", "MapAutogradOpBackward")


def _cond(predicate: Any, on_true: Any, on_false: Any, operands: Sequence[Any]) -> Any:
    call = Call("cond", [predicate], operands)
    results = call.capture(on_true, [])
    if types_of(results) != types_of(call.capture(on_false, [])):
        raise NeedsHost("its branches give different shapes")
    returned = _with_undefined(results, call.record(_lower_cond, (), _defined(results)))
    return returned if isinstance(on_true.graph.output_node().args[0], list | tuple) else returned[0]


def _lower_cond(flow: Flow, arrays: Arrays) -> list[Any]:
    return flow.branch(arrays[0])


def _scan(body: Any, carry: Sequence[Tensor], sequences: Sequence[Tensor], shared: Any, name: str = "scan") -> Any:
    call = Call(name, [*carry, *sequences], shared)
    if len(lengths := {len(each) for each in sequences}) != 1 or 0 in lengths:
        raise NeedsHost("its sequences are empty, or differ in length")
    results = call.capture(body, [*carry, *(each[0] for each in sequences)])
    last, items = results[: len(carry)], results[len(carry) :]
    _require_steady(carry, last)
    like = [*_defined(last), *(_stack_of(item, len(sequences[0])) for item in _defined(items))]
    return _with_undefined(results, call.record(_lower_scan, (len(carry),), like))


def _lower_scan(flow: Flow, arrays: Arrays, carried: int) -> list[Any]:
    return flow.scan(arrays[:carried], arrays[carried:])


def _map(body: Any, sequences: Sequence[Tensor], shared: Sequence[Any]) -> Any:
    return _scan(body, [], sequences, shared, "map")


def _while_loop(test: Any, body: Any, carry: Sequence[Any], shared: Sequence[Any]) -> Any:
    call, last = _loop_call(test, body, _uploaded(carry, shared), shared)
    return tuple(map(_beside, call.record(_lower_loop, (), last), carry))


def _lower_loop(flow: Flow, arrays: Arrays) -> list[Any]:
    return flow.loop(arrays)


def _logged_loop(test: Any, body: Any, carry: Sequence[Any], shared: Sequence[Any]) -> Any:
    """Return the carry after each turn, stacked. As in torch, a loop with no turn gives the first carry."""
    now, stretches = _uploaded(carry, shared), list[list[Tensor]]()
    call, _ = _loop_call(test, body, now, shared)
    most = max(1, min(MOST_LOGGED_TURNS, MOST_LOGGED_BYTES // max(1, sum(each.nbytes for each in now))))
    like = [torch.empty(2, dtype=torch.int32, device="meta"), *(_stack_of(each, most) for each in now)]
    while True:
        outcome, *logs = call.record(_lower_logged_loop, (most, bool(stretches)), like)
        count, goes_on = outcome.tolist()
        stretches.append([log[:count] for log in logs] if count else [each[None] for each in now])
        if not goes_on:
            return tuple(_beside(torch.cat(parts), first) for parts, first in zip(zip(*stretches), carry))
        call.own = [log[-1] for log in logs]


def _lower_logged_loop(flow: Flow, arrays: Arrays, most_turns: int, has_begun: bool) -> list[Any]:
    return flow.logged_loop(arrays, most_turns, has_begun)


def _loop_call(test: Any, body: Any, carry: Sequence[Any], shared: Sequence[Any]) -> tuple[Call, list[Tensor]]:
    call = Call("while_loop", carry, shared)
    if types_of(call.capture(test, carry)) != [((), torch.bool)]:
        raise NeedsHost("its condition is not one bool")
    _require_steady(carry, last := call.capture(body, carry))
    recorder.raise_due("a while_loop might never end after an error")
    return call, _defined(last)


def _uploaded(carry: Sequence[Any], shared: Sequence[Any]) -> Sequence[Any]:
    """Put a loop's counters on the device, if they can be read back."""
    device = next(each.device for each in (*carry, *shared) if is_on_device(each))
    return [x.to(device) if isinstance(x, Tensor) and x.is_cpu and not x.ndim and may_read() else x for x in carry]


def _beside(tensor: Tensor, other: Tensor) -> Tensor:
    return tensor.to(other.device)


def _require_steady(before: Sequence[Tensor], after: Sequence[Tensor | None]) -> None:
    if types_of(before) != types_of(after):
        raise NeedsHost("its carry changes its shape or dtype")


def _stack_of(item: Tensor, count: int) -> Tensor:
    return torch.empty((count, *item.shape), dtype=item.dtype, device="meta")


def _defined(results: Sequence[Tensor | None]) -> list[Tensor]:
    return [each for each in results if each is not None]


def _with_undefined(like: Sequence[Tensor | None], results: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    remaining = iter(results)
    return tuple(None if each is None else next(remaining) for each in like)


def _register(op: Any, serve: Callable[..., Any]) -> None:
    @hidden_from_dynamo
    def kernel(*arguments: Any, **options: Any) -> Any:
        try:  # the options say what a body writes, which its capture shows
            return serve(*map(graphs.with_indices_on_device, arguments))
        except NeedsHost as reason:
            events.report("unrolled", f"Python runs this {op.name()}, as {reason}")
        return op.py_kernels[_Key.CompositeExplicitAutograd](*arguments, **options)

    @hidden_from_dynamo
    def autograd(*arguments: Any, **options: Any) -> Any:
        _refuse_other_draws(arguments)
        # torch.compile cannot trace a view of an xla tensor at an index that is not known.
        return op.py_kernels[_Key.Autograd](*map(graphs.with_indices_on_device, arguments), **options)

    op.py_impl(_Key.XLA)(kernel)
    op.py_impl(_Key.AutogradXLA)(autograd)
    op.fallthrough(internals.dispatch_key_parse("AutocastXLA"))


def _refuse_other_draws(arguments: Sequence[Any]) -> None:
    node = internals.current_autograd_node()
    if node is None or node.name() not in _RECOMPUTING_NODES or torch.is_grad_enabled():
        return
    if any(graphs.gives_random_results(each) for each in arguments if isinstance(each, torch.fx.GraphModule)):
        raise RuntimeError(
            "The gradient of this cond, while_loop or map would be wrong: torch runs its body again, which would draw "
            "other random numbers than the forward pass did. Draw them outside and pass them in, or use scan."
        )


def _register_associative_scan(module: ModuleType) -> None:
    """XLA has no such op. torch's tree of plain ops has the depth of JAX's, and autograd follows it."""

    def tree(combine: Any, sequences: Any, shared: Any) -> Any:
        return module.generic_associative_scan(combine, sequences, additional_inputs=shared)

    module.associative_scan_op.py_impl(_Key.AutogradXLA)(hidden_from_dynamo(tree))
    module.associative_scan_op.fallthrough(internals.dispatch_key_parse("AutocastXLA"))


def _register_ops(kernels: dict[str, Callable[..., Any]], module: ModuleType) -> None:
    for name, serve in kernels.items():
        _register(getattr(module, name), serve)


def connect() -> None:
    for module, kernels in _KERNELS.items():
        patches.after_import(f"torch._higher_order_ops.{module}", functools.partial(_register_ops, kernels))
    patches.after_import("torch._higher_order_ops.associative_scan", _register_associative_scan)
    if torch.__version__ < (2, 14):  # it has a list of the devices that may use its default mode
        target = "torch._higher_order_ops.associative_scan:associative_scan"
        patches.rename_literal(target, ("cuda", "xpu"), ("cuda", "xpu", "xla"))


_KERNELS: dict[str, dict[str, Callable[..., Any]]] = {
    "cond": {"cond_op": _cond},
    "while_loop": {"while_loop_op": _while_loop, "while_loop_stack_output_op": _logged_loop},
    "scan": {"scan_op": _scan},
    "map": {"map_impl": _map},
}
