"""What stands for an op's arguments in its plan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torch_pjrt._ir.views import View

_LISTS = (list, tuple)


@dataclass(frozen=True)
class Operand:
    """Stands for a tensor on the device."""

    index: int
    view: View
    offset_slot: int | None


@dataclass(frozen=True)
class Number:
    """Stands for a Python number, or a 0-d CPU tensor, whose value is no part of the plan."""

    slot: int
    dtype: np.dtype
    tensor_dtype: torch.dtype | None


class Constant:
    """Any other argument. Unlike Python, it tells 1 from 1.0 and 0.0 from -0.0, and takes NaN for NaN."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = (value.dtype, repr(value.item())) if isinstance(value, torch.Tensor) else repr(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return str(self._key)  # a tensor's own would round it


def map_leaves(function: Callable[[Any], Any], arguments: Sequence[Any]) -> list[Any]:
    return [[function(item) for item in a] if isinstance(a, _LISTS) else function(a) for a in arguments]


def leaves(arguments: Sequence[Any]) -> list[Any]:
    found: list[Any] = []
    for argument in arguments:
        if isinstance(argument, _LISTS):
            found += argument
        else:
            found.append(argument)
    return found


def tensors_in(arguments: Sequence[Any]) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(arguments) if isinstance(leaf, torch.Tensor)]
