"""Train a small transformer on batches of changing length, and generate text with it, on the CPU and on xla.

The same code runs on both devices. It pads nothing, and has no barrier and no call to compile. The text is that of
Python's own help().
"""

import argparse
import copy
import random
import re
import statistics
import time
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import nn

import torch_pjrt

WIDTH, HEADS, LAYERS, BATCH = 256, 4, 2, 32
SHORTEST, LONGEST = 40, 72
PROMPTS = ["The statement ", "A class ", "If the value "]
SAMPLES = 16  # of each prompt, of which one is shown
T = TypeVar("T")


class CharacterModel(nn.Module):
    def __init__(self, alphabet_size: int) -> None:
        super().__init__()
        self.characters, self.positions = nn.Embedding(alphabet_size, WIDTH), nn.Embedding(LONGEST, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, LAYERS, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, alphabet_size)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        length = text.shape[1]
        x = self.characters(text) + self.positions(torch.arange(length, device=text.device))
        mask = nn.Transformer.generate_square_subsequent_mask(length, text.device)
        return self.head(self.layers(x, mask, is_causal=True))


def train(model: nn.Module, batches: list[torch.Tensor], device: str) -> Iterator[float]:
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=len(batches))
    for batch in batches:
        batch = batch.to(device)
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        yield loss.item()


@torch.no_grad()
def generate(model: nn.Module, prompt: torch.Tensor, device: str) -> Iterator[int]:
    texts = prompt.repeat(SAMPLES, 1).to(device)
    while texts.shape[1] < LONGEST:
        chosen = torch.multinomial((model(texts)[:, -1] / 0.5).softmax(-1), 1)
        texts = torch.cat([texts, chosen], 1)
        yield chosen[0].item()


def timed(steps: Iterator[T]) -> Iterator[tuple[T, float]]:
    start = time.perf_counter()
    for result in steps:
        yield result, time.perf_counter() - start
        start = time.perf_counter()


def report(what: str, lengths: int, on_device: list[float], on_cpu: list[float]) -> None:
    counts = torch_pjrt.metrics()
    device_ms, cpu_ms = (1e3 * statistics.median(times) for times in (on_device, on_cpu))
    print(f"  median {what}: {device_ms:.1f} ms on xla, {cpu_ms:.1f} ms in CPU eager ({cpu_ms / device_ms:.2f}x)")
    print(f"  in all: {sum(on_device):.1f} s on xla, of which {counts.compile_seconds:.1f} s went to compiling")
    print(f"  {lengths} lengths took {counts.compiles} compiles and {counts.disk_hits} programs from the disk cache")
    print(f"  ops that fell back to the CPU: {len(counts.fallbacks)}")
    torch_pjrt.reset_metrics()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    if steps < 5:
        parser.error("--steps must be at least 5")
    text = re.sub(r"[^A-Za-z.,]+", " ", " ".join(topics.values()))
    alphabet = sorted(set(text))
    data, *prompts = (torch.tensor([alphabet.index(character) for character in each]) for each in [text, *PROMPTS])
    torch.manual_seed(0)
    lengths = random.Random(0).choices(range(SHORTEST, LONGEST + 1), k=steps)
    batches = [data.unfold(0, n + 1, 1)[torch.randint(len(data) - n, (BATCH,))] for n in lengths]
    model = CharacterModel(len(alphabet))

    print(f"Training on xla ({torch.xla.get_device_name()}), with {SHORTEST} to {LONGEST} characters in a row")
    on_cpu = [seconds for _, seconds in timed(train(copy.deepcopy(model), batches[:30], "cpu"))]
    on_device = []
    for step, (loss, seconds) in enumerate(timed(train(model.to("xla"), batches, "xla")), 1):
        on_device.append(seconds)
        if step in (1, steps) or step % 50 == 0:
            print(f"  step {step:3}: length {lengths[step - 1]}, loss {loss:.2f}", flush=True)
    report("step", len(set(lengths)), on_device, on_cpu)

    print(f"Generating {SAMPLES} samples at once, with one more character in each call")
    on_cpu, on_device = [], []
    for prompt in prompts:
        characters, times = zip(*timed(generate(model.eval(), prompt, "xla")))
        print("  sample:", "".join(alphabet[index] for index in [*prompt, *characters]), flush=True)
        on_device += times
    model.cpu()
    for prompt in prompts:
        on_cpu += [seconds for _, seconds in timed(generate(model, prompt, "cpu"))]
    report("character", LONGEST - min(map(len, prompts)), on_device, on_cpu)


if __name__ == "__main__":
    main()
