"""A signature: all that tells one op's plan from another's."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from torch_pjrt._ir.operators import Operator
from torch_pjrt._ir.views import View
from torch_pjrt._lowering.context import Spec
from torch_pjrt._lowering.table import Lowering


class Slot(NamedTuple):
    """One of the numbers that a node is recorded with."""

    dtype: np.dtype
    varies: bool  # if not, it is compiled in until it is seen to change


@dataclass(frozen=True)
class Signature:
    operator: Operator
    lowering: Lowering
    device: int
    template: tuple[Any, ...]  # the op's arguments, with stand-ins for operands and numbers
    inputs: int  # how many of those the lowering takes: it is not given out= arguments
    slots: tuple[Slot, ...]
    constant_slots: tuple[int, ...]  # numbers that the lowering gets as such while they do not vary
    written: tuple[int, ...]
    overwritten: tuple[int, ...]  # written operands whose old values do not matter
    fresh: tuple[View, ...]
    returns: tuple[Any, ...]
    results: tuple[Spec | None, ...]  # what the lowering returns: the written, then the fresh
    promoted: np.dtype | None
    precision: lax.Precision
    draws: int
