"""Puts NaN, infinities, zeros, extremes and ties into OpInfo's samples, whose own values are mild."""

import copy
import re
from math import inf, nan

import torch
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, ReductionOpInfo, UnaryUfuncInfo

REALS = [nan, inf, -inf, 0.0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 1.5, -2.5, 0.1, 1e-8, -1e-8, 41, -41, 1e12, -1e12]
# The CPU's vector and scalar loops disagree with each other on complex numbers that are not finite.
COMPLEX = [complex(real, imaginary) for real in (0, 1, -1, 0.5, -2, 20) for imaginary in (0, 1, -1, 1e-8, -3)]
TAKES_ANY_VALUES = re.compile(
    r"^(cum\w+|logcumsumexp|logsumexp|(arg|m)?sort|kthvalue|(nan)?(median|quantile)|(max|min)\.reduction\w+|aminmax"
    r"|searchsorted|bucketize|isin|histc|lerp|addcmul|addcdiv|clamp|where|renorm|norm)\b"
)
UNDEFINED_OUT_OF_RANGE = {"byte", "char", "short", "int", "long"}


def has_edges(entry, name):
    if name in UNDEFINED_OUT_OF_RANGE:
        return False
    return isinstance(entry, UnaryUfuncInfo | BinaryUfuncInfo | ReductionOpInfo) or bool(TAKES_ANY_VALUES.search(name))


def _values(dtype):
    if dtype.is_complex or dtype.is_floating_point:
        return torch.tensor(COMPLEX if dtype.is_complex else REALS, dtype=dtype)
    limits = torch.iinfo(dtype)
    return torch.tensor([0, 1, -1, 2, -2, 3, -7, 41, 63, 64, limits.max, limits.min]).to(dtype)


def with_edges(entry, sample):
    """An elementwise op gets every value, or every pair. Another gets them here and there."""
    sample, dtype = copy.copy(sample), sample.input.dtype
    values = _values(dtype)
    if isinstance(entry, UnaryUfuncInfo) and not any(map(torch.is_tensor, sample.args)):
        sample.input = values
    elif isinstance(entry, BinaryUfuncInfo):
        left, right = torch.cartesian_prod(values, values).T.contiguous()
        if not (dtype.is_floating_point or dtype.is_complex) and re.search("div|mod|remainder|gcd|lcm", entry.name):
            left, right = (each.clamp(min=values.min() + 1) for each in (left, right))  # the CPU dies of min / -1
            right = right if entry.name in ("gcd", "lcm") else torch.where(right == 0, 1, right)
        if "polynomial" in entry.name:
            right = torch.where(right.isfinite(), right.clamp(-64, 64), right)  # the CPU takes a step for each degree
            left = torch.where(left.isnan(), 0, left)  # and for NaN it returns a variable that it never set
        sample.input, sample.args = left, (right, *sample.args[1:])
    else:
        chosen = values[torch.randint(len(values), sample.input.shape)]
        sample.input = torch.where(torch.rand(chosen.shape) < 0.4, chosen, sample.input)
    return sample
