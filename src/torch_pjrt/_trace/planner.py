"""Makes a call's plan, and the recipe that tells the shim how to record it."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from jax import lax

from torch_pjrt._lowering import dtypes
from torch_pjrt._lowering.context import Spec, Unsupported
from torch_pjrt._lowering.table import Lowering, lowerings
from torch_pjrt._shim import native
from torch_pjrt._trace import churn, replay
from torch_pjrt._trace.calls import INT64, Call, Origin, leaves, tensors_in
from torch_pjrt._trace.evaluation import Plan, Slot
from torch_pjrt._trace.operators import Operator
from torch_pjrt._trace.plans import Element, ForeachPlan, OpPlan, Signature
from torch_pjrt._trace.probe import Outcome, probe
from torch_pjrt._trace.views import View

P = TypeVar("P", bound=Plan)
_plans: "weakref.WeakValueDictionary[Hashable, Any]" = weakref.WeakValueDictionary()
_has_checks: dict[Hashable, bool] = {}
_STREAM_SLOTS = (Slot(INT64, varies=True),) * 2


@dataclass
class Planned:
    plan: Plan
    returns: list[Any]  # for each return: an argument's position, None, a View, or a list of Views

    def recipe(self) -> native.Recipe:
        def convert(entry: Any) -> Any:
            if isinstance(entry, list):
                return [convert(view) for view in entry]
            return (entry.sizes, entry.strides, entry.dtype) if isinstance(entry, View) else entry

        plan = self.plan
        return native.Recipe(plan, plan.device, plan.draws, plan.written, [convert(entry) for entry in self.returns])


class NeedsResize(Exception):
    """The op would resize its out= arguments, to these sizes and strides by position."""

    def __init__(self, layouts: dict[int, tuple[torch.Size, tuple[int, ...]]]) -> None:
        self.layouts = layouts


def runtime_positions(operator: Operator, lowering: Lowering) -> frozenset[int]:
    """The arguments whose numbers are passed to the program when it runs. A form keeps its op's positions."""
    named = {*lowering.runtime, *lowering.constant}
    every_scalar = "*" in named
    return frozenset(
        position
        for position, argument in enumerate(operator.arguments)
        if argument.name in named or "Tensor" in str(argument.type) or (every_scalar and "number" in str(argument.type))
    )


def plan_call(call: Call, lowering: Lowering, functional: Operator | None) -> Planned:
    """`functional` is the op that `lowering` is for, if the call is to an in-place or out= form of it."""
    if lowering.foreach:
        return _plan_foreach(call, lowering, functional)
    return _plan_op(call, lowering, functional)


def check_call(call: Call, needs_real_data: bool = False) -> Outcome:
    """Raise what the CPU would, or NeedsResize."""
    outcome = probe(call.operator, call.arguments, needs_real_data)
    resized = {
        position: (after.shape, after.stride())
        for position in call.operator.written
        if isinstance(after := outcome.arguments[position], torch.Tensor)
        and after.shape != call.arguments[position].shape
    }
    if resized:
        raise NeedsResize(resized)
    return outcome


def _plan_op(call: Call, lowering: Lowering, functional: Operator | None) -> Planned:
    operator = call.operator
    outcome = check_call(call, lowering.needs_real_data)
    named = dict(zip(operator.argument_names, call.arguments))
    also_written = [operator.argument_names.index(name) for name in lowering.also_writes(named)]
    written = call.operands_at([*operator.written, *also_written])
    returns = [
        position if position is not None else _fresh_views(returned)
        for position, returned in zip(operator.returned_arguments, outcome.returns)
    ]
    new = list(leaves([entry for entry in returns if not isinstance(entry, int)]))
    inputs = len(call.arguments) - len(operator.outs)
    results = [_spec(view) for view in (*(call.operands[index].view for index in written), *new)]
    if functional is not None:
        computed = probe(functional, call.arguments[:inputs], lowering.needs_real_data).returns
        if [tuple(tensor.shape) for tensor in tensors_in(computed)] != [spec and spec.shape for spec in results]:
            raise Unsupported("its results have other shapes than the functional op's")
        results = [Spec(tuple(tensor.shape), dtypes.to_numpy(tensor.dtype)) for tensor in tensors_in(computed)]
    return Planned(_intern(call, lowering, written, new, results, _promoted(outcome.arguments)), returns)


def plan_function(call: Call, lowering: Lowering, views: Sequence[View]) -> Planned:
    """For an op that writes nothing and returns one list of tensors, whose layouts the caller knows."""
    return Planned(_intern(call, lowering, (), views, [_spec(view) for view in views], None), [list(views)])


def _intern(
    call: Call,
    lowering: Lowering,
    written: tuple[int, ...],
    new: Sequence[View | None],
    results: Sequence[Spec | None],
    promoted: np.dtype | None,
) -> OpPlan:
    operator = call.operator
    constant_slots = tuple(
        slot
        for slot, (position, _) in enumerate(call.slot_origins)
        if operator.argument_names[position] in lowering.constant and not tensors_in([call.arguments[position]])
    )
    slots = tuple(Slot(s.dtype, s.varies and i not in constant_slots) for i, s in enumerate(call.slots))
    draws = int(operator.is_random) if lowering.draws is None else lowering.draws
    signature = Signature(
        operator=operator,
        lowering=lowering,
        device=call.device,
        template=call.template,
        inputs=len(call.arguments) - len(operator.outs),
        slots=slots + (_STREAM_SLOTS if draws else ()),
        constant_slots=constant_slots,
        written=written,
        overwritten=call.operands_at(operator.written if lowering.overwrites else operator.outs),
        fresh=tuple(view for view in new if view is not None),
        results=tuple(results),
        promoted=promoted,
        precision=matmul_precision(),
        draws=draws,
    )

    def make() -> OpPlan:
        plan = OpPlan(signature)
        # Tracing takes longer than a replay, so then an earlier plan of the op speaks for this one.
        outline = (operator, lowering, tuple((o.view.dtype, len(o.view.sizes)) for o in call.operands))
        if churn.is_replaying and outline in _has_checks and replay.serves(plan):
            plan.has_checks = _has_checks[outline]
        else:
            plan.try_out([_number_at(call, origin) for origin in call.slot_origins] + [0, 0] * bool(draws))
            if lowering in lowerings.values():  # the others are made for one signature
                _has_checks[outline] = plan.has_checks or _has_checks.get(outline, False)
        return plan

    return _interned(signature, make)


def _interned(key: Hashable, make: Callable[[], P]) -> P:
    return _plans.get(key) or _plans.setdefault(key, make())


def _plan_foreach(call: Call, lowering: Lowering, functional: Operator | None) -> Planned:
    operator = call.operator
    length = len(call.arguments[0])
    lists = {position for position, argument in enumerate(call.arguments) if isinstance(argument, list) and argument}
    if any(len(call.arguments[position]) != length for position in lists):
        raise RuntimeError(f"{operator.base}: the lists must have the same length, got {length} and another")
    operand_at = {origin: index for index, origin in enumerate(call.operand_origins)}
    slot_at = {origin: index for index, origin in enumerate(call.slot_origins)}
    planned: dict[Hashable, Planned] = {}
    elements, views = [], list[Any]()
    for place in range(length):
        arguments = [[a[place]] if position in lists else a for position, a in enumerate(call.arguments)]
        one = Call(operator, arguments, call.runtime)
        if one.template not in planned:
            planned[one.template] = _plan_op(one, lowering, functional)
        plan, returns = planned[one.template].plan, planned[one.template].returns
        assert isinstance(plan, OpPlan)
        operands = [operand_at[position, place if position in lists else None] for position, _ in one.operand_origins]
        slots = [slot_at[position, place if position in lists else None] for position, _ in one.slot_origins]
        elements.append(Element(plan, tuple(operands), tuple(slots)))
        views += leaves(returns)
    slot_of = {index: slot for element in elements for index, slot in zip(element.slots, element.plan.slots)}
    whole = _interned(tuple(elements), lambda: ForeachPlan(tuple(elements), tuple(slot_of[i] for i in sorted(slot_of))))
    return Planned(whole, [views] * len(operator.schema.returns))


def _fresh_views(returned: Any) -> View | list[Any] | None:
    if isinstance(returned, list):
        return [_fresh_views(tensor) for tensor in returned]
    if returned is None:
        return None
    if not isinstance(returned, torch.Tensor) or returned.layout != torch.strided:
        raise Unsupported("it returns something other than dense tensors")
    return dense_like(returned)


def dense_like(tensor: torch.Tensor) -> View:
    """A new tensor's view, with this one's strides unless they overlap or leave gaps."""
    view = View.fresh(tuple(tensor.shape), tensor.stride(), tensor.dtype)
    if view.numel and (not view.is_whole or view.extent != view.numel):
        return View.fresh(view.sizes, torch.empty_like(tensor, device="meta").stride(), view.dtype)
    return view


def _spec(view: View | None) -> Spec | None:
    return None if view is None else Spec(view.sizes, view.array_dtype)


def _number_at(call: Call, origin: Origin) -> Any:
    position, place = origin
    value = call.arguments[position] if place is None else call.arguments[position][place]
    if isinstance(value, torch.Tensor):
        return 0 if value.is_xla else value.item()
    return value


def _promoted(arguments: Sequence[Any]) -> np.dtype | None:
    pair = [a[0] if isinstance(a, list) and a else a for a in arguments[:2]]
    if len(pair) < 2 or not all(isinstance(a, torch.Tensor | int | float | complex) for a in pair):
        return None
    try:
        return dtypes.to_numpy(torch.result_type(*pair))
    except (RuntimeError, Unsupported):  # some dtypes do not promote, and most ops do not ask
        return None


def matmul_precision() -> lax.Precision:
    # What torch.set_float32matmul_precision sets; its own getter raises once the newer switches were used.
    name = torch._C._get_fp32_precision_getter("mkldnn", "matmul")
    return {"tf32": lax.Precision.HIGH, "bf16": lax.Precision.DEFAULT}.get(name, lax.Precision.HIGHEST)
