"""Records a function of arrays as one node, through the same fast path as any op."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_pjrt._ir.operators import Operator
from torch_pjrt._ir.plans import Plan
from torch_pjrt._ir.views import View
from torch_pjrt._lowering.table import Lowering
from torch_pjrt._private import internals
from torch_pjrt._record import planner
from torch_pjrt._record.calls import Call

_library = torch.library.Library("torch_pjrt", "DEF")
_library.define("apply(int function, Tensor[] tensors, Scalar[] numbers) -> Tensor[]")
_library.impl("apply", torch.library.fallthrough_kernel, "Autograd")
APPLY = Operator(internals.get_schema("torch_pjrt::apply", ""))
RUNTIME = frozenset([1, 2])

Prepare = Callable[[list[torch.Tensor], list[Any]], tuple[Lowering, Sequence[View]]]
_tokens = itertools.count()  # never reused, so that no plan outlives its function's meaning
_functions: weakref.WeakValueDictionary[int, "ArrayFunction"] = weakref.WeakValueDictionary()


class ArrayFunction:
    """`prepare(tensors, numbers)` runs once for each signature, and gives a lowering and its results' layouts.

    The lowering is called as `function(op, token, arrays, numbers)`. Numbers and 0-d CPU tensors
    reach it as 0-d arrays, so that their values can change. Autograd does not see the call.
    """

    def __init__(self, prepare: Prepare, written: Sequence[int] = ()) -> None:
        """`written` are the tensors that it changes, whose new values the lowering returns first."""
        self.prepare, self.written, self._token = prepare, tuple(written), next(_tokens)
        _functions[self._token] = self

    def __call__(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Any] = ()) -> list[torch.Tensor]:
        """At least one of `tensors` must be on the device. An empty one will do."""
        return APPLY([self._token, tensors, numbers])[0]


def plan(call: Call) -> Plan:
    token, tensors, numbers = call.arguments
    function = _functions[token]
    return planner.plan_function(call, *function.prepare(tensors, numbers), function.written)
