"""Holds an override to its op's contract: the built-in kernel's shapes, dtypes, strides and aliasing."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from torch_pjrt._ir.arguments import leaves, map_leaves, tensors_in
from torch_pjrt._ir.operators import Operator
from torch_pjrt._lowering.table import lowerings
from torch_pjrt._private import internals
from torch_pjrt._private.internals import pytree
from torch_pjrt._record.probing import probe
from torch_pjrt._shim import native

MOST_SIGNATURES = 1024


class _Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: torch.device


Expected = list[_Layout | None] | None  # None where torch cannot tell


class Results:
    def __init__(self, operator: Operator, is_composite: bool) -> None:
        self.operator, self.is_composite = operator, is_composite
        self._known: dict[Hashable, Expected] = {}

    def checked(self, result: Any, args: Sequence[Any], kwargs: dict[str, Any], culprit: str) -> Any:
        """`result` as the op would give it. Raises RuntimeError, naming `culprit`, if that takes more than a copy."""
        arguments = [
            args[position] if position < len(args) else kwargs.get(argument.name, argument.default_value)
            for position, argument in enumerate(self.operator.arguments)
        ]
        values, structure = pytree.tree_flatten(result)
        if not self.operator.schema.returns or any(not _is_dense(tensor) for tensor in tensors_in(arguments)):
            return result
        key = (torch.get_default_dtype(), *map(_outline, leaves(arguments)))
        expected = self._known.get(key)
        if key not in self._known or self._fault(values, expected):  # a float, which the key omits, can set a size
            if len(self._known) >= MOST_SIGNATURES:
                self._known.clear()
            expected = self._known[key] = self._expected(arguments)
            if fault := self._fault(values, expected):
                raise RuntimeError(f"{culprit} returned {fault}.")
        if expected is None or self.is_composite or any(entry.alias_info for entry in self.operator.schema.returns):
            return result
        taken = tensors_in(arguments)
        return pytree.tree_unflatten([_fresh(*pair, taken) for pair in zip(values, expected)], structure)

    def _expected(self, arguments: list[Any]) -> Expected:
        devices = [value.device for value in tensors_in(arguments)]
        devices += [value for value in arguments if isinstance(value, torch.device)]
        device = next((each for each in devices if each.type != "cpu"), torch.device("cpu"))
        try:
            returns = native.plainly(lambda: self._dry_run(map_leaves(_concrete, arguments), device))
        except Exception:  # an override may serve calls that the built-in kernel rejects
            return None
        return [
            _Layout(value.dtype, tuple(value.shape), value.stride(), device) if _is_dense(value) else None
            for value in leaves(returns)
        ]

    def _dry_run(self, arguments: list[Any], device: torch.device) -> list[Any]:
        def stand_in(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            shape, strides = map_leaves(int, [value.shape, value.stride()])
            return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)

        with internals.disable_current_modes():
            if device.type == "xla":
                lowering = lowerings.get(self.operator.short_name)
                stand_ins = map_leaves(lambda value: stand_in(value) if _is_on_xla(value) else value, arguments)
                return probe.probe(self.operator, stand_ins, lowering is not None and lowering.needs_real_data).returns
            with internals.fake_tensor.FakeTensorMode(allow_fallback_kernels=False):
                return self.operator(map_leaves(stand_in, arguments))

    def _fault(self, values: list[Any], expected: Expected) -> str | None:
        if expected is None:
            return None
        has_fixed_shape = torch.Tag.dynamic_output_shape not in self.operator.overload.tags
        if len(values) != len(expected):
            return f"{len(values)} results, but the op has {len(expected)}" if has_fixed_shape else None
        for value, layout in zip(values, expected):
            if layout is None:
                continue
            wanted = f"but the op gives {layout.dtype} of shape {list(layout.shape)} on {layout.device.type}"
            if not isinstance(value, torch.Tensor):
                return f"{type(value).__name__}, {wanted}"
            # The ops within a composite are autocast, and those of the dry run were not.
            has_fixed_dtype = not (self.is_composite and torch.is_autocast_enabled(layout.device.type))
            if (
                (has_fixed_dtype and value.dtype != layout.dtype)
                or (has_fixed_shape and value.shape != layout.shape)
                or value.device.type != layout.device.type
            ):
                return f"{value.dtype} of shape {list(value.shape)} on {value.device.type}, {wanted}"
        return None


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def _is_on_xla(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "xla"


def _concrete(value: Any) -> Any:
    return int(value) if isinstance(value, torch.SymInt) else value


def _outline(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.device, *map(int, value.shape), *map(int, value.stride())
    return _concrete(value) if isinstance(value, int | str | torch.SymInt | torch.dtype) else type(value)


def _fresh(value: Any, layout: _Layout | None, taken: list[torch.Tensor]) -> Any:
    """Callers take a new tensor's memory for their own, and may view it by the built-in kernel's strides."""
    if layout is None:
        return value
    strides = layout.strides if value.shape == layout.shape else value.stride()
    if value.stride() != strides or any(internals.is_alias_of(value, other) for other in taken):
        value = torch.empty_strided(value.shape, strides, dtype=value.dtype, device=value.device).copy_(value)
    taken.append(value)
    return value
