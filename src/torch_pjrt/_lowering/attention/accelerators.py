"""JAX's fused attention for accelerators: cuDNN's on a GPU, and its Pallas kernel on a TPU.

Only JAX's private functions give a softmax's statistics. So a kernel serves a call only if both its passes trace,
which also leaves the limits of each GPU and each cuDNN to JAX.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from torch_pjrt._lowering.attention.tiles import logsumexp
from torch_pjrt._lowering.context import Spec
from torch_pjrt._runtime import client

Form = Callable[..., Sequence[Array]]
_LANES = 128  # of a TPU's registers


def _lower(context: Any, *operands: Any, by_library: Form, portable: Form, results: Any) -> Any:
    module = context.module_context
    is_alone = getattr(module.axis_context, "num_devices", None) == 1 and not module.lowering_parameters.for_export
    with client.numerics():
        return mlir.lower_fun(by_library if is_alone else portable, multiple_results=True)(context, *operands)


def _batch(operands: Any, dims: Any, portable: Form, results: Any, **_: Any) -> Any:
    with client.numerics():
        return jax.vmap(portable, tuple(dims))(*operands), [0] * len(results)


_either_p = Primitive("fused_or_portable")
_either_p.multiple_results = True
_either_p.def_impl(lambda *operands, portable, **_: portable(*operands))
_either_p.def_abstract_eval(lambda *_, results, **__: [jax.core.ShapedArray(*each) for each in results])
mlir.register_lowering(_either_p, _lower)
batching.primitive_batchers[_either_p] = _batch


class _Kernel:
    TAKES_MASKS = False  # a row that a mask hides entirely would not give zeros
    forward: Callable[..., list[Array]]
    backward: Callable[..., list[Array]]

    def fits(self, query: Any, key: Any) -> bool:
        raise NotImplementedError

    def serves(self, query: Any, key: Any, value: Any, mask: None, is_causal: bool, scale: float) -> bool:
        def both_passes(*operands: Array) -> list[Array]:
            results = self.forward(*operands, is_causal=is_causal, scale=scale)
            return self.backward(results[0], results, *operands, is_causal=is_causal, scale=scale)

        if not self.fits(query, key) or query.shape[3] != value.shape[3]:
            return False
        if is_causal and query.shape[2] != key.shape[2]:
            return False
        try:
            jax.eval_shape(both_passes, query, key, value)
        except (AttributeError, ImportError, RuntimeError, TypeError, ValueError):
            return False
        return True

    def either(self, by_library: Form, portable: Form, operands: Sequence[Array], results: Sequence[Spec]) -> Any:
        """A program that is sharded or exported gets `portable`."""
        return _either_p.bind(*operands, by_library=by_library, portable=portable, results=tuple(results))


class Cudnn(_Kernel):
    """Below JAX's wrappers, whose rules for sharding one device does not need."""

    def fits(self, query: Any, key: Any) -> bool:
        is_long = min(query.shape[2], key.shape[2]) >= 64
        return is_long and query.dtype.itemsize == 2 and self._library().check_compute_capability("8.0")

    def forward(self, query: Array, key: Array, value: Array, **given: Any) -> list[Array]:
        operands, options = self._arguments(query, key, value, **given)
        out, largest = self._library()._dot_product_attention_fwd_p.bind(*operands, **options, is_training=True)
        return [out.swapaxes(1, 2), largest, jnp.ones_like(largest)]

    def backward(self, grad: Array, results: Sequence[Array], *arrays: Array, **given: Any) -> list[Array]:
        operands, options = self._arguments(*arrays, **given)
        saved = logsumexp(*results[1:]), results[0].swapaxes(1, 2), grad.swapaxes(1, 2)
        grads = self._library()._dot_product_attention_bwd_p.bind(*operands, *saved, **options)
        return [x.swapaxes(1, 2) for x in grads]

    def _arguments(self, *arrays: Array, is_causal: bool, scale: float) -> tuple[list[Array], dict[str, Any]]:
        library, operands = self._library(), [x.swapaxes(1, 2) for x in arrays]
        layout = library.AttentionLayout.BTNH.value
        library.check_is_flash_attention(*operands, layout, library.check_cudnn_version(), False, True)
        options = {"scale": scale, "seed": 0, "dropout_rate": 0.0, "layout": layout, "sliding_window_length": None}
        options["mask_type"] = library.MaskType.CAUSAL if is_causal else library.MaskType.NO_MASK
        options["variadic_args"] = False, False  # no bias, and no gradient for one
        absent = [jnp.zeros(0, arrays[0].dtype)] * 7  # the bias, and the lengths, offsets and pages of both sides
        return [*operands, *absent], options

    def _library(self) -> Any:
        return importlib.import_module("jax._src.cudnn.fused_attention_stablehlo")


class Pallas(_Kernel):
    def fits(self, query: Any, key: Any) -> bool:
        """Its products have the precision of bfloat16."""
        is_whole = query.shape[2] % _LANES == key.shape[2] % _LANES == 0
        return is_whole and query.dtype == jnp.bfloat16 and query.shape[3] in (64, 128, 256)

    def forward(self, query: Array, key: Array, value: Array, is_causal: bool, scale: float) -> list[Array]:
        with jax.enable_x64(False):
            operands, options = self._arguments(query, key, value, is_causal, scale)
            out, total, largest = self._library()._flash_attention(*operands, True, *options)
        return [out, largest, total]

    def backward(
        self, grad: Array, results: Sequence[Array], query: Array, key: Array, value: Array, **given: Any
    ) -> list[Array]:
        out, largest, total = results
        with jax.enable_x64(False):
            operands, options = self._arguments(query, key, value, **given)
            grads = self._library()._flash_attention_bwd(False, *options, (*operands, out, total, largest), grad)
        by_group = (x.reshape(*key.shape[:2], -1, *key.shape[2:]) for x in grads[1:3])
        return [grads[0], *(x.sum(2, np.float32).astype(x.dtype) for x in by_group)]

    def _arguments(self, query: Array, key: Array, value: Array, is_causal: bool, scale: float) -> tuple[Any, Any]:
        rows, columns = (int(np.gcd(x.shape[2], 4 * _LANES)) for x in (query, key))
        sides = dict.fromkeys(["q", "q_major_dkv", "q_dkv", "q_dq"], rows)
        sides |= dict.fromkeys(["k", "k_major", "k_major_dkv", "k_dkv", "k_major_dq", "k_dq"], columns)
        blocks = self._library().BlockSizes(block_b=1, **{f"block_{name}": side for name, side in sides.items()})
        repeated = functools.partial(jnp.repeat, repeats=query.shape[1] // key.shape[1], axis=1)
        return (query, repeated(key), repeated(value), None, None), (is_causal, scale, blocks, False)

    def _library(self) -> Any:
        return importlib.import_module("jax.experimental.pallas.ops.tpu.flash_attention")
