"""Causal attention, forward and backward: its time and its peak memory beside the CPU's.

Each runner has a process of its own. They take turns, so that a machine whose speed drifts treats them alike.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from harness import print_table, seconds_of

HEADS, WIDTH = 8, 64
RUNNERS = {"CPU eager": ("cpu", "on"), "xla": ("xla", "on"), "xla, no library kernels": ("xla", "off")}
_tensors: list[torch.Tensor] = []
_resident_at_start = 0


def megabytes(field: str) -> int:
    """Linux only."""
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) // 1024


def prepare(device: str, library_kernels: str, tokens: int, dtype: str) -> None:
    global _resident_at_start
    if device == "xla":
        os.environ.update(TORCH_PJRT_MODE="compile", TORCH_PJRT_CACHE="off", TORCH_PJRT_LIBRARY_KERNELS=library_kernels)
        import torch_pjrt  # noqa: F401

    for length in (16, tokens):  # the first loads the libraries, which are not attention's memory
        _resident_at_start = megabytes("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        shape = (1, HEADS, length, WIDTH)
        _tensors[:] = [torch.randn(shape, dtype=getattr(torch, dtype)).to(device).requires_grad_() for _ in range(4)]
        step()
        step()


def step() -> None:
    *operands, grad = _tensors
    out = torch.nn.functional.scaled_dot_product_attention(*operands, is_causal=True)
    _kept = torch.autograd.grad(out, operands, grad)
    if out.is_xla:
        torch.xla.synchronize()


def growth() -> int:
    return megabytes("VmHWM") - _resident_at_start


def rows(tokens: int, dtype: str, rounds: int) -> Iterator[list[str]]:
    with contextlib.ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in RUNNERS}
        for name, pool in pools.items():
            pool.submit(prepare, *RUNNERS[name], tokens, dtype).result()
        turns = [[1000 * pool.submit(seconds_of, step).result() for pool in pools.values()] for _ in range(rounds)]
        for (name, pool), times in zip(pools.items(), zip(*turns)):
            time = f"{statistics.median(times):,.1f} ({min(times):,.1f} to {max(times):,.1f})"
            speed = statistics.median(turn[0] / own for turn, own in zip(turns, times))
            yield [f"{tokens:,}", name, time, f"{speed:.2f}", f"{pool.submit(growth).result():,}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024, 10240])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print_table(
        ["tokens", "runner", "median ms (range)", "times the CPU's speed", "peak MB, tensors included"],
        (row for tokens in options.tokens for row in rows(tokens, options.dtype, options.rounds)),
    )
