"""Which ops torch's CPU kernels can run in XLA's place."""

from torch_pjrt._ir.plans import Fence, ForeachPlan, OpPlan, Plan


def is_replayable(plan: Plan) -> bool:
    if isinstance(plan, ForeachPlan | Fence):
        return True
    return (
        isinstance(plan, OpPlan)
        and plan.signature.operator.namespace in ("aten", "pjrt")
        and (not plan.draws or _is_fill(plan))
    )


def _is_fill(plan: OpPlan) -> bool:
    """Return whether the plan's nth random number is the same for any shape, so that one program serves many."""
    return (
        plan.signature.lowering.overwrites and len(plan.operands) == 1 and plan.operands[0].view.array_dtype.kind != "c"
    )
