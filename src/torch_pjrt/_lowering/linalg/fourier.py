"""Fourier transforms. torch builds all of torch.fft, stft and istft from these three."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.table import lowers

_MOST_AXES = 3  # that one XLA transform takes
# torch's codes say what to divide by: nothing, the length's root, or the length. NumPy's names say who divides.
_FORWARD_NORMS = ("backward", "ortho", "forward")
_INVERSE_NORMS = _FORWARD_NORMS[::-1]


@lowers("_fft_c2c")
def complex_to_complex(op: Context, x: Array, dims: Sequence[int], scaling: int, forward: bool) -> Array:
    transform, norms = (jnp.fft.fftn, _FORWARD_NORMS) if forward else (jnp.fft.ifftn, _INVERSE_NORMS)
    for first in range(0, len(dims), _MOST_AXES):
        x = transform(x, axes=dims[first : first + _MOST_AXES], norm=norms[scaling])
    return x


@lowers("_fft_r2c")
def real_to_complex(op: Context, x: Array, dims: Sequence[int], scaling: int, onesided: bool) -> Array:
    if not onesided:
        return complex_to_complex(op, x.astype(op.dtype), dims, scaling, True)
    half = jnp.fft.rfft(x, axis=dims[-1], norm=_FORWARD_NORMS[scaling])
    return complex_to_complex(op, half, dims[:-1], scaling, True)


@lowers("_fft_c2r")
def complex_to_real(op: Context, x: Array, dims: Sequence[int], scaling: int, length: int) -> Array:
    half = complex_to_complex(op, x, dims[:-1], scaling, False)
    return jnp.fft.irfft(half, length, axis=dims[-1], norm=_INVERSE_NORMS[scaling])
