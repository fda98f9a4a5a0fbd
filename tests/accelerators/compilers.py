"""The accelerators' own compilers, which work without the hardware."""

import functools
import json
import math
import os
from dataclasses import asdict, dataclass
from pathlib import Path

import jax
import numpy as np
from accelerators import isolation
from jax._src import compiler
from jax._src.lib import xla_client
from jax._src.sharding_impls import UnspecifiedValue
from jax.experimental import topologies

from torch_pjrt._runtime.replicas import Replicated

# An H100 SXM, in the figures that NVIDIA publishes and under the names of XLA's GpuDeviceInfoProto.
H100 = {
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 81_008 << 20,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 << 20,
    "shared_memory_per_core": 228 << 10,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "registers_per_core_limit": 1 << 16,
    "registers_per_block_limit": 1 << 16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
CUDNN = (9, 12, 0)  # the oldest that the plugin installs with
_TOPOLOGIES = {"cuda": "1x1x8", "tpu": "v5e:2x2"}


@dataclass(frozen=True)
class Compiled:
    """What a compiler made of a program. It cannot be run."""

    executable: xla_client.Executable

    def as_text(self):
        return "\n".join(module.to_string() for module in self.executable.hlo_modules())

    def memory_analysis(self):
        return self.executable.get_compiled_memory_stats()


@dataclass(frozen=True)
class Target:
    platform: str  # "tpu" or "cuda"
    compiler: str | None = None  # the folder that it is installed in
    topology: str | None = None

    def as_variables(self):
        """For a new process. JAX looks for plugins on its path."""
        plugin = [str(Path(self.compiler).absolute())] if self.compiler and self.platform == "cuda" else []
        paths = [*plugin, *filter(None, [os.environ.get("PYTHONPATH")])]
        return {"ACCELERATOR_TARGET": json.dumps(asdict(self)), "PYTHONPATH": os.pathsep.join(paths)}

    @classmethod
    def from_variables(cls):
        return cls(**json.loads(os.environ["ACCELERATOR_TARGET"]))

    @property
    def layout(self):
        return self.topology or _TOPOLOGIES[self.platform]

    @property
    def chips(self):
        return math.prod(map(int, self.layout.rpartition(":")[2].split("x")))

    @functools.cached_property
    def devices(self):
        if self.platform == "tpu":
            return isolation.tpu_devices(self.compiler, self.layout)
        jax.devices()  # it loads the plugin
        return topologies.get_topology_desc(platform="cuda", target_config=_h100(), topology=self.layout).devices

    def compile(self, lowered, options):
        """Compile a program that was lowered for this platform on the CPU's devices. Its text names none of them."""
        if isinstance(lowered, Replicated):
            devices = self.devices[: len(lowered.devices)]
            settings = compiler.get_compile_options(len(devices), 1, np.array(devices), env_options_overrides=options)
            return self._compiled(lowered, devices, settings)
        arguments = lowered._lowering.compile_args
        devices = self.devices[: arguments["num_devices"]]
        settings = compiler.get_compile_options(1, len(devices), np.array([devices]), env_options_overrides=options)
        is_free = [isinstance(each, UnspecifiedValue) for each in arguments["out_shardings"]]
        settings.executable_build_options.allow_spmd_sharding_propagation_to_output = is_free
        return self._compiled(lowered, devices, settings)

    @staticmethod
    def _compiled(lowered, devices, settings):
        places = xla_client.DeviceList(tuple(devices))
        return Compiled(devices[0].client.compile(lowered.compiler_ir(), places, settings))


def _h100():
    figures = " ".join(f"{name}: {value}" for name, value in H100.items())
    cudnn = "major: {} minor: {} patch: {}".format(*CUDNN)
    names = 'platform_name: "CUDA" device_description_str: "H100"'
    return f"{names} gpu_device_info {{{figures}}} dnn_version_info {{{cudnn}}}"
