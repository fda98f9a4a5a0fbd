"""Step time on the device beside the fastest of its peers. A time counts only if its result agrees with eager's.

Each runner has a process of its own. They take turns, and each ratio is between times of the same round.
"""

import argparse
import contextlib
import functools
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path

import limits
import torch
from harness import (
    in_turns,
    keep_freed_memory,
    median_seconds,
    peak_megabytes,
    print_table,
    ratios,
    resident_process,
    seconds_of,
    with_spread,
)
from workloads import TOO_LARGE_FOR_A_CPU, WORKLOADS


@dataclass
class Runner:
    device: str
    backend: str | None = None  # of torch.compile
    keeps_memory: bool = False  # whether it gets the allocator settings that the device makes
    variables: dict[str, str] = field(default_factory=dict)


RUNNERS = {
    "cpu": Runner("cpu"),
    "cpu+malloc": Runner("cpu", keeps_memory=True),
    "inductor": Runner("cpu", "inductor", keeps_memory=True),
    "cuda": Runner("cuda"),
    "cuda+inductor": Runner("cuda", "inductor"),
    "xla": Runner("xla"),
    "xla+auto": Runner("xla", variables={"TORCH_PJRT_MODE": "auto"}),
    "xla-libraries": Runner("xla", variables={"TORCH_PJRT_LIBRARY_KERNELS": "off"}),
    "xla+compile": Runner("xla", "pjrt"),
}
IMPORTED = ["workloads", "transformers.modeling_utils"]  # not torch_pjrt, which reads its variables on import
_steps: list[Callable[[], torch.Tensor]] = []  # in a runner's process, its own


@dataclass
class Measurement:
    first_seconds: float  # of the first three steps
    result: list[float]  # of the third step, which depends on two updates
    fallbacks: int
    seconds: list[float] = field(default_factory=list)  # of a step, in each round
    peak_megabytes: int = 0

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def warm_up(name: str, runner: Runner) -> Measurement:
    if runner.device == "xla":
        import torch_pjrt
    if runner.keeps_memory:
        keep_freed_memory()
    torch.backends.cudnn.allow_tf32 = False  # the device computes float32 convolutions in float32
    torch.manual_seed(0)
    step, results = (
        WORKLOADS[name]().step_on(runner.device, **{"backend": runner.backend} if runner.backend else {}),
        [],
    )
    first = seconds_of(lambda: results.extend(step() for _ in range(3)))
    fallbacks = sum(torch_pjrt.metrics().fallbacks.values()) if runner.device == "xla" else 0
    _steps.append(step)
    return Measurement(first, results[-1].flatten().tolist(), fallbacks)


def time_steps(budget: float) -> float:
    """The first step is left out: it refills the caches, and no work of the step before it is still running."""
    _steps[0]()
    seconds = median_seconds(_steps[0], budget, fewest=1)
    if "torch_pjrt" in sys.modules:
        torch.xla.synchronize()  # or the update would run in the next runner's time
    return seconds


def take_turn(process: Executor, budget: float) -> float:
    return process.submit(time_steps, budget).result()


def measure(name: str, runners: Sequence[str], rounds: int, budget: float) -> dict[str, Measurement]:
    with contextlib.ExitStack() as stack:
        processes = {
            each: stack.enter_context(resident_process(IMPORTED, **RUNNERS[each].variables)) for each in runners
        }
        runs = {each: process.submit(warm_up, name, RUNNERS[each]).result() for each, process in processes.items()}
        timers = {each: functools.partial(take_turn, process, budget / rounds) for each, process in processes.items()}
        for each, seconds in in_turns(timers, rounds).items():
            runs[each].seconds, runs[each].peak_megabytes = seconds, processes[each].submit(peak_megabytes).result()
    return runs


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


def parse_options() -> argparse.Namespace:
    usual = [name for name in WORKLOADS if name not in (*TOO_LARGE_FOR_A_CPU, "gpt2_bf16_train")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-w", "--workloads", nargs="+", choices=WORKLOADS, default=usual)
    parser.add_argument("--baseline", choices=["cpu", "cuda"], default="cpu", help="the device that runs eagerly")
    parser.add_argument(
        "-r",
        "--runners",
        nargs="*",
        choices=RUNNERS,
        default=["cpu+malloc", "inductor", "xla-libraries"],
        help="besides the baseline and xla",
    )
    parser.add_argument("--rounds", type=int, default=3, help="how many turns each runner gets")
    parser.add_argument("--seconds", type=float, default=1.5, help="of timed steps, for each workload and runner")
    parser.add_argument("--chart", type=Path, help="draw the speedups into this image")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    baseline = options.baseline
    runners = [runner for runner in RUNNERS if runner in (baseline, "xla", *options.runners)]
    ours = [runner for runner in runners if RUNNERS[runner].device == "xla"]
    speedups: dict[str, dict[str, float]] = {runner: {} for runner in runners if runner != baseline}
    leads: dict[str, list[float]] = {runner: [] for runner in ours}
    with resident_process(IMPORTED) as process:
        machine = process.submit(limits.Machine.measure, baseline).result()

    def row(name: str) -> list[str]:
        runs = measure(name, runners, options.rounds, options.seconds)
        eager, xla = runs[baseline], runs["xla"]
        right = {runner: run for runner, run in runs.items() if agrees(run.result, eager.result)}
        peer = min((runner for runner in right if runner not in ours), key=lambda runner: runs[runner].median)
        for runner in right.keys() - {baseline}:
            speedups[runner][name] = statistics.median(ratios(eager.seconds, runs[runner].seconds))
        cells = dict.fromkeys(ours, "WRONG")
        for runner in right.keys() & cells.keys():
            by_round, fallbacks = ratios(runs[peer].seconds, runs[runner].seconds), runs[runner].fallbacks
            leads[runner].append(statistics.median(by_round))
            cells[runner] = with_spread(by_round) + (f", {fallbacks} fallbacks" if fallbacks else "")
        with resident_process(IMPORTED) as process:
            least, reason = process.submit(machine.least_seconds, name).result()
        wrong_peers = "".join(f", {runner} WRONG" for runner in runners if runner not in (*right, *ours))
        times = f"{eager.median * 1e3:.1f}", f"{runs[peer].median * 1e3:.1f} ({peer}){wrong_peers}"
        share, memory = f"{least / xla.median:.0%} ({reason})", f"{xla.peak_megabytes} / {eager.peak_megabytes}"
        return [name, *times, *cells.values(), share, f"{xla.first_seconds:.1f}", memory]

    def rows() -> Iterator[list[str]]:
        yield from map(row, options.workloads)
        yield ["geometric mean", "", "", *(mean_of(each) for each in leads.values()), "", "", ""]

    print(f"Speed as a multiple of the fastest peer's: the median of {options.rounds} rounds, and their range.")
    print(f"The limits are {machine}.\n")
    about_xla = ["xla: of the limit", "xla: first 3 steps, s", f"peak host MB: xla / {baseline}"]
    print_table(["workload", f"{baseline}, ms", "fastest peer, ms", *ours, *about_xla], rows())
    means = ", ".join(f"{runner} {mean_of([*by_name.values()])}" for runner, by_name in speedups.items())
    print(f"\nGeometric means, as multiples of {baseline.upper()} eager: {means}.")
    if options.chart:
        draw_chart(speedups, baseline, options.chart)
    return int(any(len(by_name) < len(options.workloads) for by_name in speedups.values()))


def mean_of(values: Sequence[float]) -> str:
    return f"{statistics.geometric_mean(values):.2f}" if values else ""


if __name__ == "__main__":
    sys.exit(main())
