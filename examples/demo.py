"""Train a small character-level transformer on the xla device, on the text of Python's own help()."""

import argparse
import copy
import re
import statistics
import time
from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from tqdm import tqdm

import torch_pjrt

WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 128, 4, 3, 48, 32


class CharacterModel(nn.Module):
    def __init__(self, alphabet_size: int) -> None:
        super().__init__()
        self.characters, self.positions = nn.Embedding(alphabet_size, WIDTH), nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, alphabet_size))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(CONTEXT))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        x = self.characters(text) + self.positions
        for layer in self.layers:
            x = layer(x, self.mask, is_causal=True)
        return self.head(x)


def train(model: nn.Module, data: torch.Tensor, steps: int, device: str) -> Iterator[tuple[float, float]]:
    """An ordinary PyTorch loop. Yields each step's loss and seconds."""
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=steps)
    windows = data.unfold(0, CONTEXT + 1, 1)
    for _ in range(steps):
        start = time.perf_counter()
        batch = windows[torch.randint(len(windows), (BATCH,))].to(device)
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        yield loss.item(), time.perf_counter() - start


@torch.no_grad()
def sample(model: nn.Module, window: torch.Tensor, length: int) -> Iterator[int]:
    for _ in range(length):
        chosen = torch.multinomial((model(window[None])[0, -1] / 0.6).softmax(-1), 1)
        window = torch.cat([window[1:], chosen])
        yield chosen.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    steps = parser.parse_args().steps
    if steps < 5:
        parser.error("--steps must be at least 5")
    text = re.sub(r"[^A-Za-z.,]+", " ", " ".join(topics.values()))
    alphabet = sorted(set(text))
    data = torch.tensor([alphabet.index(character) for character in text])
    torch.manual_seed(0)
    model = CharacterModel(len(alphabet))

    on_cpu = [seconds for _, seconds in train(copy.deepcopy(model), data, min(steps, 20), "cpu")]
    on_device = []
    with tqdm(train(model, data, steps, "xla"), f"training on xla ({torch.xla.get_device_name()})", steps) as bar:
        for loss, seconds in bar:
            bar.set_postfix(loss=f"{loss:.2f}", refresh=False)
            on_device.append(seconds)
    counts = torch_pjrt.metrics()

    print("\nsample:", text[:CONTEXT] + "".join(alphabet[i] for i in sample(model, data[:CONTEXT].to("xla"), 250)))
    device_ms, cpu_ms = (1e3 * statistics.median(times) for times in (on_device, on_cpu))
    print(f"\nstep time: {device_ms:.1f} ms on xla, {cpu_ms:.1f} ms in CPU eager ({cpu_ms / device_ms:.2f}x)")
    print(f"compiles in {steps} steps: {counts.compiles} (and {counts.disk_hits} from the disk cache)")
    print(f"ops that fell back to the CPU: {len(counts.fallbacks)}")


if __name__ == "__main__":
    main()
