"""`jax_op`: a JAX function as a torch.library op."""

import inspect
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from torch_pjrt._kernels.jax_calls import trace
from torch_pjrt._lowering import dtypes

Function = Callable[..., Any]


def jax_op(name: str, *, backward: Function | None = None) -> Callable[[Function], Any]:
    """Turn an annotated JAX or Pallas function into the torch.library op `name`, such as "mine::mul_add".

    The gradient is JAX's, unless `backward` is given: a JAX function `backward(grad, *args)` that
    returns a gradient, or None, for each array argument. With a keyword-only parameter `output`,
    it also gets the function's result.
    """
    if not isinstance(name, str) or name.count("::") != 1:
        raise ValueError(f'jax_op takes a name such as "namespace::name", but got {name!r}.')
    if backward is not None and not callable(backward):
        raise TypeError(f"backward must be a function, but is {type(backward).__name__}.")
    return lambda function: _Definition(name, function, backward).op


class _Definition:
    def __init__(self, name: str, function: Function, backward: Function | None) -> None:
        if not callable(function):
            raise TypeError(f"jax_op({name!r}) decorates a function, but got {type(function).__name__}.")
        self.name, self.function, self.backward = name, function, backward
        self.wants_output = backward is not None and "output" in inspect.getfullargspec(backward).kwonlyargs
        self.op = torch.library.custom_op(name, self._kernel, mutates_args=(), schema=_schema_of(function))
        self.op.register_fake(self._fake)
        self.op.register_autograd(self._gradients, setup_context=self._save)
        self.op.__doc__ = function.__doc__

    def _kernel(self, *args: Any, **kwargs: Any) -> Any:
        traced, tensors = trace(self.function, args, kwargs, self.name)
        return jax.tree.unflatten(traced.structure, traced.run(tensors))

    def _fake(self, *args: Any, **kwargs: Any) -> Any:
        traced, tensors = trace(self.function, args, kwargs, self.name)
        return jax.tree.unflatten(traced.structure, traced.blanks(tensors))

    def _save(self, ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None) -> None:
        ctx.options = keyword_only_inputs or {}
        ctx.traced, _ = trace(self.function, inputs, ctx.options, self.name)
        leaves, ctx.structure = jax.tree.flatten((inputs, output if self.wants_output else None))
        ctx.constants = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        ctx.save_for_backward(*(leaf for leaf in leaves if isinstance(leaf, torch.Tensor)))

    def _gradients(self, ctx: Any, *grads: Any) -> tuple[Any, ...]:
        saved = iter(ctx.saved_tensors)
        inputs, output = jax.tree.unflatten(ctx.structure, [next(saved) if c is None else c for c in ctx.constants])
        if self.backward is None:
            tensors = [leaf for leaf in jax.tree.leaves(inputs) if isinstance(leaf, torch.Tensor)]
            found = iter(ctx.traced.gradients(tensors, jax.tree.leaves(grads)))
            gradients = jax.tree.map(lambda leaf: next(found) if isinstance(leaf, torch.Tensor) else None, inputs)
        else:
            options = {**ctx.options, "output": output} if self.wants_output else ctx.options
            arguments = (grads[0] if len(grads) == 1 else grads, *inputs)
            traced, tensors = trace(self._backward, arguments, options, f"the backward of {self.name}", ctx.traced.x64)
            gradients = jax.tree.unflatten(traced.structure, traced(tensors))
        return tuple(grad if _holds_arrays(value) else None for grad, value in zip(gradients, inputs))

    def _backward(self, grad: Any, /, *inputs: Any, **options: Any) -> list[Any]:
        """Return the user's function, with one gradient for each argument."""
        assert self.backward is not None
        returned = self.backward(grad, *inputs, **options)
        gradients = list(returned) if isinstance(returned, tuple) else [returned]
        places = [place for place, value in enumerate(inputs) if value is None or _holds_arrays(value)]
        if len(gradients) not in (len(places), len(inputs)):
            raise ValueError(
                f"The backward of {self.name} must return a tuple with a gradient for each of its "
                f"{len(places)} array arguments, but returned {len(gradients)}."
            )
        by_place = dict(zip(places, gradients) if len(gradients) == len(places) else enumerate(gradients))
        return [
            jax.tree.map(self._checked, value, by_place[place]) if by_place.get(place) is not None else None
            for place, value in enumerate(inputs)
        ]

    def _checked(self, array: jax.Array, grad: jax.Array | None) -> jax.Array | None:
        if grad is not None and jnp.shape(grad) != array.shape:
            raise ValueError(
                f"The backward of {self.name} returned a gradient of shape {jnp.shape(grad)} "
                f"for an argument of shape {array.shape}."
            )
        return grad if dtypes.is_inexact(array.dtype) else None


def _holds_arrays(argument: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor | jax.Array) for leaf in jax.tree.leaves(argument))


def _schema_of(function: Function) -> str:
    signature = inspect.signature(function, eval_str=True)

    def prototype() -> None: ...

    prototype.__signature__ = signature.replace(  # type: ignore[attr-defined]
        parameters=[each.replace(annotation=_in_torch(each.annotation)) for each in signature.parameters.values()],
        return_annotation=_in_torch(signature.return_annotation),
    )
    return torch.library.infer_schema(prototype, mutates_args=())


def _in_torch(annotation: Any) -> Any:
    """Return the annotation with tensors in place of arrays."""
    if annotation is jax.Array or annotation == jax.typing.ArrayLike:
        return torch.Tensor
    origin, parts = typing.get_origin(annotation), tuple(map(_in_torch, typing.get_args(annotation)))
    if origin in (typing.Union, types.UnionType):
        return typing.Union[parts]  # noqa: UP007 (the parts are known only now)
    return origin[parts] if origin in (list, tuple, Sequence) else annotation
