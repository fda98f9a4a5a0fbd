"""The shapes and dtypes of the results of an op whose dry run stopped early: from its meta kernel, or a rule.

An op has a rule if it has no meta kernel, if that differs from the CPU's, or if it is so common that every program
would wait for the meta kernels to load. A rule takes the leading arguments in the schema's order.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from torch_pjrt._ir.arguments import map_leaves, tensors_in
from torch_pjrt._ir.operators import Operator
from torch_pjrt._private import internals
from torch_pjrt._record.probing.hollow_tensors import hollow_dense

F = TypeVar("F", bound=Callable[..., Any])
_META = torch.device("meta")
_UNREDUCED = 0  # as a loss's `reduction`
# Elementwise ops that lack torch's tag for it.
_UNTAGGED = """
    _add_relu _dirichlet_grad _prelu_kernel _standard_gamma_grad binomial complex floor_divide hardswish
    hardswish_backward hardtanh_backward log_sigmoid_backward polar
"""
_ELEMENTWISE = frozenset(_UNTAGGED.split())
# Their kernels permute or replace the tensors that they allocate.
KNOW_THEIR_STRIDES = frozenset(
    ["_fft_c2c", "_fft_c2r", "_fft_r2c", "convolution", "convolution_backward", "linalg_matrix_exp"]
)

rules: dict[str, Callable[..., Any]] = {}


def is_elementwise(operator: Operator) -> bool:
    return operator.base in _ELEMENTWISE or torch.Tag.pointwise in operator.overload.tags


def broadcast(arguments: Sequence[Any]) -> tuple[int, ...] | None:
    try:
        return np.broadcast_shapes(*(tensor.shape for tensor in tensors_in(arguments)))
    except ValueError:
        return None


def as_returns(operator: Operator, result: Any) -> list[Any]:
    return [result] if len(operator.schema.returns) == 1 else list(result or ())


def from_rule(operator: Operator, arguments: Sequence[Any]) -> list[Any]:
    results = rules[operator.base](*arguments)
    return list(results[: len(operator.schema.returns)]) if isinstance(results, tuple) else [results]


def from_meta(operator: Operator, arguments: Sequence[Any]) -> list[Any]:
    kernel = operator.overload.py_kernels.get(internals.DispatchKey.Meta)
    if kernel is not None and kernel.__module__ == "torch._meta_registrations":
        args, kwargs = operator.keywords(arguments)
        return as_returns(operator, kernel(*args, **kwargs))  # some of these ask which device their tensors are on

    def on_meta(value: Any) -> Any:
        if isinstance(value, Tensor):
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_META)
        return _META if isinstance(value, torch.device) else None if isinstance(value, torch.Generator) else value

    with internals.DisableTorchDispatch():
        return operator(map_leaves(on_meta, arguments))


def _rule(names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        rules.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _like(x: Tensor, sizes: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> Tensor:
    return hollow_dense(x.shape if sizes is None else sizes, dtype or x.dtype)


_rule(
    "_logcumsumexp _masked_softmax _masked_softmax_backward _sample_dirichlet _standard_gamma glu_backward_jvp glu_jvp"
)(lambda x, *_: _like(x))
_rule("fractional_max_pool3d_backward multi_margin_loss_backward multilabel_margin_loss_backward")(
    lambda grad, x, *_: _like(x)
)
_rule(
    "fake_quantize_per_channel_affine_cachemask fake_quantize_per_tensor_affine_cachemask "
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams"
)(lambda x, *_: (_like(x), _like(x, dtype=torch.bool)))
_rule("geqrf")(lambda x, *_: (_like(x), _like(x, [*x.shape[:-2], min(x.shape[-2:])])))
_rule("_histogramdd_from_bin_cts")(lambda x, bins, *_: _like(x, bins))
_rule("_histogramdd_from_bin_tensors")(lambda x, edges, *_: _like(x, [len(each) - 1 for each in edges]))


@_rule("_histogramdd_bin_edges")
def _bin_edges(x: Tensor, bins: Sequence[int], *_: Any) -> list[Tensor]:
    if len(bins) != x.shape[-1]:
        raise RuntimeError(f"histogramdd: expected {x.shape[-1]} counts of bins, got {len(bins)}")
    return [_like(x, [count + 1]) for count in bins]


@_rule("_grouped_mm")
def _grouped_product(a: Tensor, b: Tensor, ends: Tensor, *_: Any) -> Tensor:
    groups = [] if a.ndim != b.ndim else [len(a if a.ndim == 3 else ends)]
    return _like(a, [*groups, a.shape[-2], b.shape[-1]])


@_rule("histogram")
def _histogram(x: Tensor, bins: Tensor | int, *_: Any) -> Any:
    count = bins if isinstance(bins, int) else len(bins) - 1
    return _like(x, [count]), _like(x, [count + 1])


@_rule("mse_loss smooth_l1_loss")
def _elementwise_loss(x: Tensor, target: Tensor, reduction: int, *_: Any) -> Tensor:
    return _like(x, broadcast([x, target]) if reduction == _UNREDUCED else (), torch.result_type(x, target))


@_rule("nll_loss2d_forward")
def _nll_loss2d(x: Tensor, target: Tensor, _weight: Any, reduction: int, *_: Any) -> Any:
    return _like(x, target.shape if reduction == _UNREDUCED else ()), _like(x, ())


@_rule("normal")
def _normal(mean: Tensor | float, spread: Tensor | float, *_: Any) -> Tensor:
    return _like(tensors_in([mean, spread])[0], broadcast([mean, spread]))


@_rule("_aminmax")
def _extremes(x: Tensor, dim: int | None = None, keepdim: bool = False, *_: Any) -> Any:
    sizes = list(x.shape) if isinstance(dim, int) else []
    if sizes and dim is not None:
        sizes[dim % x.ndim : dim % x.ndim + 1] = [1] * keepdim
    return _like(x, sizes), _like(x, sizes)


@_rule("tril_indices")
def _lower_indices(rows: int, columns: int, offset: int, dtype: torch.dtype | None, *_: Any) -> Tensor:
    def triangle(side: int) -> int:
        return max(side, 0) * (side + 1) // 2

    if min(rows, columns) < 0:
        raise RuntimeError(f"row and col must be non-negative, got {rows} and {columns}")
    beyond = triangle(rows + offset - columns) - triangle(offset - columns)
    return hollow_dense([2, triangle(rows + offset) - triangle(offset) - beyond], dtype or torch.int64)


@_rule("triu_indices")
def _upper_indices(rows: int, columns: int, offset: int, dtype: torch.dtype | None, *_: Any) -> Tensor:
    lower = _lower_indices(rows, columns, offset - 1, dtype)
    return _like(lower, [2, rows * columns - lower.shape[1]])


@_rule("repeat")
def _repeat(x: Tensor, repeats: Sequence[int], *_: Any) -> Tensor:
    return _like(x, [size * count for size, count in zip([1] * (len(repeats) - x.ndim) + [*x.shape], repeats)])


@_rule("index_select")
def _index_select(x: Tensor, dim: int, index: Tensor, *_: Any) -> Tensor:
    return _like(x, [index.numel() if d == dim % x.ndim else size for d, size in enumerate(x.shape)])


def _statistics(x: Tensor, sizes: Sequence[int], *parameters: Any) -> tuple[Tensor, Tensor]:
    """A norm's mean and spread have its parameters' dtype."""
    source = next(iter(tensors_in(parameters)), x)
    return _like(source, sizes), _like(source, sizes)


@_rule("native_layer_norm")
def _layer_norm(x: Tensor, normalized: Sequence[int], weight: Any, bias: Any, *_: Any) -> Any:
    return _like(x), *_statistics(x, [*x.shape[: x.ndim - len(normalized)], *[1] * len(normalized)], weight, bias)


@_rule("native_group_norm")
def _group_norm(x: Tensor, weight: Any, bias: Any, batch: int, _channels: int, _area: int, groups: int, *_: Any) -> Any:
    return _like(x), *_statistics(x, [batch, groups], weight, bias)


@_rule("native_batch_norm _native_batch_norm_legit _batch_norm_with_update")
def _batch_norm(x: Tensor, *rest: Any) -> Any:
    is_training = next((value for value in rest if isinstance(value, bool)), True)
    statistics = _statistics(x, [x.shape[1] if is_training else 0], *rest[:4])
    return _like(x), *statistics, _like(x, [0], torch.uint8)


def _convolution_layout(x: Tensor, weight: Tensor, bias: Any, *options: Any) -> Callable[[Sequence[int]], Tensor]:
    """Return a maker of tensors in the memory format of the backend that the CPU picks.

    One dimension is served as two.
    """
    backend = internals.select_conv_backend(_like(x) if x.ndim == 3 else x, weight, bias, *options)
    if x.ndim != 3:
        layout = internals.conv_determine_backend_memory_format(x, weight, backend)
        return lambda sizes: hollow_dense(sizes, x.dtype, layout)
    layout = internals.conv_determine_backend_memory_format(x.unsqueeze(2), weight.unsqueeze(2), backend)
    return lambda sizes: hollow_dense([*sizes[:2], 1, sizes[2]], x.dtype, layout).squeeze(2)


@_rule("convolution _convolution")
def _convolution(x: Tensor, weight: Tensor, bias: Any, *options: Any) -> Tensor:
    stride, padding, dilation, is_transposed, output_padding, groups = options[:6]
    sizes = np.array(x.shape[2:])
    reach = np.multiply(dilation, np.array(weight.shape[2:]) - 1) + 1 - np.multiply(2, padding)
    if is_transposed:
        channels, sizes = weight.shape[1] * groups, (sizes - 1) * stride + reach + output_padding
    else:
        channels, sizes = weight.shape[0], (sizes - reach) // stride + 1
    make = _convolution_layout(_like(x) if x.ndim == 3 else x, weight, bias, *options[:6])
    return make([x.shape[0], channels * bool(x.shape[1]), *sizes.tolist()])


@_rule("convolution_backward")
def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, _bias_sizes: Any, *options: Any) -> Any:
    make, wanted = _convolution_layout(x, weight, None, *options[:6]), options[6]
    results = make(x.shape), make(weight.shape), _like(grad, grad.shape[1:2])
    return tuple(result if is_wanted else None for result, is_wanted in zip(results, wanted))
