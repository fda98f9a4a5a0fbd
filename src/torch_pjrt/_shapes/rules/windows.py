"""Rules for convolutions and other sliding windows. Their padding is filled with what the op itself pads with."""

from collections.abc import Sequence
from typing import Any

from torch_pjrt._lowering.sizes import varies
from torch_pjrt._shapes.rules import shortcuts
from torch_pjrt._shapes.rules.arithmetic import identity_of
from torch_pjrt._shapes.rules.arrays import Axis, Bounds, NoRule, Padded, bound_of, is_full
from torch_pjrt._shapes.rules.interpreter import Site, rule
from torch_pjrt._shapes.rules.movement import padded_along


def _dilated(size: Any, dilation: int) -> Any:
    return (size - 1) * dilation + 1


def _require_fixed(*settings: Sequence[Any]) -> None:
    if any(varies(*each) for each in settings):
        raise NoRule("the size or the stride of its windows varies")


def _widths(low: int, length: int, windows: Axis, window: int, stride: int) -> tuple[int, int]:
    """Return the op's own padding, such that it has as many windows as their axis has places."""
    return low, (bound_of(windows) - 1) * stride + window - low - length


@rule("conv_general_dilated")
def _convolution(
    site: Site,
    x: Padded,
    kernel: Padded,
    window_strides: Sequence[int],
    padding: Sequence[tuple[Any, Any]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    **_: Any,
) -> Padded:
    bounds, (x_dims, kernel_dims, result_dims) = site.bounds, dimension_numbers
    _require_fixed(window_strides, lhs_dilation, rhs_dilation, [feature_group_count, batch_group_count])
    if feature_group_count > 1:
        _require_fixed([x.shape[x_dims[1]], kernel.shape[kernel_dims[0]]])
    else:
        x, kernel = bounds.matched(x, [x_dims[1]], kernel, [kernel_dims[1]])
    if batch_group_count > 1:
        _require_fixed([x.shape[x_dims[0]], kernel.shape[kernel_dims[0]]])
    x = bounds.filled(bounds.compact(x, x_dims[2:]), x_dims[1:], 0)
    kernel = bounds.filled(bounds.compact(kernel, kernel_dims[2:]), kernel_dims[1:], 0)
    batch = x.axes[x_dims[0]] if batch_group_count == 1 else bounds.axis(site.shape[result_dims[0]])
    axes, widths, dilations = [batch, kernel.axes[kernel_dims[0]]], [], list(lhs_dilation)
    for place, (dim, (low, _high)) in enumerate(zip(x_dims[2:], padding)):
        if varies(low):
            size = low + _dilated(x.shape[dim], dilations[place])
            x = bounds.filled(padded_along(bounds, x, dim, 0, low, dilations[place] - 1, size), [dim], 0)
            low, dilations[place] = 0, 1
        axes.append(bounds.compact_axis(site.shape[result_dims[2 + place]]))
        window = _dilated(kernel.array.shape[kernel_dims[2 + place]], rhs_dilation[place])
        length = _dilated(x.array.shape[dim], dilations[place])
        widths.append(_widths(low, length, axes[-1], window, window_strides[place]))
    geometry = window_strides, widths, dilations, rhs_dilation, dimension_numbers
    settings = feature_group_count, batch_group_count, site.params["precision"], site.results[0].dtype
    if (array := shortcuts.convolution(x.array, kernel.array, *geometry, *settings)) is None:
        array = site.bind(x, kernel, padding=tuple(widths), lhs_dilation=tuple(dilations))
    return Padded(array, tuple(axes[result_dims.index(dim)] for dim in x.dims))


def _slide(
    bounds: Bounds, operands: Sequence[Padded], fills: Sequence[Any], shape: Sequence[Any], params: dict[str, Any]
) -> tuple[list[Padded], tuple[Axis, ...], tuple[tuple[int, int], ...]]:
    """Return the operands made ready, the axes of their windows, and the op's own padding."""
    sizes, strides, padding = params["window_dimensions"], params["window_strides"], params["padding"]
    spread, dilations = (params.get(name, [1] * len(shape)) for name in ("base_dilation", "window_dilation"))
    _require_fixed(sizes, strides, spread, dilations, [low for low, _ in padding])
    dims = [d for d in range(len(shape)) if (sizes[d], strides[d], spread[d], *padding[d]) != (1, 1, 1, 0, 0)]
    ready = [bounds.filled(bounds.compact(x, dims), dims, fill) for x, fill in zip(bounds.aligned(operands), fills)]
    axes, widths = list(ready[0].axes), list(padding)
    for dim in dims:
        axes[dim] = bounds.compact_axis(shape[dim])
        if not is_full(ready[0].axes[dim]) or varies(padding[dim][1]):
            length = _dilated(ready[0].array.shape[dim], spread[dim])
            widths[dim] = _widths(
                padding[dim][0], length, axes[dim], _dilated(sizes[dim], dilations[dim]), strides[dim]
            )
    return ready, tuple(axes), tuple(widths)


@rule("reduce_window_sum reduce_window_max reduce_window_min")
def _reduce_window(site: Site, x: Padded, **params: Any) -> Padded:
    ready, axes, widths = _slide(site.bounds, [x], [identity_of(site.primitive.name, x.dtype)], site.shape, params)
    return Padded(site.bind(*ready, padding=widths), axes)


@rule("reduce_window")
def _general_reduce_window(site: Site, *operands: Padded, **params: Any) -> list[Padded]:
    arrays, starts = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    ready, axes, widths = _slide(site.bounds, arrays, [start.array for start in starts], site.shape, params)
    return [Padded(array, axes) for array in site.bind(*ready, *starts, padding=widths)]
