"""Serves an op by torch's own decomposition: the ops that it calls are captured once, and become its lowering.

A capture serves one shape. So once the op's sizes have kept a graph from being padded, its ops are recorded instead.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from jax import Array

from torch_pjrt._execute.state import state_of
from torch_pjrt._ir.arguments import Operand, leaves, map_leaves
from torch_pjrt._ir.operators import Operator
from torch_pjrt._ir.plans import Plan
from torch_pjrt._ir.views import View
from torch_pjrt._lowering.context import Context, Unsupported
from torch_pjrt._lowering.table import Lowering
from torch_pjrt._private import internals
from torch_pjrt._record import capture, planner, recorder
from torch_pjrt._record.calls import Call, device_of

_in_progress: set[Hashable] = set()


def has_decomposition(operator: Operator) -> bool:
    """Return whether the op has one that can be captured. One that makes views or changes shapes cannot be."""
    is_plain = not operator.returns_view and torch.Tag.inplace_view not in operator.overload.tags
    return is_plain and operator.overload in internals.decomposition_table


def serve(call: Call, functional: Operator | None) -> Plan | Callable[[list[Any]], list[Any]]:
    plan = _plan(call, functional)  # in either case, this shows that the decomposition serves the call
    is_resized = plan.name in state_of(call.device).history.resized_ops
    if is_resized and not plan.draws:  # its ops would draw other numbers than the capture does
        return functools.partial(_record_its_ops, call.operator, functional, plan.returns)
    return plan


def _record_its_ops(operator: Operator, functional: Operator | None, returns: Any, arguments: list[Any]) -> list[Any]:
    device = torch.device("xla", device_of(arguments))
    results = iter(_results(functional or operator, arguments[: len((functional or operator).arguments)]))
    for target, result in zip(leaves([arguments[position] for position in operator.written]), results):
        if target is not result:
            target.copy_(result)

    def returned(entry: Any) -> Any:
        if type(entry) is int:
            return arguments[entry]
        result = next(results)
        if not isinstance(entry, View):
            return None
        return torch.empty_strided(entry.sizes, entry.strides, dtype=entry.dtype, device=device).copy_(result)

    return [list(map(returned, entry)) if type(entry) is tuple else returned(entry) for entry in returns]


def _plan(call: Call, functional: Operator | None) -> Plan:
    operator = functional or call.operator
    planner.check_call(call)
    count = len(operator.arguments)
    attempt = (threading.get_ident(), operator, call.template[:count])
    if attempt in _in_progress:
        raise Unsupported("its decomposition calls it")
    _in_progress.add(attempt)
    try:
        segment = _capture(operator, call.arguments[:count], call.device)
    except recorder.CutInCapture as error:
        raise Unsupported("its decomposition needs the host") from error
    except Exception as error:  # the CPU has accepted the call, so the fault is the decomposition's
        raise Unsupported(f"its decomposition does not serve these arguments ({error})") from error
    finally:
        _in_progress.remove(attempt)
    is_operand = [isinstance(leaf, Operand) for leaf in leaves(call.template[:count])]

    def lower(op: Context, *arguments: Any) -> list[Array | None]:
        results = segment(op, [leaf for leaf, wanted in zip(leaves(arguments), is_operand) if wanted])
        found = [None if result is None else (result.shape, result.dtype) for result in results]
        if len(found) != len(op.results) or any(spec not in (None, each) for spec, each in zip(op.results, found)):
            raise Unsupported("its decomposition gives other shapes or dtypes than the CPU")
        return results

    lowering = Lowering(lower, draws=segment.draws, identity=segment.identity, serves_any_size=False)
    return planner.plan_call(call, lowering, functional)


def _is_on_device(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_xla


def _capture(operator: Operator, arguments: Any, device: int) -> capture.Segment:
    stand_ins = map_leaves(lambda value: capture.stand_in(value) if _is_on_device(value) else value, arguments)
    inputs = list(filter(_is_on_device, leaves(stand_ins)))
    has_own_indices = all(x.is_floating_point() or x.is_complex() for x in inputs)  # so none is the user's
    return capture.capture(functools.partial(_results, operator, stand_ins), inputs, device, has_own_indices)[0]


def _results(operator: Operator, arguments: Sequence[Any]) -> list[Any]:
    """Return the tensors that it wrote, and then its new ones."""
    args, kwargs = operator.keywords(arguments)
    returned = internals.decomposition_table[operator.overload](*args, **kwargs)
    if returned is NotImplemented:
        raise NotImplementedError
    values = [returned] if len(operator.schema.returns) == 1 else list(returned or ())
    fresh = [value for value, position in zip(values, operator.returned_arguments) if position is None]
    return list(leaves([*(arguments[position] for position in operator.written), *fresh]))
