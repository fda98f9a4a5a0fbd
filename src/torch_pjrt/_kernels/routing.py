"""Puts an op's active overrides in front of its kernel in torch's dispatcher, and takes them away again."""

import contextlib
import functools
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from torch_pjrt._device import composites, dispatch
from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._ir import operators
from torch_pjrt._ir.operators import Operator
from torch_pjrt._kernels.results import Results
from torch_pjrt._private import internals
from torch_pjrt._shim import native

BACKEND_KEYS = ("XLA", "CPU", "CUDA", "HPU", "IPU", "MPS", "MTIA", "XPU", "PrivateUse1")


class Override(Protocol):
    """What routing needs to know of one."""

    @property
    def dsl_name(self) -> str: ...
    @property
    def override_fn(self) -> Callable[..., Any]: ...
    @property
    def cond(self) -> Callable[..., Any] | None: ...
    @property
    def unconditional_override(self) -> bool: ...


_routers: dict[tuple[str, str], "_Router"] = {}


def route(op_symbol: str, dispatch_key: str, chain: Sequence[Override]) -> None:
    """Have these overrides tried in order. With none, the dispatcher is as it was."""
    if dispatch_key == "XLA" and not native.device_count():
        return  # the device's own kernels come when it starts, and then the registry calls again
    router = _routers.get((op_symbol, dispatch_key))
    if list(chain) == (router.chain if router else []):
        return
    if router is None:
        operator = operators.find(op_symbol)
        assert operator is not None
        router = _routers[op_symbol, dispatch_key] = _Router(operator, dispatch_key)
    router.chain = list(chain)
    if not chain:
        _routers.pop((op_symbol, dispatch_key)).library._destroy()
        if dispatch_key == "XLA":
            composites.restore(router.operator.overload)
    router.operator.overload._dispatch_cache.clear()
    if router.is_composite and "torch._dynamo" in sys.modules:
        internals.reset_code_caches()  # a composite op's kernel is traced into the graphs that use it
    elif dispatch_key == "XLA" and not router.is_composite:
        (dispatch.overridden.add if chain else dispatch.overridden.discard)(op_symbol)


class _Position(threading.local):
    next = 0  # the first override that a call on this thread may reach


class _Router:
    def __init__(self, operator: Operator, dispatch_key: str) -> None:
        self.operator, self.chain, self.position = operator, list[Override](), _Position()
        # Such an op has no derivative of its own, so its kernel has to run where autograd sees what it calls.
        self.is_composite = operator.has_kernel("CompositeImplicitAutograd") and (
            operator.has_kernel(f"Autograd{dispatch_key}")
            or not (operator.has_kernel(dispatch_key) or operator.has_kernel("CompositeExplicitAutograd"))
        )
        self.results = Results(operator, self.is_composite)
        keys = [dispatch_key, f"Autograd{dispatch_key}"] if self.is_composite else [dispatch_key]
        built_ins = [_built_in(operator, key) for key in keys]
        self.library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Warning only once for all operators")
            for key, built_in in zip(keys, built_ins):
                self.library.impl(operator.overload, self._kernel(built_in), key, with_keyset=True, allow_override=True)

    def _kernel(self, built_in: Callable[..., Any]) -> Callable[..., Any]:
        @hidden_from_dynamo
        def kernel(keys: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
            chain, first = self.chain, self.position.next
            try:
                # What the device does for an op, on whichever kernels, must not depend on other ops' overrides.
                for index in range(len(chain) if native.is_serving() else first, len(chain)):
                    self.position.next = index + 1
                    result = self._try(chain[index], args, kwargs)
                    if result is not NotImplemented:
                        return result
                # A number that stood for a tensor has reached Python as a number again.
                return native.with_numbers_as_tensors(functools.partial(built_in, keys, *args, **kwargs))
            finally:
                self.position.next = first

        return kernel

    def _try(self, node: Override, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not (node.unconditional_override or node.cond is None or node.cond(*args, **kwargs)):
            return NotImplemented
        with contextlib.nullcontext() if self.is_composite else internals.DisableAutocast():
            result = node.override_fn(*args, **kwargs)
        culprit = f"The {node.dsl_name!r} override of {self.operator.name}"
        if result is not NotImplemented:
            return self.results.checked(result, args, kwargs, culprit)
        if node.unconditional_override:
            raise RuntimeError(f"{culprit} is unconditional, but returned NotImplemented.")
        return result


def _built_in(operator: Operator, key: str) -> Callable[..., Any]:
    def missing(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"Every override of {operator.name} declined, and it has no kernel for {key}.")

    if key.endswith("XLA") and (ours := composites.kernels.get(operator.overload)):
        return lambda _keys, /, *args, **kwargs: ours(*args, **kwargs)
    try:
        return torch.library.get_kernel(operator.overload, key).call_boxed
    except RuntimeError:
        return missing
