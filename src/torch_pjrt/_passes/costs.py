"""Estimates a graph's time as a function of its variables. The unit is the time to read or write one element."""

from collections import Counter
from collections.abc import Sequence

import torch

from torch_pjrt._graph import outlines
from torch_pjrt._graph.formulas import Formula, Shape
from torch_pjrt._graph.plans import OpPlan
from torch_pjrt._passes.fitting import Fit

_PRODUCTS_LIKE_AN_ELEMENT = 32


class Cost:
    def __init__(self, fit: Fit, products_skip_padding: bool = False) -> None:
        """If they do, such a product takes as long at any bounds as it does at the example's sizes."""
        terms: Counter[tuple[int, ...]] = Counter()
        for (plan, sizes), count in Counter(zip(fit.example.plans, fit.sizes)).items():
            if not (sizes and isinstance(plan, OpPlan)):
                terms[()] += count * plan.work
                continue
            shapes = [numbers[: len(view.sizes)] for view, numbers in outlines.by_view(plan, sizes)]
            products = Formula.product(_products(plan, shapes))
            if products_skip_padding and _has_one_padded_axis(plan, shapes):
                multiplications = products.at([seen[-1] for seen in fit.seen])
                terms[()] += count * (plan.work + multiplications // _PRODUCTS_LIKE_AN_ELEMENT)
                continue
            for elements in map(Formula.product, shapes):
                terms[elements.variables] += count * elements.factor
            terms[products.variables] += count * products.factor // _PRODUCTS_LIKE_AN_ELEMENT
        self._terms = [Formula(factor, variables) for variables, factor in terms.items()]

    def at(self, values: Sequence[int]) -> int:
        return sum([term.at(values) for term in self._terms])


def _has_one_padded_axis(plan: OpPlan, shapes: Sequence[Shape]) -> bool:
    """For a product of float32 matrices, whose columns are steady."""
    operator, count = plan.signature.operator, len(plan.operands)
    if operator.base not in ("mm", "addmm") or operator.outs or plan.operands[0].view.dtype != torch.float32:
        return False
    (rows, inner), (_, columns) = shapes[count - 2 : count]
    return not (columns.variables or (rows.variables and inner.variables))


def _products(plan: OpPlan, shapes: Sequence[Shape]) -> Shape:
    """The factors of how many multiplications it makes."""
    name, operands = plan.signature.operator.base, shapes[: len(plan.operands)]
    if name in ("mm", "addmm", "bmm", "baddbmm") and not plan.signature.operator.outs:
        return (*operands[-2], operands[-1][-1])
    if name == "convolution":
        return (*shapes[-1], *operands[1][1:])
    if name == "convolution_backward":
        return (Formula(2), *operands[0], *operands[2][1:])
    if "attention" in plan.name and len(operands) >= 3 and len(operands[2]) > 1:
        return (Formula(2), *operands[0], operands[2][-2])
    return (Formula(0),)
