"""What other libraries need in order to use the device. Each patch waits for its library's import."""

import functools
from collections.abc import Callable
from types import ModuleType

from torch_pjrt._compat import batching, generation, hugging_face, lightning, quantization
from torch_pjrt._private.patches import after_import

Patches = dict[str, Callable[[ModuleType], None]]

# Lightning is published under two sets of names.
_TRAINERS = ("lightning.pytorch", "pytorch_lightning")
_FABRICS = ("lightning.fabric", "lightning_fabric")
_CONNECTORS = [f"{name}.trainer.connectors.accelerator_connector" for name in _TRAINERS]
_CONNECTORS += [f"{name}.connector" for name in _FABRICS]
_BATCHING = "transformers.generation.continuous_batching"

# These change nothing until the library is told to use the device.
_ALWAYS: Patches = {
    "accelerate.accelerator": hugging_face.patch_accelerator,
    "accelerate.state": hugging_face.add_process_group,
    f"{_BATCHING}.cache": batching.patch_waits,
    f"{_BATCHING}.cache_allocators.full_attention": batching.patch_allocator,
    f"{_BATCHING}.continuous_api": batching.patch_manager,
    f"{_BATCHING}.input_outputs": batching.patch_inputs,
    f"{_BATCHING}.model_runner": batching.patch_runner,
    "bitsandbytes.backends.cpu.ops": quantization.add_optimizer_kernel,
    "torchao.kernel.intmm": quantization.patch_integer_products,
    "transformers.generation.utils": generation.patch_generation,
    "transformers.integrations.sdpa_attention": generation.patch_attention,
    "transformers.modeling_utils": generation.patch_models,
    "transformers.integrations.hub_kernels": hugging_face.allow_hub_kernels,
    "transformers.trainer": hugging_face.patch_trainer,
    "transformers.training_args": hugging_face.patch_training_arguments,
    **dict.fromkeys(_CONNECTORS, lightning.add_accelerator),
    **{f"{name}.trainer.connectors.checkpoint_connector": lightning.keep_random_state for name in _TRAINERS},
}

_IN_PLACE_OF_TORCH_XLA: Patches = {
    "accelerate.state": hugging_face.make_default,
    "accelerate.utils.imports": lambda module: setattr(module, "_torch_xla_available", False),
    "huggingface_hub.serialization._torch": hugging_face.hide_tpu,
    "peft.utils.other": hugging_face.hide_tpu,
    "transformers.utils.import_utils": lambda module: setattr(module, "USE_TORCH_XLA", "0"),
    **dict.fromkeys(_CONNECTORS, lightning.make_default),
    **{f"{name}.accelerators.xla": lightning.hide_torch_xla for name in _FABRICS},
}


def install() -> None:
    _apply(_ALWAYS)


@functools.cache
def stand_in_for_torch_xla() -> None:
    """A library that finds torch_xla picks its device, and works around it by private names. Keep only the first."""
    hugging_face.is_default = True
    _apply(_IN_PLACE_OF_TORCH_XLA)


def _apply(patches: Patches) -> None:
    for name, patch in patches.items():
        after_import(name, patch)
