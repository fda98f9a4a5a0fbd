"""What a lowering is told about its call, and how it asks for random bits and run-time checks."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

PASSED = np.iinfo(np.int64).min  # a check's code when it holds; otherwise the code is an offending value


class Unsupported(Exception):
    """A lowering does not serve this call. The op's decomposition or the CPU fallback will."""


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


@dataclass(frozen=True)
class Check:
    error_type: type[Exception]
    message: str  # may hold {} for the offending value

    def describe(self, code: int) -> str:
        return self.message.replace("{}", str(code))

    def within(self, op_name: str) -> "Check":
        return replace(self, message=f"{op_name}: {self.message}")


@dataclass
class Context:
    results: tuple[Any, ...]  # a Spec for each result, as the CPU gives it, or None for an undefined one
    promoted: Any  # the dtype that torch promotes the first two arguments to
    precision: lax.Precision  # for matrix products and convolutions
    stream: tuple[Any, ...] | None  # a random op's seed and offset
    checks: list[Check] = field(default_factory=list)
    codes: list[Array] = field(default_factory=list)
    has_good_indices: bool = False  # the host has made sure of them
    may_write: Array | None = None  # see `Lowering.holds_back`

    @property
    def shape(self) -> tuple[int, ...]:
        """The first result's."""
        return self.results[0].shape

    @property
    def dtype(self) -> np.dtype:
        """The first result's."""
        return self.results[0].dtype

    def key(self) -> Array:
        """Return the JAX random key of this call. It depends on the generator's seed and offset alone."""
        assert self.stream is not None
        seed, offset = (lax.bitcast_convert_type(number, np.uint32) for number in self.stream)
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        return jax.random.fold_in(jax.random.fold_in(key, offset[1]), offset[0])

    def require(self, holds: Array, error_type: type[Exception], message: str, values: Array | int = 0) -> None:
        """Have the next host read raise unless all of `holds` does. One of `values` at fault fills in {}."""
        culprits = jnp.maximum(jnp.asarray(values, np.int64), PASSED + 1)
        self.checks.append(Check(error_type, message))
        self.codes.append(jnp.max(jnp.where(holds, PASSED, culprits), initial=PASSED))

    def checked_index(
        self, index: Array, size: int, error_type: type[Exception] = IndexError, *, wraps: bool = False
    ) -> Array:
        """Require `index` to lie within `size`, and return it made safe. With `wraps`, -1 is the last."""
        if self.has_good_indices:
            return jnp.where(index < 0, index + size, index) if wraps else index
        holds = (index >= (-size if wraps else 0)) & (index < size)
        self.require(holds, error_type, f"index {{}} is out of bounds for size {size}", index)
        return jnp.where(holds, jnp.where(index < 0, index + size, index) if wraps else index, 0)
