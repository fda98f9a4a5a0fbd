"""Runs torch's CPU ops with other rounding errors than their own, as another platform might make."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from torch_pjrt._private import internals
from torch_pjrt._private.internals import pytree
from torch_pjrt._runtime import client

_ULPS = {2: 2, 4: 24, 8: 64}  # by which an op may be off, by the size of its dtype
# These give the same bits on every platform, and so do views, and ops whose results are not floats.
_EXACT = frozenset(
    """
    _to_copy _unsafe_view amax amin aminmax cat ceil clamp clamp_max clamp_min clone constant_pad_nd copy cummax
    cummin embedding empty empty_like empty_strided fill flip floor full full_like gather index index_select
    masked_fill max maximum min minimum neg new_empty new_empty_strided new_zeros ones ones_like relu repeat roll round
    scalar_tensor select_backward sign slice_backward sort stack threshold_backward topk tril triu trunc where zero
    zeros zeros_like
    """.split()  # noqa: SIM905
)
_EXACT_IF_REAL = frozenset(["abs", "sgn", "add", "sub", "rsub", "mul"])
# Whether these overflow or underflow depends on the order and the width of their sums.
_PRODUCTS = frozenset(["mm", "bmm", "addmm", "mv", "dot"])
_PLAIN_SUMS = frozenset(["sum", "mean", "cumsum"])
_SUMS = _PRODUCTS | _PLAIN_SUMS | {"_softmax_backward_data", "_log_softmax_backward_data"}
_SQUARES = frozenset(
    ["var", "std", "var_mean", "linalg_vector_norm", "native_layer_norm", "native_layer_norm_backward"]
)
# The trials that stand for something else than rounding.
_OTHER_ZERO, _OVERFLOW, _UNDERFLOW, _IN_FLOAT32, _PRECISE = range(5)
_LOGS = frozenset(["_log_softmax", "logsumexp"])  # their error is a share of the 1 in their sum
_CHOICES = frozenset("amax amin clamp clamp_max clamp_min max maximum min minimum relu".split())  # noqa: SIM905
_HALVES = (torch.float16, torch.bfloat16)
_CANCELS = frozenset(["gelu", "gelu_backward", "silu_backward"])  # their error is a share of the first operand


def as_reals(x: torch.Tensor) -> torch.Tensor:
    x = torch.view_as_real(x.detach().resolve_conj()) if x.is_complex() else x.detach()
    return x.double() if x.is_floating_point() else x.long()


def is_inexact(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex()) and value.itemsize > 1


class Jitter(internals.TorchDispatchMode):
    """Moves the operands and the results of each op that rounds in its own way."""

    def __init__(self, trial: int) -> None:
        super().__init__()
        self._trial, self._generator = trial, torch.Generator().manual_seed(trial)
        self._frequency = 1e9 * (1 + torch.rand((), dtype=torch.float64, generator=self._generator).item())
        self.has_moved = False
        self._unsure = WeakIdKeyDictionary()  # the storages whose values depend on one that was moved

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__.removesuffix("_"), kwargs or {}
        operands = filter(is_inexact, pytree.tree_leaves(args))
        is_unsure = any(each.untyped_storage() in self._unsure for each in operands)
        is_rounded_once = _is_exact_arithmetic(name, args, kwargs)
        is_exact = op.is_view or name in _EXACT or is_rounded_once
        results = self._run(op, name, args, kwargs, is_exact)
        if is_rounded_once and is_unsure and is_inexact(results) and self._trial > _PRECISE:
            self._move_result(results, results, ulps=1)  # other operands would round otherwise
        if is_unsure or not is_exact:
            self._unsure.update(
                {each.untyped_storage(): True for each in filter(is_inexact, pytree.tree_leaves(results))}
            )
        return results

    def _run(self, op: Any, name: str, args: Any, kwargs: dict[str, Any], is_exact: bool) -> Any:
        if self._trial == _PRECISE:
            self.has_moved = True
            return _precisely(op, name, args, kwargs)
        if self._trial % 2 == 0 and _has_number_beside_half(name, args, kwargs):
            self.has_moved = True
            return _in_float32(op, args, kwargs)
        if self._trial == _OTHER_ZERO and name in _CHOICES:  # between 0.0 and -0.0, either may win
            results, self.has_moved = op(*args, **kwargs), True
            for result in filter(is_inexact, pytree.tree_leaves(results)):
                result.copy_(result.where(result != 0, -result))
            return results
        if is_exact:
            return op(*args, **kwargs)
        named = dict(zip((each.name for each in op._schema.arguments), args)) | kwargs
        written = [named.get(each.name) for each in op._schema.arguments if each.alias_info]
        targets = list(filter(is_inexact, pytree.tree_leaves(written)))

        def moved(x: torch.Tensor) -> torch.Tensor:
            return x if any(x is each for each in targets) else self._moved_operand(x, name)

        results = op(*pytree.tree_map_only(is_inexact, moved, args), **kwargs)
        # Some of the CPU's kernels for half precision lose tiny values, or pad an infinity with zeros.
        is_simple = (name in _PRODUCTS or torch.Tag.pointwise in op.tags) and not (targets or kwargs)
        if self._trial == _IN_FLOAT32 and is_simple and getattr(results, "dtype", None) in _HALVES:
            results.copy_(op(*pytree.tree_map_only(is_inexact, torch.Tensor.float, args)))
        for result in targets or filter(is_inexact, pytree.tree_leaves(results)):
            if self._trial != _UNDERFLOW:  # or a sum that has become zero would not stay so
                self._move_result(result, _scale_of_error(name, args, result))
        return results

    def _step(self, x: torch.Tensor) -> float:
        """Some trials move a value only to its neighbours, or they would seldom make it equal to one."""
        limits, is_fine = torch.finfo(x.dtype), self._trial > _PRECISE and self._trial % 3 == 0
        return limits.eps * (1 if is_fine else _ULPS[limits.bits // 8])

    def _moved_operand(self, x: torch.Tensor, name: str) -> torch.Tensor:
        """Equal elements stay equal, so that a constant still has no variance."""
        limits, wide = torch.finfo(x.dtype), _wide(x)
        reals, sums_in = as_reals(wide), torch.finfo(torch.promote_types(x.dtype, torch.float32))
        mantissas = torch.frexp(reals.nan_to_num(0, 0, 0)).mantissa
        moved = (reals * (1 + torch.sin(mantissas * self._frequency) * self._step(x))).clamp(limits.min, limits.max)
        if self._trial in (_OVERFLOW, _UNDERFLOW) and (name in _SUMS or name in _SQUARES):
            largest = sums_in.max / max(1, x.numel()) if name in _PLAIN_SUMS else sums_in.max**0.5 / 1e3
            is_huge = moved.abs() > largest  # the CPU may have overflowed, or the device
            moved = torch.where(is_huge, torch.nan if self._trial == _OVERFLOW else 0, moved)
        if self._trial == _UNDERFLOW and name in _SQUARES:
            moved = torch.where(moved.abs() < sums_in.tiny**0.5 * 1e3, 0, moved)
        moved, self.has_moved = torch.where(reals.isfinite(), moved, reals), True
        return (torch.view_as_complex(moved.contiguous()) if x.is_complex() else moved).to(x.dtype)

    def _move_result(self, result: torch.Tensor, scale: torch.Tensor, ulps: int | None = None) -> None:
        wide = _wide(result)
        size = wide.abs().maximum(_wide(scale).abs()) + torch.finfo(result.dtype).tiny
        ups, downs = torch.rand(2, *wide.shape, dtype=wide.dtype, generator=self._generator)
        step = self._step(result) if ulps is None else ulps * torch.finfo(result.dtype).eps
        result.copy_(wide + (ups - downs) * size.nan_to_num(0, 0, 0) * step)
        self.has_moved = True


def _scale_of_error(name: str, args: Sequence[Any], result: torch.Tensor) -> torch.Tensor:
    if name == "native_layer_norm_backward" and result.shape == args[0].shape:
        return args[0] * args[4]  # the gradient and the inverse deviation, from which its means are taken off
    return args[0] if name in _CANCELS else result.new_ones(()) if name in _LOGS else result


def _precisely(op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Some of the CPU's kernels are further from the exact result than a change of their operands would show."""
    results = op(*args, **kwargs)
    names_a_dtype = any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values()))
    is_rounded = name in _SUMS or name in _SQUARES or (torch.Tag.pointwise in op.tags and name not in _EXACT)
    if is_rounded and not (op._schema.is_mutable or names_a_dtype):
        precise = _PRECISE_FORMS.get(name, op)(*pytree.tree_map_only(is_inexact, _wide, args), **kwargs)
        for result, better in zip(pytree.tree_leaves(results), pytree.tree_leaves(precise)):
            if is_inexact(result):
                result.copy_(better)
    return results


def _layer_norm(x: torch.Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> torch.Tensor:
    variance, mean = torch.var_mean(x, list(range(-len(shape), 0)), correction=0, keepdim=True)
    return (x - mean) * (variance + eps).rsqrt() * (1 if weight is None else weight) + (0 if bias is None else bias)


# BLAS adds one term at a time. The CPU's layer norm scales an element and the mean apart, and then subtracts.
_PRECISE_FORMS: dict[str, Any] = {"dot": lambda a, b: (a * b).sum(), "native_layer_norm": _layer_norm}


def _has_number_beside_half(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """The CPU rounds the number to half precision first. CUDA and this device do not."""
    if name not in ("add", "sub", "rsub", "mul", "div") or "rounding_mode" in kwargs or "out" in kwargs:
        return False
    return any(not torch.is_tensor(x) or x.ndim == 0 for x in args[:2]) and torch.result_type(*args[:2]) in _HALVES


def _in_float32(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
    dtype = torch.result_type(*args[:2])
    operands = [(x.to(dtype) if x.ndim else x).float() if torch.is_tensor(x) else x for x in args]
    result = op(*operands, **kwargs).to(dtype)
    return args[0].copy_(result) if op._schema.is_mutable else result


def _is_exact_arithmetic(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    is_rounded_once = name in _EXACT_IF_REAL or (name == "div" and client.platform().has_fast_exact_division)
    is_real = not any(torch.is_tensor(x) and x.is_complex() for x in args)
    if name == "mul" and is_real and all(_is_whole(x) for x in args):  # LLVM may merge this into the sum that reads it
        return bool((torch.as_tensor(args[0]).double() * args[1]).abs().le(2**24).all())
    return is_rounded_once and is_real and len(args) <= 2 and kwargs.get("alpha", 1) == 1


def _is_whole(x: Any) -> bool:
    """Return whether it may have been cast from integers, and so be known not to be NaN."""
    return bool((torch.as_tensor(x).double().frac() == 0).all())


def _wide(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.complex128 if x.is_complex() else torch.float64).resolve_conj()
