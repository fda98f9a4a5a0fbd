"""How the host follows integers through ops, so that it can judge an index without asking the device.

A small upload keeps a copy on the host, its mirror. An op on small integer tensors that all have one also runs on
the mirrors, by torch's CPU kernel. Other integers may have a range. The device computes each result all the same, and
only a read of one number is answered from a mirror (`ops/scalars.py`). `_shim/csrc/derived.h` applies these rules.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_pjrt._ir.operators import Operator
from torch_pjrt._ir.plans import OpPlan, Plan
from torch_pjrt._ir.views import View
from torch_pjrt._record.probing.shape_rules import is_elementwise
from torch_pjrt._shim import native

UNKNOWN, MOVES, POSITIONS, DRAWS, SUM, DIFFERENCE, PRODUCT, CLAMP, REMAINDER, RUNNING_SUM = range(10)

# Each op's rule, and the arguments that the rule looks at. One that an overload lacks stands for no bound.
_RULES = {
    name: (rule, arguments.split())
    for names, rule, arguments in [
        ("flip roll repeat narrow_copy index index_select gather take", MOVES, "self"),
        ("cat stack _stack", MOVES, "tensors"),
        ("copy", MOVES, "src"),
        ("fill", MOVES, "value"),
        ("embedding", MOVES, "weight"),
        ("constant_pad_nd masked_fill index_fill", MOVES, "self value"),
        ("where", MOVES, "self other"),
        ("index_copy", MOVES, "self source"),
        ("argmax argmin max min topk sort kthvalue multinomial randperm", POSITIONS, ""),
        ("random", DRAWS, "from to"),
        ("add", SUM, "self other alpha"),
        ("sub", DIFFERENCE, "self other alpha"),
        ("rsub", DIFFERENCE, "other self alpha"),
        ("mul", PRODUCT, "self other"),
        ("clamp clamp_min clamp_max", CLAMP, "self min max"),
        ("maximum", CLAMP, "self other max"),
        ("minimum", CLAMP, "self min other"),
        ("remainder", REMAINDER, "self other"),
        ("cumsum", RUNNING_SUM, "self"),
    ]
    for name in names.split()
}
# With the elementwise ops and those that only move data: all whose cost is linear, and whose result has no ties.
_MIRRORED = frozenset(
    """
    _index_put_impl all amax amin any arange count_nonzero cumsum floor_divide index_put nonzero_static scatter
    scatter_add sum tril triu zero
    """.split()  # noqa: SIM905
)


class Derivation(NamedTuple):
    is_mirrored: bool = False
    rule: int = UNKNOWN
    sources: Sequence[int] = ()
    size: int = 0


def derivation_of(operator: Operator, plan: Plan, arguments: Sequence[Any]) -> Derivation:
    if not (isinstance(plan, OpPlan) and operator.namespace == "aten" and plan.output_bytes and plan.returns):
        return Derivation()
    operands = plan.views[: len(plan.views) - len(plan.output_bytes) + len(plan.written)]
    results = [*(operands[index] for index in plan.written), *plan.views[len(operands) :]]
    if not _is_whole_number(results[-1]):
        return Derivation()
    name, named = operator.base.removesuffix("_"), dict(zip(operator.argument_names, arguments))
    if any(entry is None or isinstance(entry, tuple) for entry in plan.returns):
        return Derivation()
    rule, sources = _RULES.get(name, (UNKNOWN, []))
    is_listed = rule == MOVES or name in _MIRRORED or (name in ("max", "min") and len(results) == 1)
    is_exact = not plan.draws and _may_be_mirrored([] if operator.base == "copy_" else operands, results)
    is_mirrored = is_exact and (is_listed or is_elementwise(operator))
    if results[-1].dtype == torch.bool or not _follows(rule, operator, named, results):
        return Derivation(is_mirrored)
    positions = [operator.argument_names.index(each) if each in named else -1 for each in sources]
    return Derivation(is_mirrored, rule, positions, _length(name, named) if rule in (POSITIONS, RUNNING_SUM) else 0)


def _is_whole_number(view: View) -> bool:
    return view.array_dtype.kind in "biu" and view.dtype != torch.uint64


def _may_be_mirrored(operands: Sequence[View], results: Sequence[View]) -> bool:
    """Only a cast takes floats, since the device may round anything else in its own way."""
    is_small = all(view.storage_nbytes <= native.MOST_MIRRORED * view.dtype.itemsize for view in results)
    return is_small and all(map(_is_whole_number, (*operands, *results)))


def _follows(rule: int, operator: Operator, named: dict[str, Any], results: Sequence[View]) -> bool:
    """Return whether this call of the op is one that its rule describes."""
    if operator.base in ("max", "min"):
        return len(results) == 2
    if operator.outs and rule not in (POSITIONS, DRAWS):  # it may have computed in a narrower dtype
        return False
    if rule in (CLAMP, REMAINDER):  # in a narrower dtype, a bound may wrap around
        return results[-1].dtype == torch.int64
    return rule != DRAWS or named.get("to") is not None


def _length(name: str, named: dict[str, Any]) -> int:
    """Return the length of the axis that the op works along."""
    if name == "randperm":
        return named["n"]
    x, dim = named["self"], -1 if name == "multinomial" else named["dim"]
    return x.numel() if dim is None or x.ndim == 0 else x.shape[dim]
