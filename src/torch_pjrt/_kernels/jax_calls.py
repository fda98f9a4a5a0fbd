"""`call_jax`: a JAX function applied to tensors."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import torch

from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._kernels.interop import from_jax
from torch_pjrt._kernels.traced import MOST_FUNCTIONS, Traced, spec_of
from torch_pjrt._runtime import client
from torch_pjrt._shim import native


@hidden_from_dynamo
def call_jax(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a JAX function on pytrees of tensors. It joins the pending program, and autograd uses JAX's derivative.

    Tensors and arrays reach `fn` as JAX arrays, and any other argument as a constant. As with
    `jax.jit`, the Python code of `fn` runs once for each signature.
    """
    traced, tensors = trace(fn, args, kwargs)
    return jax.tree.unflatten(traced.structure, traced(tensors))


# What torch.compiler.disable sets, which would import Dynamo.
vars(call_jax).update(_torchdynamo_disable=True, _torchdynamo_disable_msg="use torch_pjrt.jax_op in a full graph")


@dataclass(frozen=True)
class _Array:
    spec: jax.ShapeDtypeStruct
    key_type: Any = None  # a random key travels as its bits


@dataclass(frozen=True)
class _Static:
    key: object
    value: Any = field(compare=False)

    @classmethod
    def of(cls, value: Any) -> "_Static":
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            value = torch.fx.experimental.symbolic_shapes.guard_scalar(value)
        if isinstance(value, float | complex):  # 0.0 is not -0.0, and NaN is NaN
            return cls((type(value), repr(value)), value)
        try:
            hash(value)
        except TypeError:  # it may have changed since the last call
            return cls(object(), value)
        return cls((type(value), value), value)


def trace(
    fn: Callable[..., Any], args: Any, kwargs: Any, name: str | None = None, x64: bool = False
) -> tuple[Traced, list[torch.Tensor]]:
    """Return the function for this call's signature, and the tensors that it takes."""
    if not callable(fn):
        raise TypeError(f"call_jax takes a function first, but got {type(fn).__name__}.")
    leaves, structure = jax.tree.flatten((args, kwargs))
    device = next((leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_xla), None)
    tensors, template = [], list[_Array | _Static]()
    for leaf in leaves:
        key_type = None
        if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            key_type, leaf = jax.random.key_impl(leaf), jax.random.key_data(leaf)
        if isinstance(leaf, np.ndarray):
            leaf = leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype))
            leaf = client.put(leaf, client.sharding_of(native.checked_index(-1)))
        if isinstance(leaf, jax.Array):
            leaf = from_jax(leaf).to(device)
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
        template.append(_Array(spec_of(leaf), key_type) if isinstance(leaf, torch.Tensor) else _Static.of(leaf))
    # Without 64-bit types, JAX would truncate such a tensor in silence.
    x64 = x64 or jax.enable_x64.value or any(tensor.dtype in _WIDE for tensor in tensors)
    name = name or getattr(fn, "__name__", type(fn).__name__)
    return _trace(_Static.of(fn), structure, tuple(template), x64, name), tensors


_WIDE = (torch.int64, torch.uint64, torch.float64, torch.complex128)


@functools.lru_cache(MOST_FUNCTIONS)
def _trace(fn: _Static, structure: Any, template: tuple[_Array | _Static, ...], x64: bool, name: str) -> Traced:
    def flat(*arrays: jax.Array) -> Any:
        remaining = iter(arrays)

        def fill(entry: _Array | _Static) -> Any:
            if isinstance(entry, _Static):
                return entry.value
            array = next(remaining)
            return array if entry.key_type is None else jax.random.wrap_key_data(array, impl=entry.key_type)

        args, kwargs = jax.tree.unflatten(structure, map(fill, template))
        return fn.value(*args, **kwargs)

    return Traced(flat, [entry.spec for entry in template if isinstance(entry, _Array)], x64, name)
