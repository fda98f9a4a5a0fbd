"""Plans a call by an earlier one that had other sizes, which is far quicker than asking torch again.

This is sound for ops whose checks and results depend only on which sizes are equal, or on which are larger. Two calls
are alike if they agree in that, in their sizes of 1, and in the order of their strides. An analogy is used only once it
has foretold what torch said of another call.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from torch_pjrt._cache import Cache
from torch_pjrt._ir.operators import Operator
from torch_pjrt._ir.plans import OpPlan
from torch_pjrt._ir.resized import Resized
from torch_pjrt._ir.views import View, ranks_of
from torch_pjrt._record.probing.shape_rules import is_elementwise
from torch_pjrt._shim import native

_BY_EQUALITY = frozenset(
    """
    _index_put_impl _log_softmax _log_softmax_backward_data _native_batch_norm_legit _softmax _softmax_backward_data
    _to_copy addmm all amax amin any argmax argmin baddbmm bmm copy cumsum embedding_dense_backward fill flip gelu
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
    views: list[View]  # of the operands
    size_arguments: list[int]


class _Example(NamedTuple):
    likeness: Likeness
    plan: OpPlan
    is_confirmed: bool  # whether the example before it foretold it


_examples = Cache[Hashable, _Example](4096)


@functools.cache
def _comparison_for(op: Operator) -> Callable[[list[int]], Hashable] | None:
    base = op.base.removesuffix("_")
    if op.outs or not (op.name in _WORKED_OUT or base in _BY_EQUALITY or base in _BY_ORDER or is_elementwise(op)):
        return None
    return ranks_of if base in _BY_ORDER else lambda sizes: tuple(map([0, 1, *sizes].index, sizes))


def likeness_of(op: Operator, arguments: Sequence[Any], runtime: Collection[int], context: Hashable) -> Likeness | None:
    """Return what alike calls share, or None for one that must be planned in full. `context` is all else of a plan."""
    if (compare := _comparison_for(op)) is None:
        return None
    work_out = _WORKED_OUT.get(op.name)
    described, sizes, views, size_arguments, storages = list[Any](), list[int](), list[View](), list[int](), set[int]()
    for position, argument in enumerate(arguments):
        described.append(len(argument) if (is_list := type(argument) in (list, tuple)) else None)
        for value in argument if is_list else (argument,):
            if type(value) is int and value > 1 and position not in runtime:
                sizes.append(value)  # even a setting can be the size of a result
                size_arguments += [value] * (is_size := position in op.size_positions)
                described.append(None if is_size and not work_out else value)
            elif not isinstance(value, torch.Tensor):
                described.append(repr(value))
            elif value.is_xla:
                storage, nbytes, _ = native.locate(value)
                if (view := View.of(value, nbytes)).layout is None:
                    return None
                described.append((view.layout, value.get_device(), position in op.weight_positions and view.sizes))
                sizes += view.sizes
                views.append(view)
                storages.add(storage)
            elif value.is_cpu and value.ndim == 0:
                described.append((value.dtype, repr(value.item())))
            else:
                return None
    if not views or (op.written and len(storages) < len(views)):  # overlaps can be errors
        return None
    if (worked_out := work_out(*arguments) if work_out else []) is None or min(worked_out, default=1) < 1:
        return None
    sizes += worked_out
    return Likeness((op, context, tuple(described), compare(sizes)), sizes, views, size_arguments)


def note(likeness: Likeness, plan: OpPlan) -> None:
    """Take a call that was planned in full as the example of its kind."""
    earlier = _examples.find(likeness.key)
    told = _foretold(earlier, likeness) if earlier is not None and earlier.likeness.sizes != likeness.sizes else None
    facts = operator.attrgetter("signature", "sized", "has_checks")
    _examples.put(likeness.key, _Example(likeness, plan, told is not None and facts(told) == facts(plan)))


def by_analogy(likeness: Likeness) -> OpPlan | None:
    """Return a call's plan, if an earlier call tells."""
    example = _examples.find(likeness.key)
    return _foretold(example, likeness) if example is not None and example.is_confirmed else None


def _foretold(example: _Example, likeness: Likeness) -> OpPlan | None:
    old, plan, _ = example
    new_size = {0: 0, 1: 1, **dict(zip(old.sizes, likeness.sizes))}.__getitem__

    def restated(made: View) -> View:
        sizes = tuple(map(new_size, made.sizes))
        runs = dict(zip(_runs(made.sizes, made.moving), _runs(sizes, made.moving)))
        strides = []
        for size, stride in zip(made.sizes, made.strides):
            if size != 1:
                strides.append(runs[stride])
                continue
            # torch gives it the stride of a dense tensor, or copies an operand's.
            pairs = zip(_strides(old.views), _strides(likeness.views))
            (agreed,) = {*(new for was, new in pairs if was == stride), *([runs[stride]] if stride in runs else [])}
            strides.append(agreed)
        return View.fresh(sizes, tuple(strides), made.dtype)

    try:
        views = (*likeness.views, *map(restated, plan.signature.fresh))
    except (KeyError, ValueError):  # a size or a stride has no one explanation
        return None
    return Resized(plan, views, likeness.size_arguments)


def _strides(views: Iterable[View]) -> list[int]:
    return [stride for view in views for stride in view.strides]


def _runs(sizes: Sequence[int], moving: Sequence[int]) -> Iterable[int]:
    """Return the elements that the innermost dimensions span: none of them, one, two and so on."""
    return itertools.accumulate([sizes[dim] for dim in reversed(moving)], operator.mul, initial=1)
