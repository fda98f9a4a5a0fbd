"""Makes the device build the programs that it would build on an accelerator, and runs them on the CPU platform.

Each program is also lowered for the accelerator, and compiled for it if there is a compiler. What either
refuses is raised where the real platform would raise it, so the device falls back as it would there.
"""

import contextlib
import functools
import json
import os
import re
from dataclasses import asdict, dataclass
from unittest import mock

import jax
import numpy as np
from accelerators import isolation
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax._src.pallas import pallas_call
from jax._src.pallas.mosaic import tpu_info
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, make_single_device_sharding

from torch_pjrt._lowering.attention import accelerators as fused_attention
from torch_pjrt._runtime import client, executables

_QUICK_TO_COMPILE = {"xla_backend_optimization_level": 0}  # the CPU platform only has to get the values right

# What libtpu 0.0.42 is known to refuse, as it looks in StableHLO. A check that only lowers goes by this.
_REFUSED_BY_TPU = {
    "complex128": r"complex<f64>",
    "a product or a convolution of 64-bit integers": r"stablehlo\.(dot_general|convolution).*-> tensor<\S*i64>",
    "the bits of a float64": r"stablehlo\.bitcast_convert.*f64>\) ->",
    "an LU decomposition in float64": r"@LuDecomposition.*f64>\) ->",
    "a Pallas kernel on float16": r"@tpu_custom_call.*xf16>",
    "a collective sum of uint64": r"(all_reduce|reduce_scatter).*\n.*\^bb0\(%\w+: tensor<ui64>",
}


@dataclass(frozen=True)
class Target:
    platform: str  # "tpu" or "cuda"
    compiler: str | None = None  # libtpu's folder, or "cpu" for that platform's compiler in its place
    topology: str = "v5e:2x2"

    def as_variables(self):
        return {"ACCELERATOR_TARGET": json.dumps(asdict(self))}

    @classmethod
    def from_variables(cls):
        return cls(**json.loads(os.environ["ACCELERATOR_TARGET"]))

    @property
    def has_own_compiler(self):
        return self.compiler not in (None, "cpu")

    @functools.cached_property
    def devices(self):
        # In reverse, so that a program that still names its old devices fails as it would with libtpu.
        return jax.devices()[::-1] if self.compiler == "cpu" else isolation.tpu_devices(self.compiler, self.topology)


@dataclass
class Built:
    stablehlo: str  # for the accelerator
    on_cpu: jax.stages.Compiled
    on_target: jax.stages.Compiled | None


built: list[Built] = []


def build(target, traced, compile_on_cpu, options):
    on_cpu = compile_on_cpu()
    text = _text_for(target.platform, traced)
    for what, pattern in _REFUSED_BY_TPU.items() if target.platform == "tpu" else ():
        if not target.has_own_compiler and re.search(pattern, text):
            raise NotImplementedError(f"a TPU's compiler refuses {what}")
    return Built(text, on_cpu, target.compiler and _compiled_for(target, traced, on_cpu, options))


def _text_for(platform, traced):
    return traced.lower(lowering_platforms=(platform,)).as_text()


def _compiled_for(target, traced, on_cpu, options):
    platform = "cpu" if target.compiler == "cpu" else target.platform
    places = dict(zip(jax.devices(), target.devices))

    def moved(sharding):
        if isinstance(sharding, NamedSharding):
            devices = np.vectorize(places.get, otypes=[object])(sharding.mesh.devices)
            return NamedSharding(Mesh(devices, sharding.mesh.axis_names), sharding.spec)
        return make_single_device_sharding(places[next(iter(sharding.device_set))])

    given, made = jax.tree.leaves(on_cpu.input_shardings), jax.tree.leaves(on_cpu.output_shardings)
    arguments = jax.tree.leaves(traced.args_info)

    def specs(shardings):
        pairs = zip(arguments, shardings, strict=True)
        return [jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=sharding) for each, sharding in pairs]

    function = jaxpr_as_fun(traced.jaxpr)
    # A sharded program's jaxpr names the devices that it was traced for. An exported one names none.
    if any(isinstance(sharding, NamedSharding) for sharding in (*given, *made)):
        libraries = set(re.findall(r"custom_call @([\w.$]+)", _text_for(platform, traced)))
        allowed = [jax.export.DisabledSafetyCheck.custom_call(name) for name in libraries]
        export = jax.export.export(jax.jit(function, out_shardings=made), platforms=[platform], disabled_checks=allowed)
        function = export(*specs(given)).call
    donated = [position for position, each in enumerate(arguments) if each.donated]
    again = jax.jit(function, donate_argnums=donated, out_shardings=list(map(moved, made)), keep_unused=True)
    return again.lower(*specs(map(moved, given))).compile(options)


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
        with client.numerics():
            built.append(build(target, traces.pop(id(lowered)), on_cpu, options))
        return built[-1].on_cpu

    def interpreted(context, *arrays, interpret, **parameters):
        return pallas_call._pallas_call_lowering(context, *arrays, interpret=interpret or True, **parameters)

    def without_cudnn(context, *arrays, by_library, portable, results):
        return fused_attention._lower(context, *arrays, by_library=portable, portable=portable, results=results)

    mlir.register_lowering(pallas_call.pallas_call_p, interpreted, platform="cpu")
    if target.platform == "cuda":
        mlir.register_lowering(fused_attention._either_p, without_cudnn, platform="cpu")
    with (
        mock.patch.multiple(cudnn, check_cudnn_version=lambda: 91000, check_compute_capability=lambda _: True),
        mock.patch.object(client, "platform", lambda: "gpu" if target.platform == "cuda" else target.platform),
        mock.patch.multiple(tpu_info, get_device_kind=lambda: "TPU v5 lite", get_num_device_cores=lambda: 1),
        mock.patch.object(jax.stages.Traced, "lower", lower_and_remember),
        mock.patch.object(executables, "_compile", compile_twice),
    ):
        yield
