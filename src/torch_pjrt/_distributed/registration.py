"""Makes "xla" a backend of torch.distributed, at no cost to those who never name it."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from torch_pjrt._distributed import torch_patches
from torch_pjrt._private import internals, patches


def install() -> None:
    if not dist.is_available() or "XLA" in vars(dist.Backend):
        return
    dist.Backend.register_backend("xla", _create, extended_api=True, devices=["xla"])
    # Once it has any plugin, torch gives a group such as "cpu:gloo" no default backend. So ours waits to be named.
    plugin = internals.backend_plugins.pop("XLA")

    def configure(original: Callable[..., None], config: Any, backend: str) -> None:
        if "xla" in str(backend).lower():
            internals.backend_plugins["XLA"] = plugin
        original(config, backend)

    patches.apply("torch.distributed:BackendConfig.__init__", configure)
    torch_patches.install()


def _create(options: Any, _: Any) -> Any:
    from torch_pjrt._distributed import process_group

    return process_group.create(options)
