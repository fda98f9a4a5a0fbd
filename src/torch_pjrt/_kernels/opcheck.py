"""Lets torch.library.opcheck test autograd's registration on xla tensors, which torch limits to its own devices."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_pjrt._private import internals, patches
from torch_pjrt._private.internals import pytree

_AUTOGRAD_KEYS = ("AutogradXLA", "Autograd", "CompositeImplicitAutograd")


def install() -> None:
    patches.apply("torch.testing._internal.optests.generate_tests:autograd_registration_check", _check_registration)


def _check_registration(original: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    given = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if not any(tensor.is_xla for tensor in given):
        return original(op, args, kwargs)
    if any(internals.dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in _AUTOGRAD_KEYS):
        return
    # With no kernel at an autograd key and no fallback, only a backend kernel can have recorded a gradient.
    with internals.set_autograd_fallback_mode("nothing"):
        results = [leaf for leaf in pytree.tree_leaves(op(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]
    if any(result.requires_grad and all(result is not tensor for tensor in given) for result in results):
        raise AssertionError(
            f"{op.name()}: a result requires grad, but the op does not have an autograd kernel. Its gradient is "
            f"recorded by a backend kernel, which belongs at one of these keys: {', '.join(_AUTOGRAD_KEYS)}."
        )
