"""The time of a generated token, beside eager, Inductor and llama.cpp. In brackets is the time lost at the start."""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf
from harness import in_new_process, print_table, seconds_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
TINY = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
RUNNERS = ["eager", "inductor", "xla", "xla-static"]
WEIGHTS = ["float32", "bfloat16", "int8", "int4"]
PROMPTS, TOKENS = (32, 24, 28, 20, 30, 26, 22, 27), 48
LIKELY = 0.5  # how far below the best score a token's may be. Rounding can tip a near tie.


@dataclass(frozen=True)
class Setup:
    model: str  # a name on the hub, "random" for one of that default's shape, or "tiny" for its depth alone
    weights: str
    baseline: str

    def load(self, device: str) -> Any:
        dtype = torch.float32 if self.weights == "float32" else torch.bfloat16
        torch.manual_seed(0)
        if self.model in ("random", "tiny"):
            sizes: Any = SIZES | {"vocab_size": 49152} if self.model == "random" else TINY | {"vocab_size": 256}
            model = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=30, tie_word_embeddings=True, **sizes)).to(
                dtype
            )
        else:
            model = hf.AutoModelForCausalLM.from_pretrained(self.model, dtype=dtype)
        if device == "xla":
            import torch_pjrt  # noqa: F401
        model.eval().to(device)
        if self.weights in ("int8", "int4"):
            from torchao import quantization as ao

            in_groups = ao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=ao.PerGroup(32))
            ao.quantize_(model, ao.Int8WeightOnlyConfig() if self.weights == "int8" else in_groups)
        return model


def measure(setup: Setup, runner: str) -> tuple[list[float], list[int]]:
    """Return the seconds of each call, and the last one's text."""
    model, text = setup.load("xla" if runner.startswith("xla") else setup.baseline), list[int]()
    options: dict[str, Any] = {
        "min_new_tokens": TOKENS,
        "max_new_tokens": TOKENS,
        "do_sample": False,
        "pad_token_id": 0,
    }
    if runner in ("inductor", "xla-static"):
        options["cache_implementation"] = "static"
    if runner == "inductor":
        options["compile_config"] = hf.CompileConfig()
        options["compile_config"]._compile_all_devices = True

    def complete(length: int) -> None:
        prompt = torch.arange(100, 100 + length)[None].to(model.device)
        text[:] = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0].tolist()

    return [seconds_of(lambda: complete(length)) for length in PROMPTS], text  # noqa: B023


def is_likely(model: Any, text: list[int]) -> bool:
    with torch.no_grad():
        scores = model(torch.tensor([text]).to(model.device)).logits[0, -TOKENS - 1 : -1].float()
    scores[:, model.generation_config.eos_token_id] = -torch.inf
    return bool((scores.amax(1) - scores[range(TOKENS), text[-TOKENS:]]).max() < LIKELY)


def llama_cpp_seconds(file: str) -> float:
    """Of one token, with no prompt."""
    command = [
        "llama-bench",
        "-m",
        file,
        "-p",
        "0",
        "-n",
        str(TOKENS),
        "-t",
        str(torch.get_num_threads()),
        "-o",
        "json",
    ]
    return 1 / json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[0]["avg_ts"]


def tokens_a_second(setup: Setup, device: str) -> float:
    """Of continuous batching with its default settings, for 16 requests of mixed lengths, once it is warm."""
    model, r = setup.load(device), random.Random(0)
    options = hf.GenerationConfig(max_new_tokens=32, do_sample=False, eos_token_id=-1, pad_token_id=0)

    def serve() -> None:
        prompts = [[r.randrange(100, 250) for _ in range(r.randint(8, 64))] for _ in range(16)]
        assert len(model.generate_batch(prompts, options, progress_bar=False)) == 16

    times = [seconds_of(serve) for _ in range(8 if device == "xla" else 4)]
    return 16 * 32 / statistics.median(times[-3:])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help='a name on the hub, "random" or "tiny"')
    parser.add_argument("--weights", nargs="+", default=WEIGHTS[:1], choices=WEIGHTS)
    parser.add_argument("-r", "--runners", nargs="+", default=RUNNERS, choices=RUNNERS)
    parser.add_argument("--baseline", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--gguf", nargs="*", default=[], help="the same model for llama-bench, if that is installed")
    parser.add_argument("--batching", action="store_true", help="time generate_batch instead")
    options, wrong = parser.parse_args(), []

    def row(weights: str) -> list[str]:
        setup = Setup(options.model, weights, options.baseline)
        if options.batching:
            rates = (in_new_process(tokens_a_second, setup, d, TORCH_PJRT_MODE="auto") for d in (setup.baseline, "xla"))
            return [weights, *(f"{rate:.0f}" for rate in rates)]
        reference, cells = setup.load(setup.baseline), [weights]
        for runner in options.runners:
            seconds, text = in_new_process(measure, setup, runner, TORCH_PJRT_MODE="auto")
            steady = statistics.median(seconds[len(seconds) // 2 :])
            lost = max(0, sum(seconds) - len(seconds) * steady)
            wrong.append(not is_likely(reference, text))
            cells.append("WRONG" if wrong[-1] else f"{steady / TOKENS * 1e3:.1f} ms ({lost:.0f} s)")
        return cells

    print_table(
        ["weights", *(["eager, tokens/s", "xla"] if options.batching else options.runners)], map(row, options.weights)
    )
    for file in options.gguf if shutil.which("llama-bench") else ():
        print(f"llama.cpp, {file}: {llama_cpp_seconds(file) * 1e3:.1f} ms")
    return int(any(wrong))


if __name__ == "__main__":
    sys.exit(main())
