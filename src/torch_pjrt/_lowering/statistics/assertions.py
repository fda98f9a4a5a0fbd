"""Assertions on a tensor's value. They do not cut the tape: the next host read raises."""

from jax import Array

from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.table import lowers


@lowers("_assert_async _assert_async.msg")
def assert_nonzero(op: Context, x: Array, message: str = "") -> list[Array]:
    op.require(x != 0, RuntimeError, message or "Expected Tensor with single nonzero value, but got zero")
    return []
