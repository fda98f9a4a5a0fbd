"""One program on many devices: say how some tensors are split, and XLA partitions the rest."""

from torch_pjrt._distributed.checkpoints import load, save
from torch_pjrt._distributed.marking import from_local, mark_sharding, shard_module
from torch_pjrt._distributed.meshes import Mesh, device_count
from torch_pjrt._distributed.shards import Layout, layout

__all__ = ["Layout", "Mesh", "device_count", "from_local", "layout", "load", "mark_sharding", "save", "shard_module"]
