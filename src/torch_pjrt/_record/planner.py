"""Makes a call's plan."""

import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from jax import lax

from torch_pjrt._ir.arguments import leaves, tensors_in
from torch_pjrt._ir.operators import Operator
from torch_pjrt._ir.patterns import Pattern
from torch_pjrt._ir.plans import Element, ForeachPlan, OpPlan, Plan
from torch_pjrt._ir.signatures import Signature, Slot
from torch_pjrt._ir.views import View
from torch_pjrt._lowering import dtypes
from torch_pjrt._lowering.context import Spec, Unsupported
from torch_pjrt._lowering.table import Lowering, shipped
from torch_pjrt._private import internals
from torch_pjrt._programs import tracing
from torch_pjrt._record import analogies
from torch_pjrt._record.calls import INT64, Call, Effects, Origin, number_types
from torch_pjrt._record.known_plans import known_plans
from torch_pjrt._record.probing.probe import Outcome, probe

P = TypeVar("P", bound=Plan)
_plans: "weakref.WeakValueDictionary[Hashable, Any]" = weakref.WeakValueDictionary()
_tried: "weakref.WeakKeyDictionary[Pattern, list[bool]]" = weakref.WeakKeyDictionary()
_STREAM_SLOTS = (Slot(INT64, varies=True),) * 2


class NeedsResize(Exception):
    """The op would resize its out= arguments, to these sizes and strides by position."""

    def __init__(self, layouts: dict[int, tuple[torch.Size, tuple[int, ...]]]) -> None:
        self.layouts = layouts


def runtime_positions(operator: Operator, lowering: Lowering) -> frozenset[int]:
    """Return the arguments whose numbers are passed to the program when it runs. A form keeps its op's positions."""
    named = {*lowering.runtime, *lowering.constant}
    every_scalar = "*" in named
    return frozenset(
        position
        for position, argument in enumerate(operator.arguments)
        if argument.name in named or "Tensor" in str(argument.type) or (every_scalar and "number" in str(argument.type))
    )


def plan_call(call: Call, lowering: Lowering, functional: Operator | None) -> Plan:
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


def plan_by_analogy(
    operator: Operator, arguments: Sequence[Any], runtime: Collection[int], lowering: Lowering
) -> OpPlan | None:
    """Return a call's plan without a look at its signature, if calls with other sizes have shown what it is."""
    likeness = _likeness(operator, arguments, runtime, lowering)
    plan = likeness and analogies.by_analogy(likeness)
    return plan and _plans.setdefault((plan.sized, plan.views), plan)


def _likeness(
    operator: Operator, arguments: Sequence[Any], runtime: Collection[int], lowering: Lowering
) -> analogies.Likeness | None:
    context = lowering, torch.get_default_dtype(), matmul_precision()
    return analogies.likeness_of(operator, arguments, runtime, context) if lowering in shipped else None


def _plan_op(call: Call, lowering: Lowering, functional: Operator | None) -> OpPlan:
    name = f"{shipped[lowering]} {call.key}" if lowering in shipped else None
    if name is not None and (known := known_plans.get(name)) is not None:
        plan = _intern(call, lowering, *known)
    else:
        plan = _intern(call, lowering, effects := _effects_of(call, lowering, functional))
        if name is not None:
            known_plans.put(name, (effects, plan.has_checks))
    if (likeness := _likeness(call.operator, call.arguments, call.runtime, lowering)) is not None:
        analogies.note(likeness, plan)
    return plan


def _effects_of(call: Call, lowering: Lowering, functional: Operator | None) -> Effects:
    operator = call.operator
    outcome = check_call(call, lowering.needs_real_data)
    named = dict(zip(operator.argument_names, call.arguments))
    also_written = [operator.argument_names.index(name) for name in lowering.also_writes(named)]
    written = call.operands_at([*operator.written, *also_written])
    returns = tuple(
        position if position is not None else _fresh_views(returned)
        for position, returned in zip(operator.returned_arguments, outcome.returns)
    )
    inputs = len(call.arguments) - len(operator.outs)
    results = [_spec(view) for view in (*(call.operands[index].view for index in written), *_new_views(returns))]
    if functional is not None:
        computed = probe(functional, call.arguments[:inputs], lowering.needs_real_data).returns
        if [tuple(tensor.shape) for tensor in tensors_in(computed)] != [spec and spec.shape for spec in results]:
            raise Unsupported("its results have other shapes than the functional op's")
        results = [Spec(tuple(tensor.shape), dtypes.to_numpy(tensor.dtype)) for tensor in tensors_in(computed)]
    return Effects(written, returns, tuple(results), _promoted(outcome.arguments))


def plan_function(call: Call, lowering: Lowering, made: View | Sequence[View], written: tuple[int, ...] = ()) -> Plan:
    """Plan an op that writes these operands, and returns one tensor or one list, in layouts that the caller knows."""
    returned = made if isinstance(made, View) else tuple(made)
    results = [*(call.operands[index].view for index in written), *leaves([returned])]
    return _intern(call, lowering, Effects(written, (returned,), tuple(map(_spec, results)), None))


def _new_views(returns: Sequence[Any]) -> list[View | None]:
    return leaves([entry for entry in returns if not isinstance(entry, int)])


def _intern(call: Call, lowering: Lowering, effects: Effects, has_checks: bool | None = None) -> OpPlan:
    operator = call.operator
    constant_slots = tuple(
        slot
        for slot, (position, _) in enumerate(call.slot_origins)
        if operator.argument_names[position] in lowering.constant and not tensors_in([call.arguments[position]])
    )
    passed_as = number_types(call, lowering, effects.results)
    # A float that becomes an integer, such as the padding of labels, is compiled in as integers are.
    makes_integers = all(spec is None or spec.dtype.kind in "iu" for spec in effects.results)
    slots = tuple(
        Slot(passed_as(slot.dtype), slot.varies and not makes_integers and index not in constant_slots)
        for index, slot in enumerate(call.slots)
    )
    draws = int(operator.is_random) if lowering.draws is None else lowering.draws
    signature = Signature(
        operator=operator,
        lowering=lowering,
        device=call.device,
        template=call.template,
        inputs=len(call.arguments) - len(operator.outs),
        slots=slots + (_STREAM_SLOTS if draws else ()),
        constant_slots=constant_slots,
        written=effects.written,
        overwritten=call.operands_at(operator.written if lowering.overwrites else operator.outs),
        fresh=tuple(view for view in _new_views(effects.returns) if view is not None),
        returns=effects.returns,
        results=effects.results,
        promoted=effects.promoted,
        precision=matmul_precision(),
        draws=draws,
    )
    plan = OpPlan.of(signature, shipped.get(lowering, lowering.identity))

    def make() -> OpPlan:
        return replace(plan, has_checks=True) if (_try_out(call, plan) if has_checks is None else has_checks) else plan

    return _interned((plan.sized, plan.views) if lowering.serves_any_size else signature, make)


def _try_out(call: Call, plan: OpPlan) -> bool:
    """Return whether the plan has checks. Tracing is slow, so two plans of a pattern that agree speak for the rest."""
    pattern = plan.sized.pattern
    if (found := _tried.setdefault(pattern, [])) in ([False, False], [True, True]):
        return found[0]
    numbers = [_number_at(call, origin) for origin in call.slot_origins] + [0, 0] * bool(plan.draws)
    has_checks = tracing.try_out(plan, numbers)
    found += [has_checks] * (len(found) < 2 and not pattern.is_rigid)
    return has_checks


def _interned(key: Hashable, make: Callable[[], P]) -> P:
    return _plans.get(key) or _plans.setdefault(key, make())


def _plan_foreach(call: Call, lowering: Lowering, functional: Operator | None) -> Plan:
    operator = call.operator
    length = len(call.arguments[0])
    lists = {position for position, argument in enumerate(call.arguments) if isinstance(argument, list) and argument}
    if any(len(call.arguments[position]) != length for position in lists):
        raise RuntimeError(f"{operator.base}: the lists must have the same length, got {length} and another")
    operand_at = {origin: index for index, origin in enumerate(call.operand_origins)}
    slot_at = {origin: index for index, origin in enumerate(call.slot_origins)}
    plans: dict[Hashable, OpPlan] = {}
    elements, views = [], list[Any]()
    for place in range(length):
        arguments = [[a[place]] if position in lists else a for position, a in enumerate(call.arguments)]
        one = Call(operator, arguments, call.runtime, f"{call.key} {place}")
        plan = plans.get(one.template) or plans.setdefault(one.template, _plan_op(one, lowering, functional))
        operands = [operand_at[position, place if position in lists else None] for position, _ in one.operand_origins]
        slots = [slot_at[position, place if position in lists else None] for position, _ in one.slot_origins]
        elements.append(Element(plan, tuple(operands), tuple(slots)))
        views += leaves(plan.returns)
    returns = (tuple(views),) * len(operator.schema.returns)
    return _interned(tuple(elements), lambda: ForeachPlan.of(tuple(elements), returns))


def _fresh_views(returned: Any) -> View | tuple[Any, ...] | None:
    if isinstance(returned, list):
        return tuple(map(_fresh_views, returned))
    if returned is None:
        return None
    if not isinstance(returned, torch.Tensor) or returned.layout != torch.strided:
        raise Unsupported("it returns something other than dense tensors")
    return dense_like(returned)


def dense_like(tensor: torch.Tensor) -> View:
    """Return a new tensor's view, with this one's strides unless they overlap or leave gaps."""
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
    name = internals.get_fp32_precision_getter("mkldnn", "matmul")
    return {"tf32": lax.Precision.HIGH, "bf16": lax.Precision.DEFAULT}.get(name, lax.Precision.HIGHEST)
