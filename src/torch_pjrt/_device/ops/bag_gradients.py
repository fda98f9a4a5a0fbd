"""The gradient of `embedding_bag` is dense here, even where a sparse one is asked for."""

from typing import Any

import torch

from torch_pjrt._device.handlers import handles

_SPARSE = 9  # its place in the schema


@handles("_embedding_bag_backward")
def embedding_bag_backward(*arguments: Any) -> Any:
    if not arguments[_SPARSE]:
        return NotImplemented
    return torch.ops.aten._embedding_bag_backward(*arguments[:_SPARSE], False, *arguments[_SPARSE + 1 :])
