"""Asks torch what a call returns, and whether it is valid, without computing the answer.

Meta kernels accept many calls that the CPU rejects, and get some strides and dtypes wrong. So the CPU's own kernel
answers, once for each signature. A small call runs it on dummies. A large one gets a dry run (dry_run.py), whose
cost does not depend on its sizes, and then a shrunken copy is run for the dtype errors that a dry run stops short of.
"""

import contextlib
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_pjrt._ir import views
from torch_pjrt._ir.arguments import leaves, map_leaves, tensors_in
from torch_pjrt._ir.operators import Operator
from torch_pjrt._lowering.context import Unsupported
from torch_pjrt._private import internals
from torch_pjrt._record.probing import cuda_forms
from torch_pjrt._record.probing.dry_run import DryRun, Unfinished
from torch_pjrt._record.probing.hollow_tensors import hollow_dense, hollow_like, is_hollow
from torch_pjrt._record.probing.overlaps import check_overlaps
from torch_pjrt._shim import native

LARGEST_DUMMY = 1 << 22  # elements. Calls are run up to this size if that saves loading the meta kernels.
_LARGEST_QUICK_DUMMY = 1 << 16  # for any other call
_ABOUT_DTYPES = re.compile(r"type|not implemented for|[Bb]ool|integ|floating")
_CPU = torch.device("cpu")


@dataclass
class Outcome:
    """The dummies after the call, and what it returned. Only their metadata means anything."""

    arguments: list[Any]
    returns: list[Any]


def probe(operator: Operator, arguments: Sequence[Any], needs_real_data: bool = False) -> Outcome:
    """Raise what the CPU would raise, unless CUDA would not. With `needs_real_data`, no dummy data is valid input."""
    restated = cuda_forms.for_cpu(operator, arguments)
    if restated is None:
        return _probe(operator, arguments, needs_real_data)
    outcome = _probe(restated.operator, restated.arguments, needs_real_data)
    if restated.dropped is not None:
        outcome.arguments.insert(restated.dropped, arguments[restated.dropped])
    return Outcome(restated.restore(outcome.arguments), restated.restore(outcome.returns))


def _probe(operator: Operator, arguments: Sequence[Any], needs_real_data: bool) -> Outcome:
    # With no generator to replace, a kernel would use up numbers from the user's.
    draws_from_default = operator.is_random and "generator" not in operator.argument_names
    can_run = not (needs_real_data or draws_from_default or cuda_forms.cpu_takes_less(operator))
    outcome = None
    if can_run and LARGEST_DUMMY:
        size, outcome = measure(operator, arguments)
        is_answered = outcome is not None and not _shared_storages(operator, arguments)  # overlaps can be errors
        if size <= (_LARGEST_QUICK_DUMMY if is_answered else LARGEST_DUMMY):
            return on_cpu(operator, arguments)
    with contextlib.suppress(Unfinished):
        outcome = outcome or _dry(DryRun(asks_meta=True), operator, arguments)
    if can_run:
        _check_shrunken(operator, arguments)
        if not operator.is_random:
            check_overlaps(operator, arguments)
    if outcome is None:
        raise Unsupported("the shapes of its results cannot be known without running it")
    return outcome


def measure(operator: Operator, arguments: Sequence[Any]) -> tuple[int, Outcome | None]:
    """Return the elements of the largest tensor that a real run would need, and its outcome if a dry run can tell."""
    run, outcome = DryRun(asks_meta=False), None
    try:
        outcome = _dry(run, operator, arguments)
    except Unfinished:
        factors = [t.numel() for t in tensors_in(arguments)] + [abs(n) for n in leaves(arguments) if type(n) is int]
        if not run.allocations and math.prod(filter(None, factors)) > LARGEST_DUMMY:  # it gave no hint of its size
            with contextlib.suppress(Exception):
                outcome = _dry(DryRun(asks_meta=True), operator, arguments)
    except Exception:  # the next run raises it again
        pass
    tensors = tensors_in([*arguments, *run.allocations, *(outcome.returns if outcome else ())])
    return max((max(t.numel(), _extent(t)) for t in tensors), default=0), outcome


def _extent(tensor: torch.Tensor) -> int:
    return views.extent(tuple(tensor.shape), tensor.stride()) if tensor.layout == torch.strided else 0


def _dry(run: DryRun, operator: Operator, arguments: Sequence[Any]) -> Outcome:
    dummies = _dummies(operator, arguments, hollow_like)
    return Outcome(dummies, run.call(operator, dummies))


def _dummies(operator: Operator, arguments: Sequence[Any], make: Callable[[torch.Tensor], torch.Tensor]) -> list[Any]:
    def replace(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return make(value) if value.is_xla or is_hollow(value) else value
        return _CPU if isinstance(value, torch.device) else value

    dummies = map_leaves(replace, arguments)
    if "generator" in operator.argument_names:
        dummies[operator.argument_names.index("generator")] = torch.Generator()
    return dummies


def _shared_storages(operator: Operator, arguments: Sequence[Any]) -> set[int]:
    """Return the ids of the storages behind more than one operand, if the op writes."""
    storage_ids = [native.locate(tensor)[0] for tensor in tensors_in(arguments) if tensor.is_xla and operator.written]
    return {storage_id for storage_id in storage_ids if storage_ids.count(storage_id) > 1}


def _filled(fill: int, shared: set[int]) -> Callable[[torch.Tensor], torch.Tensor]:
    storages: dict[int, torch.UntypedStorage] = {}

    def make(tensor: torch.Tensor) -> torch.Tensor:
        sizes, strides, dtype = tuple(tensor.shape), tensor.stride(), tensor.dtype
        storage_id, nbytes, offset = native.locate(tensor) if tensor.is_xla else (None, 0, 0)
        if storage_id not in shared or nbytes > 64 * LARGEST_DUMMY:
            return torch.full((_extent(tensor),), fill, dtype=dtype).as_strided(sizes, strides)
        if storage_id not in storages:
            storages[storage_id] = torch.UntypedStorage(nbytes)  # only the pages of the views are ever touched
        span = torch.empty(0, dtype=dtype).set_(storages[storage_id], offset, (_extent(tensor),), (1,))
        return span.fill_(fill).as_strided(sizes, strides)

    return make


def on_cpu(operator: Operator, arguments: Sequence[Any]) -> Outcome:
    """Run the kernel on dummies of the operands' own sizes, however large."""

    def attempt(fill: int) -> Outcome:
        dummies = _dummies(operator, arguments, _filled(fill, _shared_storages(operator, arguments)))
        for position in operator.outs:
            dummies[position] = _without_gaps(dummies[position], dummies)
        return Outcome(dummies, operator(dummies))

    try:
        return attempt(0)
    except Exception as error:
        try:  # zeros are valid indices, but ones are valid divisors and weights
            return attempt(1)
        except NotImplementedError:  # for this dtype, which the first error hid
            raise
        except Exception:
            raise error from None


def _without_gaps(out: Any, dummies: Sequence[Any]) -> Any:
    """Some CPU kernels write past the end of a strided out= tensor. One that overlaps anything has to stay as it is."""
    if not isinstance(out, torch.Tensor) or 0 in out.stride():
        return out
    is_shared = any(other is not out and internals.is_alias_of(out, other) for other in tensors_in(dummies))
    return out if is_shared else out.contiguous()


def _check_shrunken(operator: Operator, arguments: Sequence[Any]) -> None:
    """Many kernels, such as all elementwise ones, reach for their data before they check its dtype."""
    shrunken = _dummies(
        operator, arguments, lambda t: hollow_dense([min(size, 4 - size % 2) for size in t.shape], t.dtype)
    )
    for position in operator.outs:
        if isinstance(out := shrunken[position], torch.Tensor):
            shrunken[position] = hollow_dense([0], out.dtype)
    if measure(operator, shrunken)[0] > _LARGEST_QUICK_DUMMY:
        return
    try:
        on_cpu(operator, shrunken)
    except Exception as error:
        has_sizes_to_match = len(tensors_in(arguments)) > 1 or any(type(n) is int for n in leaves(arguments))
        if _ABOUT_DTYPES.search(str(error)) or not has_sizes_to_match:  # or it may be about the shrinking
            raise
