"""Speed and memory on one GPU beside CUDA eager and Inductor, at sizes that grow with the card's memory."""

import argparse
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf
from harness import in_new_process, median_seconds, peak_megabytes, print_table, seconds_of
from workloads import Workload, class_loss, images, next_token_loss

AIMS = {"eager": 1.3, "inductor": 1.0}  # for the speed of the runner "xla", as a multiple of these
RUNNERS: dict[str, dict[str, Any]] = {
    "eager": {},
    "inductor": {"backend": "inductor"},
    "xla": {},
    "xla+compile": {"backend": "pjrt"},
}
GIB = 2**30


@dataclass(frozen=True)
class Sizes:
    """Each workload names its sizes for a card of 80 GiB."""

    share: float  # of that card
    shrinkage: int = 1  # of widths and lengths, for a CPU

    def count(self, on_full_card: int) -> int:
        return math.ceil(on_full_card * self.share)

    def width(self, full: int) -> int:
        return max(1, full // self.shrinkage)


def llama(sizes: Sizes, layers: int) -> torch.nn.Module:
    widths = {"vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32}
    widths = {name: sizes.width(width) for name, width in (widths | {"num_key_value_heads": 8}).items()}
    config = hf.LlamaConfig(num_hidden_layers=sizes.count(layers), eos_token_id=None, pad_token_id=0, **widths)
    return hf.LlamaForCausalLM(config)


def llama_train(sizes: Sizes) -> Workload:
    tokens = torch.randint(1, sizes.width(32000), (4, sizes.width(2048)))
    return Workload(llama(sizes, 24), (tokens,), next_token_loss, trains=True, autocast=True)


def llama_generate(sizes: Sizes) -> Workload:
    """In float32, as a rounding that changes one token changes all that follow."""
    prompts = torch.randint(1, sizes.width(32000), (8, sizes.width(512)))
    options = {"max_new_tokens": sizes.width(64), "do_sample": False}
    return Workload(llama(sizes, 16), (prompts,), lambda model, x: model.generate(x, **options))


def gpt2_train(sizes: Sizes) -> Workload:
    widths = {"vocab_size": 50257, "n_embd": 768, "n_layer": 12, "n_head": 12}
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = hf.GPT2Config(**{name: sizes.width(width) for name, width in widths.items()}, **dropouts)
    tokens = torch.randint(config.vocab_size, (sizes.count(32), sizes.width(1024)))
    return Workload(hf.GPT2LMHeadModel(config), (tokens,), next_token_loss, trains=True, autocast=True)


def resnet50_train(sizes: Sizes) -> Workload:
    depths, widths = ([*map(sizes.width, full)] for full in ([3, 4, 6, 3], [256, 512, 1024, 2048]))
    model = hf.ResNetForImageClassification(hf.ResNetConfig(depths=depths, hidden_sizes=widths, num_labels=1000))
    count = max(8, sizes.count(768))
    inputs = (images(count, max(64, sizes.width(224))), torch.randint(1000, (count,)))
    return Workload(model, inputs, class_loss, trains=True, autocast=True)


def bert_infer(sizes: Sizes) -> Workload:
    widths = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": 24}
    model = hf.BertModel(hf.BertConfig(**{name: sizes.width(width) for name, width in widths.items()}))
    tokens = torch.randint(30000, (sizes.count(1024), sizes.width(512)))
    return Workload(model, (tokens,), lambda model, x: model(x).pooler_output, autocast=True)


WORKLOADS: dict[str, Callable[[Sizes], Workload]] = {
    make.__name__: make for make in (llama_train, gpt2_train, resnet50_train, bert_infer, llama_generate)
}


@dataclass
class Measurement:
    seconds: float
    first_seconds: float  # of the first three steps
    peak_bytes: int  # in use, as the GPU's allocator counts them. On a CPU, those of the whole process.
    result: list[float]  # of the third step
    tolerance: float
    fallbacks: int = 0

    def agrees_with(self, other: "Measurement") -> bool:
        return math.dist(self.result, other.result) <= self.tolerance * math.hypot(*other.result)


def sizes_for(baseline: str) -> Sizes:
    if baseline == "cpu":
        return Sizes(1 / 512, 16)
    return Sizes(torch.cuda.get_device_properties(0).total_memory / (80 * GIB))


def measure(name: str, runner: str, baseline: str, sizes: Sizes, budget: float) -> Measurement:
    device = "xla" if runner.startswith("xla") else baseline
    if device == "xla":
        import jax

        import torch_pjrt

        if (jax.default_backend() == "cpu") != (baseline == "cpu"):
            raise RuntimeError(f"The baseline runs on {baseline}, but JAX runs on {jax.default_backend()}.")
    torch.manual_seed(0)
    workload, results = WORKLOADS[name](sizes), []
    step = workload.step_on(device, **RUNNERS[runner])
    first = seconds_of(lambda: results.extend(step() for _ in range(3)))
    seconds = median_seconds(step, budget)
    if baseline == "cpu":
        peak = peak_megabytes() << 20
    elif device == "xla":
        peak = jax.local_devices()[0].memory_stats()["peak_bytes_in_use"]
    else:
        peak = torch.cuda.max_memory_allocated()
    fallbacks = sum(torch_pjrt.metrics().fallbacks.values()) if device == "xla" else 0
    tolerance = 5e-2 if workload.autocast and not workload.trains else 5e-3  # a loss averages its roundings away
    return Measurement(seconds, first, peak, results[-1].flatten().tolist(), tolerance, fallbacks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--baseline", choices=["cuda", "cpu"], default="cuda", help="cpu tries it out, at tiny sizes")
    parser.add_argument("-r", "--runners", nargs="*", choices=RUNNERS, default=RUNNERS, help="besides eager and xla")
    parser.add_argument("--seconds", type=float, default=5.0, help="of timed steps, for each runner")
    options = parser.parse_args()
    sizes, runs = in_new_process(sizes_for, options.baseline), {}

    def row(runner: str) -> list[object]:
        arguments = (options.workload, runner, options.baseline, sizes, options.seconds)
        run = runs[runner] = in_new_process(measure, *arguments, XLA_PYTHON_CLIENT_MEM_FRACTION="0.95")
        speed = f"{runs['eager'].seconds / run.seconds:.2f}" if run.agrees_with(runs["eager"]) else "WRONG"
        times = [f"{run.seconds * 1e3:.1f}", speed, f"{run.first_seconds:.1f}"]
        return [runner, *times, f"{run.peak_bytes / GIB:.2f}", run.fallbacks]

    chosen = [runner for runner in RUNNERS if runner in ("eager", "xla", *options.runners)]
    print_table(["runner", "step, ms", "speed", "first 3 steps, s", "peak GiB", "fallbacks"], map(row, chosen))
    if not all(run.agrees_with(runs["eager"]) for run in runs.values()):
        return 1
    for rival in filter(runs.__contains__, AIMS):
        print(f"\nxla has {runs[rival].seconds / runs['xla'].seconds:.2f} times the speed of {rival}.", end=" ")
        print(f"The aim on a GPU is {AIMS[rival]}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
