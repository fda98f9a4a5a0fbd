"""Single kernels on the device beside torch's own on the CPU. Each time includes the call and the wait for it."""

import argparse
import contextlib
import functools
import statistics
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from typing import Any

import torch
import torch.nn.functional as F
from harness import in_turns, keep_freed_memory, median_seconds, print_table, ratios, resident_process, with_spread

Kernel = Callable[[], list[torch.Tensor]]
Case = Callable[[str], Kernel]  # from a device

RUNNERS = {"cpu": {}, "xla": {}, "xla-libraries": {"TORCH_PJRT_LIBRARY_KERNELS": "off"}}


def forward(function: Callable[..., Any], *shapes: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Case:
    def on(device: str) -> Kernel:
        operands = [torch.randn(shape).to(device, dtype) for shape in shapes]
        return lambda: [function(*operands)]

    return on


def with_backward(function: Callable[..., Any], *shapes: tuple[int, ...]) -> Case:
    def on(device: str) -> Kernel:
        operands = [torch.randn(shape).to(device).requires_grad_() for shape in shapes]
        grad = torch.randn(function(*operands).shape).to(device)
        return lambda: [result := function(*operands), *torch.autograd.grad(result, operands, grad)]

    return on


def update(optimizer_type: Callable[..., torch.optim.Optimizer], *shapes: tuple[int, ...]) -> Case:
    def on(device: str) -> Kernel:
        weights = [torch.randn(shape).to(device) for shape in shapes]
        for weight in weights:
            weight.grad = torch.randn(weight.shape).to(device)
        optimizer = optimizer_type(weights, lr=1e-3)
        return lambda: optimizer.step() or weights

    return on


def convolution(
    batch: int, side: int, inputs: int, filters: int, kernel: int, stride: int = 1, groups: int = 1
) -> Case:
    function = functools.partial(F.conv2d, stride=stride, padding=kernel // 2, groups=groups)
    return with_backward(function, (batch, inputs, side, side), (filters, inputs // groups, kernel, kernel))


def cross_entropy(scores: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


ROWS, MAPS, WEIGHTS = (4096, 1024), (16, 64, 56, 56), [(1024, 1024)] * 4 + [(256, 256, 3, 3)] * 8
CASES: dict[str, Case] = {
    "product, 2048 cubed": forward(torch.mm, (2048, 2048), (2048, 2048)),
    "product, 1024 cubed, bfloat16": forward(torch.mm, (1024, 1024), (1024, 1024), dtype=torch.bfloat16),
    "product, 256 rows by a layer": forward(F.linear, (256, 768), (3072, 768), (3072,)),
    "product, 128 rows by a small layer": forward(F.linear, (128, 256), (256, 256)),
    "product, one row by a layer": forward(F.linear, (1, 1024), (8192, 1024)),
    "product, a batch of 48": forward(torch.bmm, (48, 128, 64), (48, 64, 128)),
    "convolution, 7x7 stem": convolution(8, 112, 3, 64, 7, stride=2),
    "convolution, 3x3 on 56x56": convolution(8, 56, 64, 64, 3),
    "convolution, 3x3 on 2x2": convolution(16, 2, 512, 512, 3),
    "convolution, 1x1": convolution(8, 28, 512, 128, 1),
    "convolution, 7x7 depthwise": convolution(8, 28, 192, 192, 7, groups=192),
    "update, AdamW": update(torch.optim.AdamW, *WEIGHTS),
    "update, fused AdamW": update(functools.partial(torch.optim.AdamW, fused=True), *WEIGHTS),
    "update, SGD with momentum": update(functools.partial(torch.optim.SGD, momentum=0.9), *WEIGHTS),
    "norm, layer": with_backward(lambda x, *affine: F.layer_norm(x, x.shape[1:], *affine), ROWS, ROWS[1:], ROWS[1:]),
    "norm, RMS": with_backward(lambda x, weight: F.rms_norm(x, x.shape[1:], weight), ROWS, ROWS[1:]),
    "norm, batch": with_backward(lambda x, *affine: F.batch_norm(x, None, None, *affine, True), MAPS, (64,), (64,)),
    "softmax": with_backward(lambda x: x.softmax(-1), ROWS),
    "softmax, cross entropy": with_backward(cross_entropy, (1024, 8192)),
    "pooling, max": with_backward(lambda x: F.max_pool2d(x, 3, 2, 1), MAPS),
    "sum, of rows": forward(lambda x: x.sum(1), ROWS),
    "sum, of columns": forward(lambda x: x.sum(0), ROWS),
}
_kernels: dict[str, Kernel] = {}  # in a runner's process, the one that is being timed


def prepare(name: str, runner: str) -> list[float]:
    """Returns the norms of its second results."""
    device = "cpu" if runner == "cpu" else "xla"
    if device == "xla":
        import torch_pjrt  # noqa: F401 (it adds the device)
    keep_freed_memory()
    torch.manual_seed(0)
    kernel = CASES[name](device)

    def finish() -> list[torch.Tensor]:
        results = kernel()
        torch.get_device_module(device).synchronize()
        return results

    _kernels["current"] = finish
    finish()
    return [result.detach().cpu().double().norm().item() for result in finish()]


def time_kernel(budget: float) -> float:
    return median_seconds(_kernels["current"], budget, fewest=3)


def take_turn(process: Executor, budget: float) -> float:
    return process.submit(time_kernel, budget).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", "--match", nargs="+", default=[""], help="run the cases whose names hold one of these")
    parser.add_argument("--rounds", type=int, default=3, help="how many turns each runner gets")
    parser.add_argument("--seconds", type=float, default=0.6, help="of timed calls, for each case and runner")
    options, wrong = parser.parse_args(), []

    def rows(processes: dict[str, Executor]) -> Iterator[list[str]]:
        budget = options.seconds / options.rounds
        timers = {runner: functools.partial(take_turn, process, budget) for runner, process in processes.items()}
        for name in (name for name in CASES if any(word in name for word in options.match)):
            norms = {
                each: torch.tensor(process.submit(prepare, name, each).result()) for each, process in processes.items()
            }
            times = in_turns(timers, options.rounds)
            eager, cells = times.pop("cpu"), []
            for runner, seconds in times.items():
                is_right = torch.allclose(norms[runner], norms["cpu"], rtol=1e-3)
                cells.append(with_spread(ratios(eager, seconds)) if is_right else "WRONG")
                wrong.append(not is_right)
            yield [name, f"{statistics.median(eager) * 1e3:.2f}", *cells]

    print("Speed as a multiple of the CPU's. Convolutions, norms, softmax and pooling include their backward pass.\n")
    with contextlib.ExitStack() as stack:
        processes = {each: stack.enter_context(resident_process(["torch"], **RUNNERS[each])) for each in RUNNERS}
        print_table(["kernel", "cpu, ms", *list(RUNNERS)[1:]], rows(processes))
    return int(any(wrong))


if __name__ == "__main__":
    sys.exit(main())
