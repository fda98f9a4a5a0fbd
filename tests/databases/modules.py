"""A job for each of a few samples of each module in torch's module_db, in training and in evaluation."""

import copy
import functools
import random

import torch
from databases.comparison import Job, seed_with
from torch.nn.utils.rnn import PackedSequence
from torch.testing._internal.common_modules import module_db
from torch.utils import _pytree as pytree


def jobs(most_samples):
    for entry in module_db:
        for mode in ("train", "eval"):
            seed_with(entry.name)
            samples = entry.module_inputs_func(
                entry, "cpu", torch.float32, requires_grad=True, training=mode == "train"
            )
            numbered = [(number, sample) for number, sample in enumerate(samples) if sample.forward_input]
            random.Random(f"{entry.name} {mode}").shuffle(numbered)
            for number, sample in numbered[:most_samples]:
                yield Job(f"{entry.name} {mode} {number}", functools.partial(_results, entry, sample, mode))


def _copied(value, device):
    if isinstance(value, PackedSequence):
        return value._replace(data=_copied(value.data, "cpu")).to(device)
    if isinstance(value, torch.Tensor):
        return value.detach().to(device, copy=True).requires_grad_(value.requires_grad)
    return value


def _inputs(sample, device):
    given = (sample.forward_input.args, sample.forward_input.kwargs)
    return pytree.tree_map(lambda x: _copied(x, device), given, is_leaf=lambda x: isinstance(x, PackedSequence))


def _results(entry, sample, mode, device):
    args, kwargs = copy.deepcopy((sample.constructor_input.args, sample.constructor_input.kwargs))
    module = entry.module_cls(*args, **kwargs).train(mode == "train")
    if entry.is_lazy:  # its first call draws the weights, which must be the CPU's
        args, kwargs = _inputs(sample, "cpu")
        module(*args, **kwargs)
    args, kwargs = _inputs(sample, device)
    outputs = module.to(device, torch.float32)(*args, **kwargs)
    sources = [x for x in (*pytree.tree_leaves((args, kwargs)), *module.parameters()) if _has_gradient(x)]
    heads = [y for y in pytree.tree_leaves(outputs) if _has_gradient(y)]
    assert all(y.device.type == device for y in heads)
    # Unequal slopes, as the gradient of a softmax's or a normalization's plain sum is zero.
    slopes = [torch.arange(1, y.numel() + 1).cos().view(y.shape).to(y) for y in heads]
    gradients = torch.autograd.grad(heads, sources, slopes, allow_unused=True) if heads else ()
    return {"outputs": outputs, "gradients": gradients, "buffers": dict(module.named_buffers())}


def _has_gradient(value):
    return isinstance(value, torch.Tensor) and value.requires_grad
