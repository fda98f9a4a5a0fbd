"""SmolLM2 answers prompts of different lengths with its usual growing cache. A few programs serve them all."""

import argparse
import copy
import time
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_pjrt

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIRST_PROMPTS = [
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper who is afraid of the dark.",
    "Describe a compiler.",
    "I have eggs, flour, two tomatoes and a little cheese. What could I cook tonight, and how would I go about it?",
    "How does a bicycle stay upright when it moves?",
    "Explain to a child of six what happens to a caterpillar inside its cocoon, in simple words.",
    "Name some rivers of Europe, and describe them.",
    "My laptop gets hot and slow after an hour of work, even when only a browser is open. List the likely causes, "
    "from the most common to the rarest, and say how to check each.",
    "Tell me about Mars, please.",
    "What are the main differences between a list and a tuple in Python?",
]
LATER_PROMPTS = [
    "How do bees make honey?",
    "Write a polite letter to a neighbour whose dog barks all through the night.",
    "Explain tides.",
    "I want to run ten kilometres by next summer, and today I can manage two. Draw up a plan for the first month.",
    "What should I pack for a week of walking in the hills?",
    "Summarize how a seed grows into a tree, from the first root to the first fruit.",
    "Why do we have leap years, and who invented them?",
    "Our team of five keeps missing its deadlines, although everybody works long hours. Suggest three changes that "
    "we could try, and say what each would cost.",
    "Describe the rules of chess.",
    "What is the difference between the weather and the climate of a place?",
]


def answer(model: Any, prompts: list[torch.Tensor], tokens: int) -> tuple[list[list[int]], float]:
    start = time.perf_counter()
    options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False}
    answers = [model.generate(prompt.to(model.device), **options)[0, prompt.shape[1] :].tolist() for prompt in prompts]
    return answers, time.perf_counter() - start


def rounds(count: int = 10, tokens: int = 64) -> Iterator[tuple[str, str]]:
    """For the first prompts and for the later ones: an answer, and how long all of them took."""
    tokenizer, on_cpu = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
    on_device = copy.deepcopy(on_cpu).to("xla")
    options = {"add_generation_prompt": True, "return_tensors": "pt", "return_dict": False}
    for texts in (FIRST_PROMPTS[:count], LATER_PROMPTS[:count]):
        prompts = [tokenizer.apply_chat_template([{"role": "user", "content": text}], **options) for text in texts]
        torch_pjrt.reset_metrics()
        answers, seconds = answer(on_device, prompts, tokens)
        counts = torch_pjrt.metrics()
        expected, cpu_seconds = answer(on_cpu, prompts, tokens)
        assert answers == expected, "the device and the CPU chose different tokens"
        speed = f"{seconds:.1f} s, {cpu_seconds / seconds:.2f}x CPU eager's speed"
        yield tokenizer.decode(answers[0]), f"{speed}, {counts.compiles} compiles, {counts.replays} replays"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=10, choices=range(1, 11), help="in each of the two rounds")
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    options = parser.parse_args()
    for texts, (text, figures) in zip([FIRST_PROMPTS, LATER_PROMPTS], rounds(options.prompts, options.tokens)):
        print(f"> {texts[0]}\n{text}\n\n{options.prompts} prompts: {figures}\n", flush=True)


if __name__ == "__main__":
    main()
