"""Step time on the device beside eager PyTorch and Inductor. A time counts only if its result agrees with eager's."""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from harness import in_new_process, median_seconds, peak_megabytes, print_table, seconds_of
from torch.utils.flop_counter import FlopCounterMode
from workloads import TOO_LARGE_FOR_A_CPU, WORKLOADS

RUNNERS = {
    "cpu": ("cpu", {}),
    "cpu+malloc": ("cpu", {}),  # with the allocator settings that the device makes
    "inductor": ("cpu", {"backend": "inductor"}),
    "cuda": ("cuda", {}),
    "cuda+inductor": ("cuda", {"backend": "inductor"}),
    "xla": ("xla", {}),
    "xla+compile": ("xla", {"backend": "pjrt"}),
}


@dataclass
class Measurement:
    seconds: float
    first_seconds: float  # of the first three steps
    peak_megabytes: int
    result: list[float]  # of the third step, which depends on two updates
    fallbacks: int
    flops: int  # counted for eager runners only


def measure(name: str, runner: str, budget: float) -> Measurement:
    device, compile_options = RUNNERS[runner]
    if device == "xla":
        import torch_pjrt
    if runner == "cpu+malloc":
        from torch_pjrt._runtime import tuning

        tuning.prepare_process("cpu")
    torch.backends.cudnn.allow_tf32 = False  # the device computes float32 convolutions in float32
    torch.manual_seed(0)
    step, results = WORKLOADS[name]().step_on(device, **compile_options), []
    first = seconds_of(lambda: results.extend(step() for _ in range(3)))
    fallbacks = sum(torch_pjrt.metrics().fallbacks.values()) if device == "xla" else 0
    seconds, peak = median_seconds(step, budget), peak_megabytes()
    flops = count_flops(step) if runner in ("cpu", "cuda") else 0
    return Measurement(seconds, first, peak, results[-1].flatten().tolist(), fallbacks, flops)


def count_flops(step: Callable[[], torch.Tensor]) -> int:
    """In matrix products and convolutions."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        step()
    return counter.get_total_flops()


def matmul_rate(side: int) -> float:
    """The FLOP/s of a large float32 product on the device."""
    import torch_pjrt

    a, b = torch.randn(2, side, side).to("xla")
    return 2 * side**3 / median_seconds(lambda: (a @ b, torch_pjrt.sync(wait=True)))


def agrees(found: list[float], expected: list[float]) -> bool:
    return bool(
        torch.dist(torch.tensor(found) * 1.0, torch.tensor(expected) * 1.0)
        <= 2e-3 * (torch.tensor(expected) * 1.0).norm()
    )


def draw_chart(speedups: dict[str, dict[str, float]], baseline: str, path: Path) -> None:
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(name for by_name in speedups.values() for name in by_name))
    figure = Figure((9, 4), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(speedups)
    for place, (runner, by_name) in enumerate(speedups.items()):
        positions = [names.index(name) - 0.4 + (place + 0.5) * width for name in by_name]
        axes.bar(positions, list(by_name.values()), width, label=runner)
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(names)), names, rotation=30, ha="right")
    axes.set_ylabel(f"speed, as a multiple of {baseline.upper()} eager")
    axes.legend(ncols=len(speedups), frameon=False)
    axes.margins(y=0.15)
    figure.savefig(path, dpi=110)


def main() -> int:
    usual = [name for name in WORKLOADS if name not in TOO_LARGE_FOR_A_CPU]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-w", "--workloads", nargs="+", choices=WORKLOADS, default=usual)
    parser.add_argument("--baseline", choices=["cpu", "cuda"], default="cpu", help="the device that runs eagerly")
    parser.add_argument(
        "-r",
        "--runners",
        nargs="*",
        choices=RUNNERS,
        default=["cpu+malloc", "inductor", "xla+compile"],
        help="besides the baseline and xla",
    )
    parser.add_argument("--seconds", type=float, default=3.0, help="of timed steps, for each workload and runner")
    parser.add_argument("--chart", type=Path, help="draw the speedups into this image")
    options = parser.parse_args()
    baseline = options.baseline
    runners = [runner for runner in RUNNERS if runner in ("xla", *options.runners) and runner != baseline]
    speedups: dict[str, dict[str, float]] = {runner: {} for runner in runners}
    rate = in_new_process(matmul_rate, 2048 if baseline == "cpu" else 8192)

    def rows() -> Iterator[list[str]]:
        for name in options.workloads:
            runs = {runner: in_new_process(measure, name, runner, options.seconds) for runner in [baseline, *runners]}
            eager, xla, cells = runs[baseline], runs["xla"], []
            for runner in runners:
                if agrees(runs[runner].result, eager.result):
                    speedups[runner][name] = eager.seconds / runs[runner].seconds
                cell = f"{speedups[runner][name]:.2f}" if name in speedups[runner] else "WRONG"
                cells.append(cell + (f" ({runs[runner].fallbacks} fallbacks)" if runs[runner].fallbacks else ""))
            share = eager.flops / rate / xla.seconds
            memory = f"{xla.peak_megabytes} / {eager.peak_megabytes}"
            yield [name, f"{eager.seconds * 1e3:.1f}", *cells, f"{share:.0%}", f"{xla.first_seconds:.1f}", memory]
        means = [
            f"{statistics.geometric_mean(by_name.values()):.2f}" if by_name else "" for by_name in speedups.values()
        ]
        yield ["geometric mean", "", *means, "", "", ""]

    print(f"Speed as a multiple of {baseline.upper()} eager. The float32 matmul limit is {rate / 1e9:.0f} GFLOP/s.\n")
    about_xla = ["xla: of the limit", "xla: first 3 steps, s", f"peak host MB: xla / {baseline}"]
    print_table(["workload", f"{baseline}, ms", *runners, *about_xla], rows())
    if options.chart:
        draw_chart(speedups, baseline, options.chart)
    return int(any(len(by_name) < len(options.workloads) for by_name in speedups.values()))


if __name__ == "__main__":
    sys.exit(main())
