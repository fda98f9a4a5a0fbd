"""Replace the kernel of any ATen op with your own. See docs/kernels.md."""

from torch_pjrt._kernels.pallas import shipped as _shipped
from torch_pjrt._kernels.registry import (
    deregister_op_overrides,
    disabled,
    get_dsl_operations,
    print_overrides,
    reenable_op_overrides,
    register_op_override,
    reorder_graphs_from_user_function,
)

__all__ = [
    "deregister_op_overrides",
    "disabled",
    "get_dsl_operations",
    "print_overrides",
    "reenable_op_overrides",
    "register_op_override",
    "reorder_graphs_from_user_function",
]

_shipped.register()
