"""Finds the tensors in a batch, whatever holds them."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch

from torch_pjrt._private.internals import pytree


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], data: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return function(leaf)
        if isinstance(leaf, MutableMapping):  # such as a tokenizer's result
            converted = copy.copy(leaf)
            converted.update({key: map_tensors(function, value) for key, value in leaf.items()})
            return converted
        if isinstance(leaf, SimpleNamespace) or dataclasses.is_dataclass(type(leaf)):
            converted = copy.copy(leaf)
            names = vars(leaf) if hasattr(leaf, "__dict__") else [field.name for field in dataclasses.fields(leaf)]
            for name in names:
                object.__setattr__(converted, name, map_tensors(function, getattr(leaf, name)))
            return converted
        return leaf

    return pytree.tree_map(convert, data)
