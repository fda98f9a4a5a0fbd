"""Which entries of OpInfo are checked, in which runs, and on which samples."""

import copy
import functools
import random
import re

import torch
from opinfo import cuda, edges
from torch.testing._internal import common_methods_invocations as db
from torch.testing._internal.common_utils import set_rng_seed
from torch.utils import _pytree as pytree

ONLY_ON_CUDA = re.compile(r"jiterator|_(flash|efficient)_attention_forward")  # no CPU to compare with
READS_OUTSIDE_ITS_INPUT = re.compile(r"partial_views")
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

# OpInfo seeds and restores the generators around each random op, which would hide the draws and repeat them.
db.wrapper_set_seed = lambda op, *arguments, **keywords: op(*arguments, **keywords)


def name_of(entry):
    return f"{entry.name}.{entry.variant_test_name}".rstrip(".")


@functools.cache
def entries():
    foreach = db.foreach_unary_op_db + db.foreach_binary_op_db + db.foreach_pointwise_op_db
    named = {name_of(entry): entry for entry in db.op_db + foreach + db.foreach_reduce_op_db + db.foreach_other_op_db}
    # OpInfo's own entry calls randn_like.
    named["rand_like"].op = lambda *arguments, **keywords: db.wrapper_set_seed(torch.rand_like, *arguments, **keywords)
    return {
        name: entry
        for name, entry in named.items()
        if not ONLY_ON_CUDA.search(name) and not READS_OUTSIDE_ITS_INPUT.search(name)
    }


def may_draw(entry):
    """Whether to search the entry for both random and other samples. What the CPU does tells which one is which."""
    op = entries()[name_of(entry)].op  # a copy of the entry may have another
    return hasattr(op, "__code__") and "wrapper_set_seed" in op.__code__.co_names


def applies(entry, check, dtype):
    name = name_of(entry)
    if check.startswith("cuda"):
        return cuda.applies(entry, check, dtype)
    if check == "gradients":
        return entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    has_form = {
        "in_place": entry.inplace_variant is not None,
        "out": entry.supports_out and not name.startswith("_foreach"),
        "edges": edges.has_edges(entry, name),
        "errors": entry.error_inputs_func is not None,
        "strided": "as_strided" not in name,  # whose meaning depends on the layout
        "channels_last": "as_strided" not in name and not name.startswith("_foreach"),
        "distribution": may_draw(entry),
    }
    return has_form.get(check, True) and dtype in entry.supported_dtypes("cpu")


def tensors_in(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def samples(entry, check, dtype, seed):
    """The samples that suit `check`, shuffled. It seeds every generator, so earlier jobs have no part in them."""
    set_rng_seed(seed)
    # Not by `sample_inputs`, which takes longer to inspect the stack than we take to compile.
    given = list(entry.sample_inputs_func(entry, "cpu", dtype, check.endswith("gradients")))
    random.Random(seed).shuffle(given)
    for sample in given:
        if check == "in_place" and sample.broadcasts_input:
            continue
        if check == "channels_last" and not any(map(_has_channels, tensors_in((sample.input, sample.args)))):
            continue
        if check == "edges" and isinstance(sample.input, torch.Tensor):
            sample = edges.with_edges(entry, sample)
        if check == "distribution" and len(tensors_in((sample.input, sample.args))) == 1:
            sample = _enlarged(entry, sample)
        yield from _variants(entry, sample)


def _has_channels(tensor):
    """Whether channels_last is a layout of its own for this shape."""
    return tensor.ndim in CHANNELS_LAST and len(tensor) > 0 and tensor.shape[1] > 1 and tensor.shape[2:].numel() > 1


def _variants(entry, sample):
    if entry.name.startswith("_foreach"):
        return [_with_short_lists(sample)]
    if "fractional_max_pool" in entry.name:
        planes = (1, *sample.input.shape)[-2 - (axes := int(entry.name[-2])) : -axes]
        offsets = torch.rand(*planes, axes).mul(0.99).to(sample.input.dtype)
        return [_with(sample, _random_samples=None), _with(sample, _random_samples=offsets)]
    if "multi_head_attention" in entry.name and sample.kwargs["training"]:  # as all its samples for gradients are
        return [sample, _with(sample, training=False)]
    if entry.name == "svd_lowrank" and sample.kwargs["M"] is not None:
        # The answer depends on the draws unless the input less M has rank q.
        left, right = sample.input.detach(), sample.args[0].detach()
        return [_with(sample, M=(left @ torch.randn_like(right).mT).requires_grad_(sample.input.requires_grad))]
    return [sample]


def _with(sample, **keywords):
    sample = copy.copy(sample)
    sample.kwargs = {**sample.kwargs, **keywords}
    return sample


def _enlarged(entry, sample):
    """More rows give more draws for the cost of one call."""
    if not isinstance(sample.input, torch.Tensor) or not sample.input.numel():
        return sample
    rows = torch.atleast_2d(sample.input) if entry.name == "multinomial" else torch.atleast_1d(sample.input)
    sample = _with(sample)
    sample.input = torch.cat([rows] * -(-2048 // rows.numel()))
    return sample


def _with_short_lists(sample):
    """Lists of twenty sizes are there to fill CUDA's launches. Here each size costs a kernel of the same lowering."""
    length = len(sample.input)

    def shorten(value):
        is_per_tensor = isinstance(value, list | tuple) or (isinstance(value, torch.Tensor) and value.ndim == 1)
        return value[:: length // 3] if is_per_tensor and len(value) == length > 6 else value

    sample = _with(sample, **{name: shorten(value) for name, value in sample.kwargs.items()})
    sample.input, sample.args = shorten(sample.input), tuple(map(shorten, sample.args))
    return sample
