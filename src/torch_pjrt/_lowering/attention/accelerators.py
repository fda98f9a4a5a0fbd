"""What the accelerators' fused kernels for attention share: when one serves, and how a mesh splits its work."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from torch_pjrt._lowering.context import Spec
from torch_pjrt._runtime import client

Form = Callable[..., Sequence[Array]]


def _lower(context: Any, *operands: Any, fused: ClosedJaxpr, portable: Form, takes_meshes: bool) -> Any:
    module = context.module_context
    devices = getattr(module.axis_context, "num_devices", 0)  # there is none inside the user's own shard_map
    is_fused = (devices == 1 or (devices and takes_meshes)) and not module.lowering_parameters.for_export
    with client.numerics():
        return mlir.lower_fun(jaxpr_as_fun(fused) if is_fused else portable, multiple_results=True)(context, *operands)


def _batch(operands: Any, dims: Any, fused: ClosedJaxpr, portable: Form, **_: Any) -> Any:
    with client.numerics():
        return jax.vmap(portable, tuple(dims))(*operands), [0] * len(fused.out_avals)


_either_p = Primitive("fused_or_portable")
_either_p.multiple_results = True
_either_p.def_impl(lambda *operands, portable, **_: portable(*operands))
_either_p.def_abstract_eval(lambda *_, fused, **__: fused.out_avals)
mlir.register_lowering(_either_p, _lower)
batching.primitive_batchers[_either_p] = _batch


@dataclass(frozen=True)
class Kernel:
    NAME: ClassVar[str]
    PLATFORM: ClassVar[str]  # as JAX's lowerings name it
    TAKES_MASKS: ClassVar[bool] = False
    TAKES_MESHES: ClassVar[bool] = False

    def fits(self, query: Any, key: Any, mask: Any) -> bool:
        raise NotImplementedError

    forward: ClassVar[Callable[..., list[Array]]]
    backward: ClassVar[Callable[..., list[Array]]]

    def serves(self, query: Any, key: Any, value: Any, mask: Any, is_causal: bool, scale: float) -> bool:
        if not self.fits(query, key, mask) or query.shape[3] != value.shape[3]:
            return False
        if is_causal and query.shape[2] != key.shape[2]:
            return False
        return _lowers(self, (query, key, value, *([] if mask is None else [mask])), is_causal, scale)

    def either(self, by_library: Form, portable: Form, operands: Sequence[Array], _results: Sequence[Spec]) -> Any:
        """Call the kernel, or `portable` in a program that cannot hold it, such as one that is exported."""
        fused = jax.make_jaxpr(_split_by_batch_and_heads(by_library) if self.TAKES_MESHES else by_library)(*operands)
        return _either_p.bind(*operands, fused=fused, portable=portable, takes_meshes=self.TAKES_MESHES)


@functools.lru_cache(maxsize=256)
def _lowers(kernel: Kernel, operands: tuple[Any, ...], is_causal: bool, scale: float) -> bool:
    """Return whether both passes lower. That leaves the limits of each chip and each library to JAX."""

    def both_passes(*arrays: Array) -> list[Array]:
        results = kernel.forward(*arrays, is_causal=is_causal, scale=scale)
        return kernel.backward(results[0], results, *arrays, is_causal=is_causal, scale=scale)

    try:
        jax.jit(both_passes).trace(*operands).lower(lowering_platforms=(kernel.PLATFORM,))
    except Exception as error:  # tiles give the same results, whatever JAX objects to
        _note_loss(kernel.NAME, f"{type(error).__name__}: {error}")
        return False
    return True


@functools.cache
def _note_loss(name: str, cause: str) -> None:
    warnings.warn(f"Attention cannot use {name}, and runs more slowly in plain XLA. {cause}", stacklevel=1)


def _split_by_batch_and_heads(form: Form) -> Form:
    """Have each device of a mesh run `form` on its share of the first two axes. The first operand has all of both."""

    def on_one_device(*operands: Array) -> Sequence[Array]:
        with client.numerics():  # XLA calls it while it compiles, on any thread
            return tuple(form(*operands))

    def partition(mesh: Mesh, operands: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
        sizes = operands[0].shape[0], _key_heads([x.shape for x in operands])

        def usable_axes(x: Any) -> list[Any]:
            pairs = zip((*x.sharding.spec, None, None), sizes)
            return [each if size % _device_count(mesh, each) == 0 else None for each, size in pairs]

        axes = max(map(usable_axes, operands), key=lambda pair: math.prod(_device_count(mesh, each) for each in pair))

        def sharding(x: Any) -> NamedSharding:
            return NamedSharding(
                mesh, PartitionSpec(*(each if size > 1 else None for each, size in zip(axes, x.shape)))
            )

        def on_each_device(*shares: Array) -> Sequence[Array]:
            """Where all queries share one head of keys, each device has a part of its gradient."""
            pairs = zip(on_one_device(*shares), results)
            return tuple(lax.psum(x, axes[1]) if axes[1] and each.shape[1] == 1 else x for x, each in pairs)

        return mesh, on_each_device, tuple(map(sharding, results)), tuple(map(sharding, operands))

    split = custom_partitioning(on_one_device)
    split.def_partition(partition, sharding_rule=_sharding_rule)
    return split


def _key_heads(shapes: Sequence[Sequence[int]]) -> int:
    """Return the fewest heads that an array has, leaving out those whose one head is shared."""
    return min((shape[1] for shape in shapes if shape[1] > 1), default=1)


def _device_count(mesh: Mesh, axes: str | tuple[str, ...] | None) -> int:
    return math.prod(mesh.shape[name] for name in ((axes,) if isinstance(axes, str) else axes or ()))


def _sharding_rule(_mesh: Mesh, operands: Sequence[Any], results: Sequence[Any]) -> tuple[str, dict[str, int]]:
    """In the notation of einsum. An axis whose name no other array has passes no sharding on."""
    shapes = [tuple(each.shape) for each in (*operands, *results)]
    heads = _key_heads(shapes)
    group = shapes[0][1] // heads

    def names(position: int, shape: Sequence[int]) -> str:
        shared = "batch", "heads" if shape[1] == heads else "(heads group)"
        own = [f"own{position}_{axis}" for axis in range(len(shape))]
        return " ".join([*(shared[axis] if shape[axis] > 1 else own[axis] for axis in range(2)), *own[2:]])

    arrays = [names(position, shape) for position, shape in enumerate(shapes)]
    rule = f"{', '.join(arrays[: len(operands)])} -> {', '.join(arrays[len(operands) :])}"
    return rule, {"group": group} if group > 1 else {}
