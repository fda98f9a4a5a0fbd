"""Which attention weights are dropped: a hash of a seed and a weight's position.

So the backward pass can draw any tile again, and no size or tiling changes the numbers.
The same code serves JAX's uint32 arrays and torch's int64 tensors.
"""

from typing import Any

WORD = 1 << 32
_DRAWN_BITS = 24  # which float32 holds exactly


def _mixed(x: Any) -> Any:
    """Return a permutation of 32-bit words, with the constants of Chris Wellons's lowbias32."""
    x = x & WORD - 1
    x = (x ^ x >> 16) * 0x7FEB352D & WORD - 1
    x = (x ^ x >> 15) * 0x846CA68B & WORD - 1
    return x ^ x >> 16


def is_kept(seed: Any, p: Any, batch: Any, head: Any, row: Any, column: Any) -> Any:
    """`seed` holds two words. The positions broadcast against each other."""
    first, second = (_mixed(_mixed(_mixed(seed[word] + batch) + head) + row) for word in range(2))
    return _mixed(_mixed(first ^ column) + second) >> 32 - _DRAWN_BITS >= p * (1 << _DRAWN_BITS)
