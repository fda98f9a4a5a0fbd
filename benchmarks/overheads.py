"""What the device costs besides the steady step: importing, recording and compiling."""

import tempfile
from collections.abc import Iterator
from importlib import import_module

import torch
from harness import in_new_process, median_seconds, print_table, seconds_of


def import_seconds() -> float:
    return seconds_of(lambda: import_module("torch_pjrt"))


def op_microseconds(device: str) -> float:
    import torch_pjrt

    x = torch.ones(8, 8).to(device)

    def record() -> None:
        for _ in range(100):
            (x @ x + x).tanh().mul_(0.5)

    times = []
    for _ in range(50):
        times.append(seconds_of(record))
        torch_pjrt.sync()
    return sorted(times)[25] / 400 * 1e6


def host_milliseconds(depth: int, device: str) -> float:
    """Recording a training step and handing it to XLA, on tensors too small for the device's time to count."""
    from workloads import Workload

    import torch_pjrt  # noqa: F401

    model = torch.nn.Sequential(*(layer for _ in range(depth) for layer in (torch.nn.Linear(4, 4), torch.nn.Tanh())))
    step = Workload(model, (torch.ones(2, 4),), lambda model, x: model(x).sum(), trains=True).step_on(device)
    step()
    return median_seconds(step, 1.0) * 1e3


def first_steps_seconds(name: str) -> float:
    from workloads import WORKLOADS

    import torch_pjrt  # noqa: F401

    step = WORKLOADS[name]().step_on("xla")
    return seconds_of(lambda: [step() for _ in range(3)])


def lost_seconds(layers: int) -> float:
    """What a small Llama's first 3 training steps take beyond 3 steady ones."""
    from workloads import Workload, hf, next_token_loss

    import torch_pjrt  # noqa: F401

    sizes = {"hidden_size": 96, "intermediate_size": 256, "num_attention_heads": 3, "vocab_size": 512}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=layers, **sizes))
    step = Workload(model, (torch.randint(512, (2, 48)),), next_token_loss, trains=True).step_on("xla")
    return seconds_of(lambda: [step() for _ in range(3)]) - 3 * median_seconds(step, 0.5)


def rows() -> Iterator[tuple[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        first, later = (in_new_process(import_seconds, XDG_CACHE_HOME=folder) for _ in range(2))
        yield "import, after torch: the first, later ones", f"{first:.1f} s, {later:.2f} s"
        cold, warm = (in_new_process(first_steps_seconds, "gpt2_train", TORCH_PJRT_CACHE=folder) for _ in range(2))
        yield "gpt2_train, first 3 steps: cold, from the disk cache", f"{cold:.1f} s, {warm:.1f} s"
        shallow = in_new_process(lost_seconds, 4)
        cold, warm = (in_new_process(lost_seconds, 40, TORCH_PJRT_CACHE=folder) for _ in range(2))
        yield (
            "time lost at a small Llama's start: 4 layers, 40 layers, 40 from the disk cache",
            f"{shallow:.1f} s, {cold:.1f} s, {warm:.1f} s",
        )
    recorded, run = (in_new_process(op_microseconds, device) for device in ("xla", "cpu"))
    yield "one small op: recorded, run by CPU eager", f"{recorded:.1f} µs, {run:.1f} µs"
    shallow, deep, eager = (
        in_new_process(host_milliseconds, *each) for each in [(20, "xla"), (160, "xla"), (20, "cpu")]
    )
    yield (
        "a training step on tiny tensors: 20 layers, 160 layers, 20 on CPU eager",
        f"{shallow:.1f} ms, {deep:.1f} ms, {eager:.1f} ms",
    )


if __name__ == "__main__":
    print_table(["measure", "figure"], rows())
