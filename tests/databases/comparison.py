"""A job, and how its results on the device are held against the CPU's."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

import torch_pjrt


@dataclass(frozen=True)
class Job:
    name: str
    results: Callable[[str], Any]  # from a device's name to a pytree
    tolerance: float = 1e-4  # both relative and absolute


def seed_with(text):
    """A job's inputs depend on its name alone, so it does the same in any slice as in a run of all."""
    torch.manual_seed(zlib.crc32(text.encode()))


def check(job):
    """Raise unless the device gives the CPU's results, with no fallback."""

    def run(device):
        seed_with(job.name)
        leaves, _ = pytree.tree_flatten_with_path(job.results(device))
        return {pytree.keystr(path): leaf for path, leaf in leaves}

    torch_pjrt.reset_metrics()
    expected, found = run("cpu"), pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), run("xla"))
    assert not torch_pjrt.metrics().fallbacks, f"fell back: {torch_pjrt.metrics().fallbacks}"
    assert expected, "there are no results"
    torch.testing.assert_close(found, expected, rtol=job.tolerance, atol=job.tolerance, equal_nan=True)
