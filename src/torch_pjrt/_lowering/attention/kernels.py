"""What the lowerings of attention ask of a platform's fused kernel."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
from jax import Array
from jax.extend.core import jaxpr_as_fun

from torch_pjrt._lowering.attention import meshes
from torch_pjrt._lowering.context import Spec
from torch_pjrt._lowering.either import Form, either
from torch_pjrt._private import internals


class Kernel:
    """Both passes take queries, keys, values and perhaps a mask, and then `is_causal` and `scale` by name."""

    TAKES_MASKS: ClassVar[bool] = False  # and `lengths`, the true numbers of queries and keys, by name
    PADDING: ClassVar[int | None] = 0  # what lies beyond those lengths. None is anything.
    LOSES_TOTALS: ClassVar[bool] = False  # of a row that a huge number hides, in the statistics of its forward pass

    forward: ClassVar[Callable[..., list[Array]]]  # gives the result, and each query's largest score and total
    backward: ClassVar[Callable[..., list[Array]]]  # first takes the result's gradient, and those three in a list

    def is_enabled(self) -> bool:
        """Return whether `sdpa_kernel` allows it."""
        return internals.get_flash_sdp_enabled()

    def serves(self, query: Any, key: Any, value: Any, mask: Any = None, *, is_causal: bool, scale: float) -> bool:
        raise NotImplementedError

    def either(self, by_library: Form, portable: Form, operands: Sequence[Array], results: Sequence[Spec]) -> Any:
        """Call the kernel, or `portable` in a program that cannot hold it, such as one that is exported."""
        raise NotImplementedError


class JaxKernel(Kernel):
    """One that JAX ships for an accelerator."""

    NAME: ClassVar[str]
    LOWERED_FOR: ClassVar[str]
    TAKES_MESHES: ClassVar[bool] = False

    def fits(self, query: Any, key: Any, mask: Any) -> bool:
        raise NotImplementedError

    def serves(self, query: Any, key: Any, value: Any, mask: Any = None, *, is_causal: bool, scale: float) -> bool:
        operands = query, key, value, *([] if mask is None else [mask])
        if not self.fits(query, key, mask) or query.shape[3] != value.shape[3] or scale <= 0:
            return False
        return not (is_causal and query.shape[2] != key.shape[2]) and _lowers(self, operands, is_causal, scale)

    def either(self, by_library: Form, portable: Form, operands: Sequence[Array], results: Sequence[Spec]) -> Any:
        traced = jax.make_jaxpr(meshes.split_by_batch_and_heads(by_library) if self.TAKES_MESHES else by_library)(
            *operands
        )
        return either(jaxpr_as_fun(traced), portable, operands, results, self._is_allowed_in, traced)

    def _is_allowed_in(self, module: Any) -> bool:
        devices = getattr(module.axis_context, "num_devices", 0)  # there is none inside the user's own shard_map
        return (devices == 1 or (devices > 1 and self.TAKES_MESHES)) and not module.lowering_parameters.for_export


@functools.lru_cache(maxsize=256)
def _lowers(kernel: JaxKernel, operands: tuple[Any, ...], is_causal: bool, scale: float) -> bool:
    """Return whether both passes lower. That leaves the limits of each chip and each library to JAX."""

    def both_passes(*arrays: Array) -> list[Array]:
        results = kernel.forward(*arrays, is_causal=is_causal, scale=scale)
        return kernel.backward(results[0], results, *arrays, is_causal=is_causal, scale=scale)

    try:
        jax.jit(both_passes).trace(*operands).lower(lowering_platforms=(kernel.LOWERED_FOR,))
    except Exception as error:  # tiles give the same results, whatever JAX objects to
        _note_loss(kernel.NAME, f"{type(error).__name__}: {error}")
        return False
    return True


@functools.cache
def _note_loss(name: str, cause: str) -> None:
    warnings.warn(f"Attention cannot use {name}, and runs more slowly in plain XLA. {cause}", stacklevel=1)
