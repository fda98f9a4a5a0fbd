"""Runs a CPU kernel at full size on hollow tensors, until it reaches for their data.

A kernel checks its arguments and allocates its results before it computes, so this finds the CPU's own errors and
strides at no cost. A dispatch mode makes the kernel's allocations hollow too, and dry-runs each op that it calls.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_pjrt._ir.arguments import map_leaves, tensors_in
from torch_pjrt._ir.operators import Operator
from torch_pjrt._private import internals
from torch_pjrt._record.probing import cuda_forms, shape_rules
from torch_pjrt._record.probing.hollow_tensors import TOUCHED, hollow, hollow_dense, hollow_like

_ALLOCATORS = ("aten::empty.memory_format", "aten::empty_strided")
_STRUCTURED = "CompositeExplicitAutogradNonFunctional"
_NOT_STRUCTURED = ("narrow_copy", "pixel_shuffle", "pixel_unshuffle")  # though they have a kernel for that key
_CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)
# The first two fill real memory. The products catch an error from oneDNN, warn, and may turn it off for the process.
_UNSAFE_TO_STOP = frozenset(
    ["tril_indices", "triu_indices", "_addmm_activation", "_int_mm", "addmm", "baddbmm", "bmm", "mm"]
)
_MOST_CALLS = 256  # by one kernel. More than that is a loop over some size.


class Unfinished(Exception):
    """The shapes of an op's results are not known."""


@dataclass
class _Frame:
    """One run of an op's kernel."""

    operator: Operator
    calls: int = 0
    made: list[tuple[Operator, torch.Tensor]] = field(default_factory=list)  # what its calls have returned

    def candidates(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        """Return the new tensors that may be its results. Copies come last, as most are operands made contiguous."""
        given = {tensor.untyped_storage()._cdata for tensor in tensors_in(arguments)}
        made = sorted(self.made, key=lambda pair: pair[0].base == "clone")
        return [t for maker, t in made if not maker.returns_view and t.untyped_storage()._cdata not in given]


class DryRun(internals.TorchDispatchMode):
    """Without `asks_meta`, it raises Unfinished where only a meta kernel could tell a shape, as those load slowly."""

    def __init__(self, asks_meta: bool) -> None:
        self.asks_meta = asks_meta
        self.allocations: list[torch.Tensor] = []
        self._frames: list[_Frame] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import it

    def __torch_dispatch__(self, overload: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame, operator = self._frames[-1], _operator_of(overload)
        frame.calls += 1
        if frame.calls > _MOST_CALLS:
            raise Unfinished
        omitted = [(kwargs or {}).get(a.name, a.default_value) for a in operator.arguments[len(args) :]]
        returns = self.call(operator, [*args, *omitted])
        frame.made += [(operator, tensor) for tensor in tensors_in(returns)]
        return returns[0] if len(returns) == 1 else tuple(returns) or None

    def call(self, operator: Operator, arguments: Sequence[Any]) -> list[Any]:
        if operator.name in _ALLOCATORS:
            self.allocations.append(_allocate(dict(zip(operator.argument_names, arguments))))
            return [self.allocations[-1]]
        is_view = operator.returns_view or torch.Tag.inplace_view in operator.overload.tags
        if is_view and not operator.has_kernel("CompositeImplicitAutograd"):  # those, such as reshape, may copy
            return operator(arguments)
        arguments, frame = _for_kernel(operator, arguments), _Frame(operator)
        written = tensors_in([arguments[position] for position in operator.written])
        before = [(tensor.shape, tensor.stride()) for tensor in written]
        is_in_place = operator.written == (0,) and operator.functional is not None and not operator.outs
        try:
            returns = self._watch(frame, _run_kernel, map_leaves(_spread_out, arguments) if is_in_place else arguments)
            return _returned(operator, arguments, []) if is_in_place else returns
        except Exception as error:
            if not isinstance(error, Unfinished) and TOUCHED not in str(error):
                raise
        reached = [hollow_like(tensor) for tensor in written]
        self.allocations += reached
        for tensor, layout in zip(written, before):  # a kernel may have reshaped them for its own use
            tensor.as_strided_(*layout)
        if operator.outs:
            self._resize_outs(operator, arguments, reached)
        elif None in operator.returned_arguments:
            results = zip(self._results(frame, arguments), operator.returned_arguments)
            return _returned(operator, arguments, [result for result, position in results if position is None])
        return _returned(operator, arguments, [])

    def _watch(self, frame: _Frame, run: Callable[..., list[Any]], arguments: list[Any]) -> list[Any]:
        self._frames.append(frame)
        internals.push_on_torch_dispatch_stack(self)  # `with self` would set flags for every thread
        try:
            return run(frame.operator, arguments)
        finally:
            internals.pop_torch_dispatch_stack(None)
            self._frames.pop()

    def _results(self, frame: _Frame, arguments: list[Any]) -> list[Any]:
        """Work out the results of a kernel that stopped before it returned them."""
        operator, candidates = frame.operator, frame.candidates(arguments)
        rule = shape_rules.rules.get(operator.base)
        if rule is None and _is_structured(operator):
            allocated = [tensor for maker, tensor in frame.made if maker.name in _ALLOCATORS]
            if len(allocated) == len(operator.schema.returns):
                return allocated
        if rule is None and shape_rules.is_elementwise(operator) and len(operator.schema.returns) == 1:
            shape = shape_rules.broadcast(arguments)
            if filled := [tensor for tensor in candidates if tensor.shape == shape]:
                return filled[:1]
        results = self._ask_meta(operator, arguments) if rule is None else shape_rules.from_rule(operator, arguments)

        def with_kernel_strides(result: Any) -> Any:
            if not isinstance(result, torch.Tensor):
                return result
            alike = (t for t in candidates if t.shape == result.shape and t.dtype == result.dtype)
            is_exact = operator.base in shape_rules.KNOW_THEIR_STRIDES
            self.allocations.append(hollow_like(result if is_exact else next(alike, result)))
            return self.allocations[-1]

        return map_leaves(with_kernel_strides, results)

    def _ask_meta(self, operator: Operator, arguments: list[Any]) -> list[Any]:
        if not self.asks_meta or any(frame.operator.base in shape_rules.rules for frame in self._frames):
            raise Unfinished
        try:
            return self._watch(_Frame(operator), shape_rules.from_meta, arguments)
        except Exception as error:
            is_only_judge = not self._frames and _kernel_key(operator) is None
            if is_only_judge and not isinstance(error, Unfinished | NotImplementedError):
                raise RuntimeError(f"{operator.base}: {error}") from None  # many raise an AssertionError
            raise Unfinished from error

    def _resize_outs(self, operator: Operator, arguments: list[Any], reached: list[torch.Tensor]) -> None:
        """`reached` has the layouts of the written arguments at the point where the kernel stopped."""
        inputs, functional = arguments[: -len(operator.outs)], operator.functional
        outs = tensors_in(arguments[len(inputs) :])
        reached = reached[-len(outs) :]
        callers = [frame.operator.name for frame in self._frames]
        if functional is not None and _is_structured(functional) and callers[-1:] == [functional.name]:
            for out, last in zip(outs, reached):  # its caller has set them up, but it may change their memory format
                if last.shape == out.shape and any(last.is_contiguous(memory_format=f) for f in _CHANNELS_LAST):
                    out.as_strided_(last.shape, last.stride())
            return
        is_elementwise = shape_rules.is_elementwise(functional or operator)
        if not tensors_in(inputs) or (is_elementwise and {t.shape for t in reached} == {shape_rules.broadcast(inputs)}):
            results = reached
        elif functional is None:
            results = self._results(_Frame(operator), arguments)
        elif functional.name in callers:
            results = self._results(_Frame(functional), inputs)
        else:
            results = self.call(functional, inputs)
        for out, result, last in zip(outs, tensors_in(results), reached):
            if out.shape == result.shape:
                continue
            if last.shape == result.shape:
                out.as_strided_(last.shape, last.stride())
            elif functional is not None and (_is_structured(functional) or functional.base.startswith("linalg_")):
                out.as_strided_(result.shape, result.stride())
            else:
                out.resize_(result.shape)


@functools.cache
def _operator_of(overload: internals.OpOverload) -> Operator:
    return Operator(overload._schema)


def _is_structured(operator: Operator) -> bool:
    """Such an op's first step only checks the arguments and sets up the results. Its out= form does the rest."""
    return operator.has_kernel(_STRUCTURED) and operator.has_kernel("CPU") and operator.base not in _NOT_STRUCTURED


def _is_unsafe_to_stop(operator: Operator) -> bool:
    return operator.base.removesuffix("_") in _UNSAFE_TO_STOP


def _kernel_key(operator: Operator) -> str | None:
    if operator.namespace != "aten" or cuda_forms.cpu_takes_less(operator):
        return None
    keys = ["CPU", _STRUCTURED, "CompositeExplicitAutograd", "CompositeImplicitAutograd"]
    # A structured op's CPU kernel allocates and computes behind the mode's back.
    if _is_structured(operator) and (not operator.written or _is_unsafe_to_stop(operator)):
        keys.remove("CPU")
    return next(filter(operator.has_kernel, keys), None)


def _run_kernel(operator: Operator, arguments: list[Any]) -> list[Any]:
    key = _kernel_key(operator)
    if key is None or (key == "CPU" and _is_unsafe_to_stop(operator)):
        raise Unfinished
    args, kwargs = operator.keywords(arguments)
    result = internals.call_kernel(operator.overload, getattr(internals.DispatchKey, key), *args, **kwargs)
    return shape_rules.as_returns(operator, result)


def _for_kernel(operator: Operator, arguments: Sequence[Any]) -> list[Any]:
    takes_numbers = internals.should_allow_numbers_as_tensors(operator.base)

    def convert(argument: torch.Argument, value: Any) -> Any:
        if argument.name == "generator":
            return torch.Generator()  # some kernels draw a seed before they stop
        if isinstance(value, int | float | complex) and not takes_numbers and "Tensor" in str(argument.type):
            return hollow((), (), torch.result_type(next(iter(tensors_in(arguments)), value), value))
        return value

    return list(map(convert, operator.arguments, arguments))


def _spread_out(value: Any) -> Any:
    """A kernel first compares the addresses of dense operands with its output's, which would stop it too early."""
    if not isinstance(value, torch.Tensor) or value.numel() < 2:
        return value
    return hollow(value.shape, [2 * stride for stride in value.stride()], value.dtype)


def _allocate(named: dict[str, Any]) -> torch.Tensor:
    sizes, dtype = named["size"], named["dtype"] or torch.get_default_dtype()
    if min(sizes, default=0) < 0:
        raise RuntimeError(f"Trying to create tensor with negative dimension {min(sizes)}: {sizes}")
    if "stride" in named:
        return hollow(sizes, named["stride"], dtype)
    return hollow_dense(sizes, dtype, named["memory_format"])


def _returned(operator: Operator, arguments: list[Any], fresh: list[Any]) -> list[Any]:
    remaining = iter(fresh)
    return [next(remaining) if position is None else arguments[position] for position in operator.returned_arguments]
