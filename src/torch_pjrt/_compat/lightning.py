"""`accelerator="xla"` for Lightning's Trainer and Fabric."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from torch_pjrt._device import module as xla
from torch_pjrt._private.patches import wrap

Original = Callable[..., Any]
RANDOM_STATE_KEY = "xla_rng_state"


class _Device:
    """An accelerator, once it has the `Accelerator` of one of Lightning's packages as a second base."""

    def setup_device(self, device: torch.device) -> None:
        xla.set_device(device)

    def teardown(self) -> None:
        xla.synchronize()

    def get_device_stats(self, device: torch.device) -> dict[str, int]:
        return {"allocated_bytes": xla.memory_allocated(device), "peak_bytes": xla.max_memory_allocated(device)}

    @staticmethod
    def parse_devices(devices: Any) -> list[int]:
        if devices in (1, "1"):
            return [xla.current_device()]
        if not isinstance(devices, list | tuple) or len(devices) != 1:
            raise ValueError(
                f"Lightning uses one xla device, as with devices=1 or devices=[0], but got devices={devices!r}. "
                "For several, use torch_pjrt.spmd."
            )
        return [xla._index(devices[0])]

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device("xla", index) for index in devices]

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return "xla"


def _parts_of(module: ModuleType) -> tuple[Any, Any, str]:
    """Return a connector module's registry, its class, and the attribute in which that keeps the user's precision."""
    if hasattr(module, "_Connector"):  # Fabric's
        return module.ACCELERATOR_REGISTRY, module._Connector, "_precision_input"
    return module.AcceleratorRegistry, module._AcceleratorConnector, "_precision_flag"


def add_accelerator(module: ModuleType) -> None:
    """For an accelerator that it does not know, Lightning would train on the CPU and autocast on CUDA."""
    registry, connector, precision_name = _parts_of(module)

    def choose_strategy(original: Original, self: Any) -> Any:
        if not isinstance(self.accelerator, _Device):
            return original(self)
        if self._num_nodes_flag > 1:
            raise ValueError(f"Lightning uses the xla device on one node, but got num_nodes={self._num_nodes_flag}.")
        return module.SingleDeviceStrategy(device=self._parallel_devices[0])

    def choose_precision(original: Original, self: Any) -> Any:
        precision = getattr(self, precision_name)
        plugin = getattr(self, "_precision_plugin_flag", None) or getattr(self, "_precision_instance", None)
        if isinstance(self.accelerator, _Device) and plugin is None and precision in ("16-mixed", "bf16-mixed"):
            return module.MixedPrecision(precision, "xla")
        return original(self)

    if "xla" not in registry:
        registry.register("xla", type("PJRTAccelerator", (_Device, module.Accelerator), {}))
    wrap(connector, "_choose_strategy", choose_strategy)
    wrap(connector, "_check_and_init_precision", choose_precision)


def keep_random_state(module: ModuleType) -> None:
    def dump(original: Original, self: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint, device = original(self, *args, **kwargs), self.trainer.strategy.root_device
        if device.type == "xla":
            checkpoint[RANDOM_STATE_KEY] = xla.get_rng_state(device)
        return checkpoint

    def restore(original: Original, self: Any) -> None:
        original(self)
        device = self.trainer.strategy.root_device
        if device.type == "xla" and self.trainer.state.fn == "fit" and RANDOM_STATE_KEY in self._loaded_checkpoint:
            xla.set_rng_state(self._loaded_checkpoint[RANDOM_STATE_KEY], device)

    wrap(module._CheckpointConnector, "dump_checkpoint", dump)
    wrap(module._CheckpointConnector, "restore_training_state", restore)


def make_default(module: ModuleType) -> None:
    """Have "auto" and "tpu" mean the device, as they do with torch_xla."""

    def choose_accelerator(original: Original, self: Any) -> None:
        if self._accelerator_flag == "tpu":
            self._accelerator_flag = "xla"
        original(self)

    connector = _parts_of(module)[1]
    wrap(connector, "_choose_auto_accelerator", lambda original: "xla", staticmethod)
    wrap(connector, "_set_parallel_devices_and_init_accelerator", choose_accelerator)


def hide_torch_xla(module: ModuleType) -> None:
    module._XLA_AVAILABLE.available = False
    module._XLA_AVAILABLE.message = "Lightning's XLA classes need torch_xla. With torch-pjrt, pass accelerator='xla'."
