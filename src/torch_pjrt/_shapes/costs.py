"""A graph's work, as a function of its variables."""

from collections import Counter
from collections.abc import Sequence

import torch

from torch_pjrt._ir import cost
from torch_pjrt._ir.plans import OpPlan, Plan
from torch_pjrt._shapes.formulas import Formula, Shape


def terms_of_work(plans: Sequence[Plan], sizes: Sequence[Shape], products_skip_padding: bool) -> list[Formula]:
    """Return formulas whose sum is the work. A product that skips its padding takes as long at any bounds."""
    terms: Counter[tuple[int, ...]] = Counter()
    for (plan, own), count in Counter(zip(plans, sizes)).items():
        if not (own and isinstance(plan, OpPlan)):
            terms[()] += count * plan.work
            continue
        shapes = [numbers[: len(view.sizes)] for view, numbers in plan.by_view(own)]
        if products_skip_padding and _has_one_padded_axis(plan, shapes):
            terms[()] += count * plan.work
            continue
        for elements in map(Formula.product, shapes):
            terms[elements.variables] += count * elements.factor
        times, factors = cost.multiplications(plan.signature, shapes)
        product = Formula.product(factors)
        terms[product.variables] += count * times * product.factor // cost.MULTIPLICATIONS_LIKE_AN_ELEMENT
    return [Formula(factor, variables) for variables, factor in terms.items()]


def _has_one_padded_axis(plan: OpPlan, shapes: Sequence[Shape]) -> bool:
    """Return whether it is a product of float32 matrices, with steady columns and one padded axis."""
    operator, count = plan.signature.operator, len(plan.operands)
    if operator.base not in ("mm", "addmm") or operator.outs or plan.operands[0].view.dtype != torch.float32:
        return False
    (rows, inner), (_, columns) = shapes[count - 2 : count]
    return not (columns.variables or (rows.variables and inner.variables))
