"""A JAX function, traced for one signature, as a differentiable node on the tape."""

import functools
import hashlib
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.extend.core import jaxpr_as_fun

from torch_pjrt._cache import Cache
from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._device.functions import ArrayFunction
from torch_pjrt._kernels.scopes import call_in_scope
from torch_pjrt._lowering import dtypes
from torch_pjrt._lowering.table import Lowering
from torch_pjrt._record import planner
from torch_pjrt._runtime import executables
from torch_pjrt._shim import native

MOST_FUNCTIONS = 256
_tokens = itertools.count()
_by_token: weakref.WeakValueDictionary[int, "Traced"] = weakref.WeakValueDictionary()
_in_graphs: set["Traced"] = set()  # a compiled graph holds only their tokens
_by_program = Cache[str, ArrayFunction](MOST_FUNCTIONS)


class Traced:
    """`function` takes arrays like `specs`, and returns any pytree of arrays. Its Python code runs only here."""

    def __init__(self, function: Callable[..., Any], specs: Sequence[Any], x64: bool, name: str) -> None:
        self.specs, self.x64, self.name = list(specs), x64, name
        self.scope = functools.partial(jax.enable_x64, x64)
        with self.scope():
            self.jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*specs)
        if any(isinstance(constant, jax.core.Tracer) for constant in self.jaxpr.consts):
            raise TypeError(f"{name} closes over a JAX tracer. Pass that value through call_torch as an argument.")
        self.results, self.structure = jax.tree.flatten(shapes)
        self.layouts = [(result.shape, dtypes.to_torch(result.dtype)) for result in self.results]
        self.evaluate = jaxpr_as_fun(self.jaxpr)
        self.token = next(_tokens)
        _by_token[self.token] = self

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Return the flat results, with JAX's derivative as their gradient."""
        return _Differentiable.apply(self, *tensors)

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return the flat results, for real tensors and below autograd. CPU tensors visit the device."""
        home = _device_for(tensors, self.name)
        device = home if home.type == "xla" else torch.device("xla", native.checked_index(-1))
        results = self._node([tensor.to(device) for tensor in tensors] or [torch.empty(0, device=device)])
        return [result.to(home) for result in results]

    def blanks(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        device = _device_for(tensors, self.name)
        return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self.layouts]

    def gradients(self, tensors: Sequence[torch.Tensor], grads: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
        """Return a gradient for each of `tensors`, given one for each flat result."""
        given = [grad for grad, result in zip(grads, self.results) if dtypes.is_inexact(result.dtype)]
        found = iter(self._pullback([*tensors, *given]))
        return [next(found).to(t.device) if dtypes.is_inexact(s.dtype) else None for t, s in zip(tensors, self.specs)]

    @functools.cached_property
    def _pullback(self) -> "Traced":
        """It computes the function again. Within one program XLA merges that with the forward pass."""
        count = len(self.specs)

        def inexact(arrays: Sequence[Any]) -> list[Any]:
            return [array for array in arrays if dtypes.is_inexact(array.dtype)]

        def pullback(*arrays: jax.Array) -> list[jax.Array]:
            def forward(*varied: jax.Array) -> list[jax.Array]:
                remaining = iter(varied)
                return inexact(
                    self.evaluate(*(next(remaining) if dtypes.is_inexact(a.dtype) else a for a in arrays[:count]))
                )

            # For complex numbers, torch's gradient is the conjugate of JAX's.
            _, pull = jax.vjp(forward, *inexact(arrays[:count]))
            return [jnp.conj(grad) for grad in pull([jnp.conj(grad) for grad in arrays[count:]])]

        specs = [*self.specs, *(jax.ShapeDtypeStruct(result.shape, result.dtype) for result in inexact(self.results))]
        try:
            return Traced(pullback, specs, self.x64, f"the gradient of {self.name}")
        except Exception as error:
            is_pallas = "pallas_call" in str(self.jaxpr)
            cause = "A Pallas kernel has no derivative of its own" if is_pallas else str(error)
            raise RuntimeError(
                f"JAX cannot differentiate {self.name}. Give jax_op a backward= function, or use jax.custom_vjp. "
                f"{cause}"
            ) from error

    @functools.cached_property
    def _node(self) -> ArrayFunction:
        """Equal programs share a node, so that a lambda that is made anew in each step is compiled once."""
        evaluate, scope, count = self.evaluate, self.scope, len(self.specs)
        with scope():
            lowered = jax.jit(lambda *arrays: evaluate(*arrays), keep_unused=True).lower(*self.specs)
        text = lowered.as_text()
        main = lowered.compiler_ir().body.operations[0]  # type: ignore[union-attr]
        # Otherwise it depends on Python objects, or on constants that its text does not show.
        is_all_in_text = not executables.calls_python(text) and len(main.arguments) == count
        identity = hashlib.sha256(f"{self.name} {text}".encode()).hexdigest() if is_all_in_text else None
        lowering = Lowering(
            lambda op, _, arrays, __: call_in_scope(evaluate, scope, arrays[:count]),
            draws=0,
            label=self.name,
            identity=identity,
            serves_any_size=False,
        )
        views = [planner.dense_like(torch.empty(shape, dtype=dtype, device="meta")) for shape, dtype in self.layouts]
        node = ArrayFunction(lambda *_: (lowering, views))
        return node if identity is None else _by_program.find(identity) or _by_program.put(identity, node)


def _device_for(tensors: Sequence[torch.Tensor], name: str) -> torch.device:
    devices = {tensor.device for tensor in tensors if tensor.ndim or tensor.device.type != "cpu"}
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"{name}: Expected all tensors to be on the same device, but found {found}.")
    if devices or tensors:
        return devices.pop() if devices else tensors[0].device
    return torch.device("xla", native.checked_index(-1))


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(traced: Traced, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(torch.ops.torch_pjrt.call_jax.default(traced.token, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.traced = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.traced.gradients(ctx.saved_tensors, grads)

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], traced: Traced, *tensors: torch.Tensor) -> Any:
        specs = [spec_of(tensor) for tensor in tensors]
        results = Traced(jax.vmap(traced.evaluate, axes[1:]), specs, traced.x64, traced.name)(tensors)
        return results, (0,) * len(results)


def spec_of(tensor: torch.Tensor) -> jax.ShapeDtypeStruct:
    """A symbolic size becomes a guard: XLA compiles for each shape anyway."""
    return jax.ShapeDtypeStruct(tuple(map(int, tensor.shape)), dtypes.to_numpy(tensor.dtype))


@hidden_from_dynamo
def _run(token: int, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return _by_token[token].run(tensors)


def _fake(token: int, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    _in_graphs.add(_by_token[token])
    return _by_token[token].blanks(tensors)


# An op, so that the call can appear in a graph that torch traces.
_library = torch.library.Library("torch_pjrt", "FRAGMENT")
_library.define("call_jax(int function, Tensor[] tensors) -> Tensor[]")
_library.impl("call_jax", _run, "CompositeExplicitAutograd")
_library.impl("call_jax", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("torch_pjrt::call_jax", _fake, lib=_library)
