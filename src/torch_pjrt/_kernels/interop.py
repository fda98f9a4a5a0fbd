"""`to_jax` and `from_jax`: one buffer seen from both sides."""

from typing import Any

import jax
import torch

from torch_pjrt._device import arrays
from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._runtime import client
from torch_pjrt._shim import native


@hidden_from_dynamo
def to_jax(tensors: Any) -> Any:
    """Return an xla tensor's present value as a JAX array, or a pytree of them. Later writes to the tensor do not show.

    A contiguous tensor that fills its storage is not copied. No gradient passes.
    """
    with jax.core.eval_context():
        return jax.tree.map(_to_array, tensors)


@hidden_from_dynamo
def from_jax(values: Any) -> Any:
    """Return a JAX array as an xla tensor, or a pytree of them, without a copy.

    Writes to the tensor leave the array alone.
    """
    return jax.tree.map(_to_tensor, values)


def _to_array(tensor: Any) -> jax.Array:
    if not (isinstance(tensor, torch.Tensor) and tensor.is_xla):
        found = f"a tensor on {tensor.device}" if isinstance(tensor, torch.Tensor) else type(tensor).__name__
        raise TypeError(f"to_jax takes tensors on the xla device, but got {found}.")
    return arrays.to_array(tensor, "to_jax() was called")


def _to_tensor(array: Any) -> torch.Tensor:
    if isinstance(array, jax.core.Tracer):
        raise TypeError("A JAX tracer has no value to give a tensor. Under jit, grad or vmap, use call_torch.")
    if not isinstance(array, jax.Array):
        raise TypeError(f"from_jax takes JAX arrays, but got {type(array).__name__}.")
    index = native.checked_index(-1)
    holders = list(array.devices())  # raises if the array was deleted
    if len(holders) == 1 and holders[0] in client.devices():
        index = client.devices().index(holders[0])
    if array.sharding != client.sharding_of(index):
        array = client.put(array, client.sharding_of(index))
    return arrays.from_array(array, index)
