"""Resident memory over long runs, and the sizes of the caches at their ends. Linux only."""

import os
from collections.abc import Callable
from pathlib import Path

import torch
from harness import in_new_process, print_table


def training() -> Callable[[int], object]:
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Dropout(), torch.nn.Linear(256, 1)).to("xla")
    optimizer = torch.optim.AdamW(model.parameters())

    def step(_: int) -> None:
        model(torch.randn(32, 64).to("xla")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def ops_with_no_read() -> Callable[[int], object]:
    state = [torch.zeros(128, 128, device="xla")]
    return lambda _: state.append(state.pop() + 1)


def distinct_shapes() -> Callable[[int], object]:
    return lambda n: torch.ones(n % 100 + 1, n // 100 + 1).to("xla").exp().sum().item()


def run(make: Callable[[], Callable[[int], object]], count: int) -> list[object]:
    import torch_pjrt
    from torch_pjrt._device import dispatch
    from torch_pjrt._execute.state import state_of

    step, megabytes = make(), []
    for n in range(count):
        step(n)
        if (n + 1) % (count // 5) == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            megabytes.append(pages * os.sysconf("SC_PAGE_SIZE") >> 20)
    torch_pjrt.sync(wait=True)
    programs = f"{len(state_of(0).programs)} of {state_of(0).programs.limit}"
    signatures = f"{len(dispatch.plans)} of {dispatch.MOST_SIGNATURES}"
    label = f"{make.__name__.replace('_', ' ')}, {os.environ['TORCH_PJRT_MODE']} mode"
    return [label, f"{count:,}", ", ".join(map(str, megabytes)), programs, signatures]


if __name__ == "__main__":
    runs = [(training, 10_000, "auto"), (ops_with_no_read, 100_000, "auto")]
    runs += [(distinct_shapes, 5_000, mode) for mode in ("auto", "compile")]
    print_table(
        ["run", "steps", "MB after each fifth", "programs", "signatures"],
        (in_new_process(run, make, count, TORCH_PJRT_MODE=mode, PYTHONWARNINGS="ignore") for make, count, mode in runs),
    )
