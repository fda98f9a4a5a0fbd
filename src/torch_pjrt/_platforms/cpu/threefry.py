"""The numbers of `jax.random.uniform`, in one pass. On the CPU platform JAX makes a pass for every few rounds."""

import math

import jax
import numpy as np
from jax import Array, lax

from torch_pjrt._platforms.cpu.fusion import computed_once

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def uniform(key: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011), whose counter is an element's place."""
    if dtype != np.float32 or math.prod(shape) >= 1 << 32:
        return jax.random.uniform(key, shape, dtype)
    first, second = jax.random.key_data(key)
    keys = (first, second, first ^ second ^ _PARITY)
    a, b = keys[0], lax.iota(np.uint32, math.prod(shape)).reshape(shape) + keys[1]
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = a ^ (b << rotation | b >> (32 - rotation))
        a, b = a + keys[group % 3], b + (keys[(group + 1) % 3] + group)
    from_one_to_two = lax.bitcast_convert_type((a ^ b) >> 9 | np.float32(1).view(np.uint32), np.float32)
    return computed_once(from_one_to_two - 1)
