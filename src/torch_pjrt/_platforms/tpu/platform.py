"""What differs on a TPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.extend.core import Jaxpr

from torch_pjrt._platforms.tpu import limits
from torch_pjrt._platforms.tpu.flash import TpuFlash
from torch_pjrt._platforms.tpu.forms import FORMS
from torch_pjrt._runtime.platform import Platform


class Tpu(Platform):
    def review(self, jaxpr: Jaxpr) -> None:
        limits.review(jaxpr)

    def before_compile(self, program: jax.stages.Lowered) -> None:
        if "complex<f64>" in program.as_text():
            raise NotImplementedError("a TPU has no complex128")

    def pallas_call(self, kernel: Callable[..., None], **options: Any) -> Callable[..., Any]:
        return functools.partial(_call_without_float16, kernel, options)


def _call_without_float16(kernel: Callable[..., None], options: dict[str, Any], *arrays: Array) -> Any:
    """A TPU's kernels cannot load it."""

    def loadable(dtype: Any) -> Any:
        return jnp.float32 if dtype == jnp.float16 else dtype

    wanted = options["out_shape"]
    shapes = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, loadable(each.dtype)), wanted)
    results = pl.pallas_call(kernel, **options | {"out_shape": shapes})(*(a.astype(loadable(a.dtype)) for a in arrays))
    pairs = zip(jax.tree.leaves(results), jax.tree.leaves(wanted))
    return jax.tree.unflatten(jax.tree.structure(results), [result.astype(each.dtype) for result, each in pairs])


PLATFORM = Tpu("TPU", forms=FORMS, attention=TpuFlash())
