"""Plans an op by torch's own decomposition: the ops that it calls are captured once, and become its lowering."""

import threading
from collections.abc import Hashable
from typing import Any

import torch
from jax import Array
from torch._decomp import decomposition_table

from torch_pjrt._graph.arguments import Operand, leaves, map_leaves
from torch_pjrt._graph.operators import Operator
from torch_pjrt._graph.plans import Plan
from torch_pjrt._lowering.context import Context, Unsupported
from torch_pjrt._lowering.table import Lowering
from torch_pjrt._record import capture, planner, recorder
from torch_pjrt._record.calls import Call

_in_progress: set[Hashable] = set()


def has_decomposition(operator: Operator) -> bool:
    """Those that make views or change shapes cannot be captured."""
    is_plain = not operator.returns_view and torch.Tag.inplace_view not in operator.overload.tags
    return is_plain and operator.overload in decomposition_table


def plan_decomposed(call: Call, functional: Operator | None) -> Plan:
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


def _capture(operator: Operator, arguments: Any, device: int) -> capture.Segment:
    def is_on_device(value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.is_xla

    stand_ins = map_leaves(lambda value: capture.stand_in(value) if is_on_device(value) else value, arguments)
    args, kwargs = operator.keywords(stand_ins)

    def run() -> list[torch.Tensor | None]:
        returned = decomposition_table[operator.overload](*args, **kwargs)
        if returned is NotImplemented:
            raise NotImplementedError
        values = [returned] if len(operator.schema.returns) == 1 else list(returned or ())
        fresh = [value for value, position in zip(values, operator.returned_arguments) if position is None]
        return list(leaves([*(stand_ins[position] for position in operator.written), *fresh]))

    return capture.capture(run, [leaf for leaf in leaves(stand_ins) if is_on_device(leaf)], device)[0]
