"""Asks torch what a call returns, and whether it is valid, without computing the answer.

Meta kernels accept many calls that the CPU rejects, and get some strides and dtypes wrong. So a
small call runs the CPU's own kernel on dummies, once for each signature. A large one uses fake CPU
tensors for its shapes, and a shrunken copy on the CPU's kernel for its dtype errors.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_pjrt._shim import native
from torch_pjrt._trace import probe_cuda, views
from torch_pjrt._trace.calls import leaves, map_leaves, tensors_in
from torch_pjrt._trace.operators import Operator

LARGEST_DUMMY = 1 << 22  # elements
_ABOUT_DTYPES = re.compile(r"type|not implemented for|[Bb]ool|integ|floating")
_CPU = torch.device("cpu")


@dataclass
class Outcome:
    """The dummies after the call, and what it returned. Only their metadata means anything."""

    arguments: list[Any]
    returns: list[Any]


def probe(operator: Operator, arguments: Sequence[Any], needs_real_data: bool = False) -> Outcome:
    """Raises what the CPU would raise. With `needs_real_data`, no dummy data is valid input."""
    restated = probe_cuda.for_cpu(operator, arguments)
    if restated is None:
        return _probe(operator, arguments, needs_real_data)
    outcome = _probe(restated.operator, restated.arguments, needs_real_data)
    if restated.dropped is not None:
        outcome.arguments.insert(restated.dropped, arguments[restated.dropped])
    return Outcome(restated.restore(outcome.arguments), restated.restore(outcome.returns))


def _probe(operator: Operator, arguments: Sequence[Any], needs_real_data: bool) -> Outcome:
    if not needs_real_data and _is_small(operator, arguments):
        return _on_cpu(operator, arguments)
    try:
        outcome = _on_fakes(operator, arguments)
    except _NoFakeKernel:
        return _on_cpu(operator, arguments)
    if not needs_real_data:
        _check_shrunken(operator, arguments)
    return outcome


class _NoFakeKernel(Exception):
    pass


def _is_small(operator: Operator, arguments: Sequence[Any]) -> bool:
    if operator.is_random and "generator" not in operator.argument_names:
        return False  # its CPU kernel would use up numbers from the user's CPU generator
    tensors = tensors_in(arguments)
    largest = max((views.extent(tuple(t.shape), t.stride()) for t in tensors), default=0)
    # A result can be far larger than the operands, as an outer product's or a lookup's is.
    counts = sorted((t.numel() for t in tensors), reverse=True)
    rows = sorted((t.numel() // max(1, min(t.shape[-2:], default=1)) for t in tensors), reverse=True)
    named_size = max((n for n in leaves(arguments) if type(n) is int and n < 1 << 40), default=0)
    return max(largest, sum(counts), named_size, rows[0] * rows[1] // 64 if len(rows) > 1 else 0) <= LARGEST_DUMMY


def _dummies(operator: Operator, arguments: Sequence[Any], make: Callable[[torch.Tensor], torch.Tensor]) -> list[Any]:
    def replace(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return make(value) if value.is_xla else value
        return _CPU if isinstance(value, torch.device) else value

    dummies = map_leaves(replace, arguments)
    if "generator" in operator.argument_names:
        dummies[operator.argument_names.index("generator")] = torch.Generator()
    return dummies


def _filled(fill: int, share_storages: bool, tensors: Sequence[torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
    serials = [native.locate(tensor)[0] for tensor in tensors if tensor.is_xla]
    shared: dict[int, torch.UntypedStorage] = {}

    def make(tensor: torch.Tensor) -> torch.Tensor:
        serial, nbytes, offset = native.locate(tensor)
        sizes, strides, dtype = tuple(tensor.shape), tensor.stride(), tensor.dtype
        if share_storages and serials.count(serial) > 1 and nbytes <= 64 * LARGEST_DUMMY:
            if serial not in shared:
                shared[serial] = torch.full((-(-nbytes // dtype.itemsize),), fill, dtype=dtype).untyped_storage()
            return torch.empty(0, dtype=dtype).set_(shared[serial], offset, sizes, strides)
        return torch.full((views.extent(sizes, strides),), fill, dtype=dtype).as_strided(sizes, strides)

    return make


def _on_cpu(operator: Operator, arguments: Sequence[Any]) -> Outcome:
    def attempt(fill: int) -> Outcome:
        dummies = _dummies(operator, arguments, _filled(fill, bool(operator.written), tensors_in(arguments)))
        for position in operator.outs:
            dummies[position] = _without_gaps(dummies[position], dummies)
        return Outcome(dummies, operator(dummies))

    try:
        return attempt(0)
    except Exception as error:
        try:  # zeros are valid indices, but ones are valid divisors and weights
            return attempt(1)
        except Exception:
            raise error from None


def _without_gaps(out: Any, dummies: Sequence[Any]) -> Any:
    """Some CPU kernels write past the end of a strided out= tensor. One that overlaps anything has to stay as it is."""
    if not isinstance(out, torch.Tensor) or 0 in out.stride():
        return out
    is_shared = any(other is not out and torch._C._is_alias_of(out, other) for other in tensors_in(dummies))
    return out if is_shared else out.contiguous()


def _on_fakes(operator: Operator, arguments: Sequence[Any]) -> Outcome:
    from torch._subclasses import fake_tensor

    with _quiet(fake_tensor.log), fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False):
        dummies = _dummies(operator, arguments, lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype))
        try:
            return Outcome(dummies, operator(dummies))
        except (
            fake_tensor.UnsupportedOperatorException,
            fake_tensor.DataDependentOutputException,
            fake_tensor.DynamicOutputShapeException,
        ) as error:
            raise _NoFakeKernel from error
        except (AssertionError, ValueError) as error:  # how Python's meta kernels say RuntimeError
            raise RuntimeError(f"{operator.base}: {error}") from None


class _quiet:
    """Fake tensors log each error before they raise it."""

    def __init__(self, logger: Any) -> None:
        self.logger = logger

    def __enter__(self) -> None:
        self.was_disabled, self.logger.disabled = self.logger.disabled, True

    def __exit__(self, *exception: object) -> None:
        self.logger.disabled = self.was_disabled


def _check_shrunken(operator: Operator, arguments: Sequence[Any]) -> None:
    for tensor in tensors_in([arguments[i] for i in operator.written]):
        if operator.base not in ("fill_", "zero_") and torch._debug_has_internal_overlap(tensor) == 1:
            raise RuntimeError(
                "unsupported operation: more than one element of the written-to tensor refers to a single "
                "memory location. Please clone() the tensor before performing the operation."
            )
    named_size = max((n for n in leaves(arguments) if type(n) is int), default=0)
    if operator.outs or named_size > 64 or (operator.is_random and "generator" not in operator.argument_names):
        return

    def shrink(tensor: torch.Tensor) -> torch.Tensor:
        return torch.ones([min(size, 2) for size in tensor.shape], dtype=tensor.dtype)

    try:
        operator(_dummies(operator, arguments, shrink))
    except Exception as error:
        has_sizes_to_match = len(tensors_in(arguments)) > 1 or any(type(n) is int for n in leaves(arguments))
        if _ABOUT_DTYPES.search(str(error)) or not has_sizes_to_match:  # or it may be about the shrinking
            raise
