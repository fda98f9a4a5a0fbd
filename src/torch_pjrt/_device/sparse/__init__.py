"""Sparse tensors. Their indices and values are ordinary xla tensors, and their ops are written in dense ones.

So a count of entries is a size like any other, and is padded when it changes.
"""

from torch_pjrt._device.sparse import arithmetic, borrowed, conversions, optimizers, products, table  # noqa: F401
from torch_pjrt._device.sparse.optimizers import make_momentum_dense
from torch_pjrt._private import patches

__all__ = ["install", "make_momentum_dense"]


def install() -> None:
    table.register()
    patches.apply("torch.optim._functional:sparse_adam", optimizers.sparse_adam)
