"""The dtypes that CUDA's kernels take and the CPU's refuse. The CPU answers for them in a wider dtype."""

import torch
from torch.utils import _pytree as pytree

WIDER = {torch.bool: torch.uint8}  # and any other real dtype becomes float64


def applies(entry, check, dtype):
    # XLA has no complex32, which is also what a Fourier transform of float16 computes in.
    if dtype == torch.complex32 or (dtype == torch.float16 and entry.name.startswith("fft.")):
        return False
    if check == "cuda_gradients":
        only_cuda = entry.supported_backward_dtypes("cuda") - entry.supported_backward_dtypes("cpu")
        return entry.supports_autograd and dtype in only_cuda
    return dtype in entry.supported_dtypes("cuda") - entry.supported_dtypes("cpu")


def on_the_cpu(op, dtype):
    """A function that gives for CPU tensors of `dtype` what `op` gives on CUDA."""
    wider = WIDER.get(dtype, torch.float64)

    def cast(tree, old, new):
        tree = pytree.tree_map_only(torch.dtype, lambda named: new if named == old else named, tree)
        return pytree.tree_map_only(torch.Tensor, lambda x: x.to(new) if x.dtype == old else x, tree)

    def widened(*arguments, **keywords):
        arguments, keywords = cast((arguments, keywords), dtype, wider)
        return cast(op(*arguments, **keywords), wider, dtype)

    def by_parts(x, *arguments, **keywords):  # no dtype is wider, but nansum and nanmean are linear
        parts = [part.masked_fill(x.isnan(), torch.nan) for part in (x.real, x.imag)]
        keywords = cast(keywords, dtype, dtype.to_real())
        return torch.complex(*(op(part, *arguments, **keywords) for part in parts))

    return by_parts if dtype.is_complex else widened
