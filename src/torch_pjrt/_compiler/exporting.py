"""Programs that leave the process: as StableHLO text, and as a `jax.export.Exported`."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import torch

from torch_pjrt._lowering import dtypes
from torch_pjrt._lowering.context import PASSED, Context
from torch_pjrt._lowering.portable import under_any_options
from torch_pjrt._private.internals import pytree
from torch_pjrt._record import capture, recorder
from torch_pjrt._runtime import client
from torch_pjrt._shim import native


def _bare_op() -> Context:
    return Context((), None, jax.lax.Precision.HIGHEST, None)


def stablehlo(*tensors: torch.Tensor) -> str:
    """Return the pending work that these tensors depend on, as StableHLO text. Nothing is run."""
    devices = {tensor.device if isinstance(tensor, torch.Tensor) else type(tensor).__name__ for tensor in tensors}
    if len(devices) != 1 or not getattr(tensors[0], "is_xla", False):
        raise ValueError(f"stablehlo takes tensors on one xla device, but got {sorted(map(str, devices))}.")
    with recorder.lock_of(tensors[0].device.index), client.numerics():
        segment = capture.pending_work(tensors)
        program = jax.jit(lambda inputs: replace(segment, constants=inputs)(_bare_op(), []))
        return program.lower(segment.constants).as_text()


def export(module: torch.nn.Module, args: Sequence[Any]) -> jax.export.Exported:
    """Trace `module(*args)` into a program that JAX can run without torch. Its weights become constants.

    The program takes an array for each tensor in `args`. Other arguments keep the values given here.
    """
    if not isinstance(module, torch.nn.Module) or isinstance(args, Mapping):
        raise TypeError(f"export takes a module and its positional arguments, but got {type(module)} and {type(args)}.")
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args)
    state = dict(itertools.chain(module.named_parameters(), module.named_buffers()))
    flat, structure = pytree.tree_flatten(args)
    examples = [leaf for leaf in flat if isinstance(leaf, torch.Tensor)]
    on_device = next((t.device for t in (*state.values(), *examples) if t.is_xla), None)
    device = on_device or torch.device("xla", native.checked_index(-1))
    state = {name: tensor.detach().to(device, copy=True) for name, tensor in state.items()}
    inputs = [torch.empty(example.shape, dtype=example.dtype, device=device) for example in examples]
    recorder.sync("a module is being exported", wait=True)
    outputs: list[Any] = []

    @torch.no_grad()
    def run() -> list[torch.Tensor]:
        given = iter(inputs)
        arguments = pytree.tree_unflatten([next(given) if isinstance(a, torch.Tensor) else a for a in flat], structure)
        results, tree = jax.tree.flatten(_plain(torch.func.functional_call(module, state, arguments)))
        outputs.append(tree)
        return [result.to(device) for result in results]

    try:
        segment, _ = capture.capture(run, inputs, device.index)
    except recorder.CutInCapture as error:
        raise RuntimeError(f"Cannot export {type(module).__name__}: {error}") from error
    if segment.draws:
        raise RuntimeError(f"Cannot export {type(module).__name__}: it draws random numbers. Is it in eval() mode?")

    def exported(*arrays: jax.Array) -> Any:
        op = _bare_op()
        results: list[Any] = segment(op, arrays)
        for code in op.codes:  # an exported program cannot raise
            results = [jnp.where(code == PASSED, r, jnp.nan) if dtypes.is_inexact(r.dtype) else r for r in results]
        return jax.tree.unflatten(outputs[0], results)

    with client.numerics():
        specs = [jax.ShapeDtypeStruct(tensor.shape, dtypes.to_numpy(tensor.dtype)) for tensor in inputs]
        return jax.export.export(jax.jit(under_any_options(exported)))(*specs)


def _plain(value: Any) -> Any:
    """Return the value in containers that JAX can store."""
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if value is not None and not isinstance(value, torch.Tensor):
        raise TypeError(f"An exported module must return tensors, in tuples or dicts, not {type(value).__name__}.")
    return value
