"""torch's products with 4-bit weights. They are packed as on CUDA, so that its checkpoints serve.

A word holds eight numbers of one row, from 32 columns: those at 2t and 2t + 1 of each eight, for one t of four. The
words' axes are: bands of eight rows, blocks of `tiles` times 16 columns, the row in its band with t, and a block's 32s.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.dtypes import FLOAT32, convert
from torch_pjrt._lowering.linalg.matmul import rounded_product
from torch_pjrt._lowering.linalg.narrow import Encoding, Narrow, Packing, widened_from

_MIDDLE = 8  # the stored number that stands for a group's offset


def _shifts(shape: tuple[int, ...]) -> Array:
    """Return each number's place in its word. The last axes are its eight, t, and whether its column is odd."""
    eight, is_odd = (lax.broadcasted_iota(np.uint32, shape, len(shape) - back) for back in (3, 1))
    return 4 * eight + 16 * is_odd


def pack(op: Context, pairs: Array, tiles: int) -> Array:
    """Each byte of `pairs` has two numbers, the earlier one in its high bits."""
    bands, blocks = op.shape[:2]
    numbers = jnp.stack([pairs >> 4, pairs & 15], -1).reshape(bands, 8, blocks, tiles // 2, 4, 4, 2).astype(np.uint32)
    words = (numbers << _shifts(numbers.shape)).sum((4, 6), dtype=np.uint32)
    return lax.bitcast_convert_type(words.transpose(0, 2, 1, 4, 3).reshape(op.shape), np.int32)


def multiply(op: Context, x: Array, packed: Array, group: int, scales_and_offsets: Array) -> Array:
    bands, blocks, _, pairs = packed.shape
    words = lax.bitcast_convert_type(packed, np.uint32).reshape(bands, blocks, 8, 4, pairs).transpose(0, 2, 1, 4, 3)
    shape = (bands, 8, blocks, pairs, 4, 4, 2)
    numbers = (lax.broadcast_in_dim(words, shape, (0, 1, 2, 3, 5)) >> _shifts(shape)) & 15
    scales, offsets = (scales_and_offsets[:, :, part].T for part in range(2))
    centred = numbers.reshape(*scales.shape, group).astype(FLOAT32) - _MIDDLE
    wide = convert(centred * convert(scales, FLOAT32)[..., None] + convert(offsets, FLOAT32)[..., None], x.dtype)
    if x.dtype != np.float16:
        encoding = Encoding(Packing.TILES, 2 * pairs, group, rounds_sum=x.dtype != FLOAT32)
        wide = widened_from(wide, Narrow(packed, jnp.full(scales.shape, _MIDDLE, np.int8), scales, offsets, encoding))
    return rounded_product(op, x, wide.reshape(8 * bands, -1).T, op.dtype)
