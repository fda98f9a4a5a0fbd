"""Defines torchvision's `roi_align` and `nms` by their definitions, in plain loops, where it is not installed."""

import itertools
import math

import torch

_SETTINGS = "float spatial_scale, SymInt pooled_height, SymInt pooled_width"
_SIZES = "SymInt batch_size, SymInt channels, SymInt height, SymInt width"
library = torch.library.Library("torchvision", "DEF")
library.define("nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
library.define(f"roi_align(Tensor input, Tensor rois, {_SETTINGS}, int sampling_ratio, bool aligned) -> Tensor")
library.define(
    f"_roi_align_backward(Tensor grad, Tensor rois, {_SETTINGS}, {_SIZES}, int sampling_ratio, bool aligned) -> Tensor"
)


def nms(boxes, scores, threshold):
    if boxes.shape != (len(scores), 4):
        raise RuntimeError("boxes should have 4 elements in dimension 1, and as many rows as there are scores")
    areas, kept = (boxes[:, 2:] - boxes[:, :2]).prod(1), []
    for i in scores.argsort(stable=True, descending=True).tolist():
        shared = (boxes[kept, 2:].minimum(boxes[i, 2:]) - boxes[kept, :2].maximum(boxes[i, :2])).clamp(min=0).prod(1)
        if not ((shared / (areas[kept] + areas[i] - shared)).double() > threshold).any():
            kept.append(i)
    return torch.tensor(kept, dtype=torch.int64)


def _weights(start, end, bins, size, scale, ratio, aligned):
    """Of each pixel along one axis, in each bin."""
    width = max((end - start) * scale, -math.inf if aligned else 1) / bins
    weights, samples = torch.zeros(bins, size), ratio if ratio > 0 else math.ceil(width)
    for place, sample in itertools.product(range(bins), range(samples)):
        point = start * scale - 0.5 * aligned + (place + (sample + 0.5) / samples) * width
        if -1 <= point <= size:
            weights[place] += (1 - (torch.arange(size) - min(max(point, 0), size - 1)).abs()).clamp(min=0) / samples
    return weights


def _maps(boxes, bins, shape, *settings):
    for image, left, top, right, bottom in boxes.tolist():
        rows = _weights(top, bottom, bins[0], shape[2], *settings)
        yield int(image), rows, _weights(left, right, bins[1], shape[3], *settings)


def roi_align(x, boxes, scale, height, width, *settings):
    if x.dtype != boxes.dtype:
        raise RuntimeError("Expected the input and the boxes to have one dtype")
    result = x.new_zeros(len(boxes), x.shape[1], height, width)
    for each, (image, rows, columns) in zip(result, _maps(boxes, (height, width), x.shape, scale, *settings)):
        each += rows @ x[image] @ columns.T
    return result


def roi_align_backward(grad, boxes, scale, height, width, *rest):
    result = grad.new_zeros(rest[:4])
    for each, (image, rows, columns) in zip(grad, _maps(boxes, (height, width), rest[:4], scale, *rest[4:])):
        result[image] += rows.T @ each @ columns
    return result


def _save(ctx, inputs, output):
    x, boxes, *settings = inputs
    ctx.arguments = (boxes, *settings[:3], *x.shape, *settings[3:])


def _backward(ctx, grad):
    return torch.ops.torchvision._roi_align_backward(grad, *ctx.arguments), *[None] * 6


library.impl("nms", nms, "CPU")
library.impl("roi_align", roi_align, "CPU")
library.impl("_roi_align_backward", roi_align_backward, "CPU")
torch.library.register_autograd("torchvision::roi_align", _backward, setup_context=_save, lib=library)
