"""Plans an op that is written in terms of other ops: they are captured once, and become its lowering."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from jax import Array

from torch_pjrt._lowering.context import Op, Unsupported
from torch_pjrt._lowering.table import Lowering, decompositions
from torch_pjrt._trace import capture, planner, recorder
from torch_pjrt._trace.calls import Call, Operand, leaves, map_leaves
from torch_pjrt._trace.operators import Operator

_in_progress: set[Hashable] = set()


def plan_decomposed(call: Call, functional: Operator | None) -> planner.Planned:
    operator = functional or call.operator
    planner.check_call(call)
    count = len(operator.arguments)
    identity = (operator, call.template[:count])
    with recorder.lock:
        if identity in _in_progress:
            raise Unsupported("its decomposition calls it")
        _in_progress.add(identity)
        try:
            segment = _capture(operator, call.arguments[:count], call.device)
        except recorder.CutInCapture as error:
            raise Unsupported("its decomposition needs the host") from error
        finally:
            _in_progress.remove(identity)
    is_operand = [isinstance(leaf, Operand) for leaf in leaves(call.template[:count])]

    def lower(op: Op, *arguments: Any) -> list[Array | None]:
        return segment(op, [leaf for leaf, wanted in zip(leaves(arguments), is_operand) if wanted])

    return planner.plan_call(call, Lowering(lower, draws=segment.draws), functional)


def _capture(operator: Operator, arguments: Any, device: int) -> capture.Segment:
    def is_on_device(value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.is_xla

    stand_ins = map_leaves(lambda value: capture.stand_in(value) if is_on_device(value) else value, arguments)
    args, kwargs = operator.keywords(stand_ins)

    def run() -> list[torch.Tensor | None]:
        returned = _function_for(operator)(*args, **kwargs)
        if returned is NotImplemented:
            raise Unsupported("its decomposition does not serve these arguments")
        values = [returned] if len(operator.schema.returns) == 1 else list(returned or ())
        fresh = [value for value, position in zip(values, operator.returned_arguments) if position is None]
        return list(leaves([*(stand_ins[position] for position in operator.written), *fresh]))

    return capture.capture(run, [leaf for leaf in leaves(stand_ins) if is_on_device(leaf)], device)[0]


@functools.cache
def _function_for(operator: Operator) -> Callable[..., Any]:
    from torch._decomp import decomposition_table

    function = decompositions[operator.short_name] or decomposition_table.get(operator.overload)
    return function or (lambda *args, **kwargs: NotImplemented)
