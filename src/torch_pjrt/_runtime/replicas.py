"""Runs a program that was lowered for one device on a device of each of several processes, as XLA's replicas.

JAX offers only partitions. Their arguments would each have to be wrapped as an array of the whole mesh, at every
launch, and the program would lose whatever its platform does only for one device.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_compile_options
from jax.interpreters import mlir

from torch_pjrt._private import internals
from torch_pjrt._runtime import client


@dataclass(frozen=True)
class Replicated:
    """It has as much of `jax.stages.Lowered` as the package uses."""

    single: jax.stages.Lowered
    devices: Sequence[Any]

    def as_text(self) -> str:
        return self.single.as_text()

    def compiler_ir(self) -> Any:
        module: Any = self.single.compiler_ir()
        with module.context:
            module.operation.attributes["mhlo.num_replicas"] = mlir.i32_attr(len(self.devices))
        return module

    def compile(self, overrides: dict[str, Any]) -> "Executable":
        backend, places = self.devices[0].client, internals.jaxlib.DeviceList(tuple(self.devices))
        options = get_compile_options(len(self.devices), 1, np.array(self.devices), overrides, backend=backend)
        return Executable(backend.compile_and_load(self.compiler_ir(), places, options), self.single.out_info)


class Executable:
    """Likewise for `jax.stages.Compiled`. Its arguments and results are this process's own."""

    def __init__(self, loaded: Any, results: Sequence[Any]) -> None:
        self._loaded, self._where = loaded, client.sharding_of(0)
        self.out_info = [jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=self._where) for each in results]

    def __call__(self, *arguments: Any) -> list[jax.Array]:
        arrays = [client.put(x, self._where) if type(x) is np.ndarray else x for x in arguments]
        return [own for (own,) in self._loaded.execute_sharded(arrays).disassemble_into_single_device_arrays()]

    def memory_analysis(self) -> Any:
        return self._loaded.get_compiled_memory_stats()

    def runtime_executable(self) -> Any:
        return self._loaded

    def as_text(self) -> str:
        return "\n".join(module.to_string() for module in self._loaded.hlo_modules())
