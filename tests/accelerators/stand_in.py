"""Makes the device build the programs that it would build on an accelerator, and runs them on the CPU platform.

Each program is also lowered for the accelerator, and compiled for it if there is a compiler. What either
refuses is raised where the real platform would raise it, so the device falls back as it would there.
"""

import contextlib
import functools
import re
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import jax
from accelerators import cudnn_model
from accelerators.compilers import Compiled
from jax._src.lax import linalg
from jax._src.pallas import pallas_call
from jax._src.pallas.mosaic import tpu_info
from jax.interpreters import mlir

from torch_pjrt._runtime import client, executables, platform
from torch_pjrt._runtime.replicas import Replicated

_QUICK_TO_COMPILE = {"xla_backend_optimization_level": 0}  # the CPU platform only has to get the values right
_TPU_INFO = tpu_info.get_device_kind.__module__  # later releases of JAX define it in another module
_A_TPU = {"get_device_kind": lambda: "TPU v5 lite", "get_num_device_cores": lambda: 1}
_JAX_NAMES = {"cuda": "gpu", "tpu": "tpu"}
_CUDA_LIBRARIES = SimpleNamespace(cusolver_get_version=lambda: 12003)  # the plugin would ask the library itself

# What libtpu 0.0.42 is known to refuse, as it looks in StableHLO. A check that only lowers goes by this.
_REFUSED_BY_TPU = {
    "complex128": r"complex<f64>",
    "a product or a convolution of 64-bit integers": r"stablehlo\.(dot_general|convolution).*-> tensor<\S*i64>",
    "the bits of a float64": r"stablehlo\.bitcast_convert.*f64>\) ->",
    "an LU decomposition in float64": r"@LuDecomposition.*f64>\) ->",
    "a Pallas kernel on float16": r"@tpu_custom_call.*xf16>",
    "a collective sum of uint64": r"(all_reduce|reduce_scatter).*\n.*\^bb0\(%\w+: tensor<ui64>",
}


@dataclass
class Built:
    stablehlo: str  # for the accelerator
    on_cpu: jax.stages.Compiled
    on_target: Compiled | None


built: list[Built] = []
refused: list[Exception] = []  # the device halves such a program, so that nothing else may show it


def build(target, traced, compile_on_cpu, options, replicas=()):
    on_cpu = compile_on_cpu()
    lowered = traced.lower(lowering_platforms=(target.platform,))
    lowered = Replicated(lowered, replicas) if replicas else lowered
    text = lowered.as_text()
    for what, pattern in _REFUSED_BY_TPU.items() if target.platform == "tpu" and not target.compiler else ():
        if re.search(pattern, text):
            raise NotImplementedError(f"a TPU's compiler refuses {what}")
    return Built(text, on_cpu, target.compiler and target.compile(lowered, options))


@contextlib.contextmanager
def standing_in_for(target):
    """Plans are kept for good, so use it in a process of its own."""
    traces = {}
    lower, compile_on_cpu = jax.stages.Traced.lower, executables._compile

    def lower_and_remember(traced, **options):
        lowered = lower(traced, **options)
        if not options:
            traces[id(lowered)] = traced
        return lowered

    def compile_twice(lowered, options):
        on_cpu = functools.partial(compile_on_cpu, lowered, options | _QUICK_TO_COMPILE)
        single, replicas = (lowered.single, lowered.devices) if isinstance(lowered, Replicated) else (lowered, ())
        try:
            with client.numerics():
                built.append(done := build(target, traces.pop(id(single)), on_cpu, options, replicas))
        except Exception as error:
            refused.append(error)
            raise
        return done.on_cpu  # another thread may have built one since

    def interpreted(context, *arrays, interpret, **parameters):
        return pallas_call._pallas_call_lowering(context, *arrays, interpret=interpret or True, **parameters)

    mlir.register_lowering(pallas_call.pallas_call_p, interpreted, platform="cpu")
    with (
        cudnn_model.installed(),
        mock.patch.object(linalg, "cuda_versions", linalg.cuda_versions and _CUDA_LIBRARIES),
        mock.patch.object(client, "platform", functools.cache(lambda: platform.named(_JAX_NAMES[target.platform]))),
        mock.patch.multiple(tpu_info, **_A_TPU),
        mock.patch.multiple(_TPU_INFO, **_A_TPU),
        mock.patch.object(jax.stages.Traced, "lower", lower_and_remember),
        mock.patch.object(executables, "_compile", compile_twice),
    ):
        yield
