"""Keeps subnormal numbers in a program on the CPU platform.

PJRT has the processor flush them to zero, on the thread that starts a run and on each thread of XLA's pool, and has
no switch for that. So a program begins with a call that turns it off again (`_shim/csrc/subnormals.cpp`).
"""

import ctypes
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from torch_pjrt._platforms.cpu.fusion import as_one_step
from torch_pjrt._shim import native

CALL = "torch_pjrt_keep_subnormals"
_entry = ctypes.CDLL(native.__file__)[CALL]
jax.ffi.register_ffi_target(CALL, jax.ffi.pycapsule(_entry), platform="cpu")


def kept_in(program: Callable[..., list[Array]], flag: int) -> Callable[..., list[Array]]:
    """Return `program` with that call before it. `flag` is the place of a boolean among its results.

    XLA orders steps only by their data. As one step that reads the call's result, all of the program waits for it.
    """

    def after(is_done: Array, *arguments: Any) -> list[Array]:
        results = list(program(*arguments))
        results[flag] &= is_done
        return results

    call = jax.ffi.ffi_call(CALL, jax.ShapeDtypeStruct((), bool))
    return lambda *arguments: as_one_step(after, call(), *arguments)
