"""Plans a call by an earlier one that had other sizes, which is far quicker than asking torch again.

This is sound for ops whose checks and results depend only on which sizes are equal, or on which are larger. Two calls
are alike if they agree in that, in their sizes of 1, and in the order of their strides. An analogy is used only once it
has foretold what torch said of another call.
"""

import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from torch_pjrt._cache import Cache
from torch_pjrt._ir.arguments import Constant, Operand, leaves
from torch_pjrt._ir.views import View, dense_tail
from torch_pjrt._lowering.context import Spec
from torch_pjrt._lowering.table import Lowering
from torch_pjrt._record.calls import Call, Effects
from torch_pjrt._record.probing.shape_rules import is_elementwise
from torch_pjrt._shim import native

_BY_EQUALITY = frozenset(
    """
    _index_put_impl _log_softmax _log_softmax_backward_data _native_batch_norm_legit _softmax _softmax_backward_data
    _to_copy addmm all amax amin any argmax argmin baddbmm bmm copy cumsum embedding_dense_backward fill gelu
    gelu_backward index index_add index_put index_select max mean min mm mse_loss mse_loss_backward native_batch_norm
    native_batch_norm_backward native_dropout native_layer_norm native_layer_norm_backward nll_loss_backward
    nll_loss_forward sum zero
    """.split()  # noqa: SIM905
)
_BY_ORDER = frozenset(["gather", "scatter", "scatter_add", "topk"])


def _window_counts(x: torch.Tensor, *settings: Sequence[int]) -> list[int]:
    kernel, stride, padding, dilation = ([*each, *each][:2] for each in settings)
    reaches = [(size - 1) * spread + 1 - 2 * edge for size, spread, edge in zip(kernel, dilation, padding)]
    return [(size - reach) // max(step, 1) + 1 for size, reach, step in zip(x.shape[-2:], reaches, stride)]


def _convolved(x: torch.Tensor, weight: torch.Tensor, _: Any, *options: Any) -> list[int] | None:
    stride, padding, dilation, is_transposed, _, groups = options[:6]
    if is_transposed or x.ndim != 4 or weight.ndim != 4:  # the layout then depends on the kernel that is picked
        return None
    return [weight.shape[1] * groups, *_window_counts(x, weight.shape[2:], stride, padding, dilation)]


def _pooled(x: torch.Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, rounds_up: bool) -> Any:
    return None if rounds_up else _window_counts(x, kernel, stride or kernel, padding, dilation)


def _joined(tensors: Sequence[torch.Tensor], dim: int) -> list[int] | None:
    return [sum([t.shape[dim] for t in tensors])] if all(-t.ndim <= dim < t.ndim for t in tensors) else None


# These ops also go by equality, given the sizes that they work out. Their settings and weights must not change.
_WORKED_OUT: dict[str, Callable[..., list[int] | None]] = {
    "aten::cat": _joined,
    "aten::convolution": _convolved,
    "aten::convolution_backward": lambda _, *arguments: _convolved(*arguments),
    "aten::max_pool2d_with_indices": _pooled,
    "aten::max_pool2d_with_indices_backward": lambda _, *arguments: _pooled(*arguments[:-1]),
}


class Likeness(NamedTuple):
    key: Hashable
    sizes: list[int]
    strides: list[int]


class _Example(NamedTuple):
    likeness: Likeness
    effects: Effects
    has_checks: bool
    is_confirmed: bool  # whether the example before it foretold it


_examples = Cache[Hashable, _Example](4096)


def likeness_of(call: Call, lowering: Lowering) -> Likeness | None:
    """Return what alike calls share, or None for a call that has to be planned in full."""
    op, views = call.operator, [operand.view for operand in call.operands]
    base, work_out = op.base.removesuffix("_"), _WORKED_OUT.get(op.name)
    if not (work_out or base in _BY_EQUALITY or base in _BY_ORDER or is_elementwise(op)) or op.outs:
        return None
    given = [call.arguments[at] if place is None else call.arguments[at][place] for at, place in call.operand_origins]
    if op.written and len({native.locate(tensor)[0] for tensor in given}) < len(given):  # overlaps can be errors
        return None
    if not all(view.numel and len({stride for _, stride in view.steps}) == len(view.steps) for view in views):
        return None
    if (worked_out := work_out(*call.arguments) if work_out else []) is None:
        return None
    sizes, described = [*worked_out, *(size for view in views for size in view.sizes)], list[Any]()
    for position, argument in enumerate(call.template):
        described.append(len(argument) if type(argument) is tuple else None)
        for leaf, value in zip(leaves([argument]), leaves([call.arguments[position]])):
            if type(leaf) is Operand:
                described.append((_layout(leaf.view), position in op.weight_positions and leaf.view.sizes))
            elif type(leaf) is not Constant:
                described.append((leaf.dtype, leaf.tensor_dtype, value.item() if torch.is_tensor(value) else value))
            else:
                is_large = type(value) is int and value > 1
                sizes += [value] * is_large  # even a setting can be the size of a result
                described.append(None if is_large and position in op.size_positions and not work_out else leaf)
    pattern = _ranks(sizes) if base in _BY_ORDER else tuple(map(sizes.index, sizes))
    key = (op, lowering, torch.get_default_dtype(), tuple(described), pattern, tuple([min(size, 2) for size in sizes]))
    return Likeness(key, sizes, [stride for view in views for stride in view.strides])


def _ranks(numbers: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(sorted({0, 1, *numbers}).index, numbers))


def _layout(view: View) -> Hashable:
    return view.dtype, view.conj, view.neg, _ranks(view.strides), dense_tail(view.steps)


def note(likeness: Likeness, effects: Effects, has_checks: bool) -> None:
    """Take a call that was planned in full as the example of its kind."""
    earlier = _examples.find(likeness.key)
    is_confirmed = earlier is not None and _foretold(earlier, likeness) == (effects, has_checks)
    _examples.put(likeness.key, _Example(likeness, effects, has_checks, is_confirmed))


def by_analogy(likeness: Likeness) -> tuple[Effects, bool] | None:
    """Return a call's effects, and whether it has checks, if an earlier call tells."""
    example = _examples.find(likeness.key)
    return _foretold(example, likeness) if example is not None and example.is_confirmed else None


def _foretold(example: _Example, likeness: Likeness) -> tuple[Effects, bool] | None:
    old, effects, has_checks, _ = example
    new_size = {0: 0, 1: 1, **dict(zip(old.sizes, likeness.sizes))}.__getitem__

    def restated(returned: Any) -> Any:
        if type(returned) is not View:
            return returned
        sizes = tuple(map(new_size, returned.sizes))
        runs = dict(zip(_runs(returned.sizes, returned.moving), _runs(sizes, returned.moving)))
        strides = []
        for size, stride in zip(returned.sizes, returned.strides):
            # With a size of 1, torch gives the stride of a dense tensor, or copies an operand's.
            copied = [new for was, new in zip(old.strides, likeness.strides) if was == stride] if size == 1 else []
            (agreed,) = {*copied, *([runs[stride]] if stride in runs else [])}
            strides.append(agreed)
        return View.fresh(sizes, tuple(strides), returned.dtype)

    try:
        results = tuple([spec and Spec(tuple(map(new_size, spec.shape)), spec.dtype) for spec in effects.results])
        return effects._replace(returns=tuple(map(restated, effects.returns)), results=results), has_checks
    except (KeyError, ValueError):  # a size or a stride has no one explanation
        return None


def _runs(sizes: Sequence[int], moving: Sequence[int]) -> Iterable[int]:
    """Return the elements that the innermost dimensions span: none of them, one, two and so on."""
    return itertools.accumulate([sizes[dim] for dim in reversed(moving)], operator.mul, initial=1)
