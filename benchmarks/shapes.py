"""Programs whose sizes keep changing, from a cold start, beside CPU eager."""

import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from harness import in_new_process, print_table, seconds_of

sys.path.append(str(Path(__file__).parents[1] / "examples"))


def train_on_many_lengths(device: str) -> list[tuple[float, int, float]]:
    """For two rounds of 50 steps, each on another length: the seconds, the compiles and the last loss."""
    from workloads import llama, next_token_loss

    import torch_pjrt

    torch.manual_seed(0)
    model, losses, rounds = llama().to(device), [], []
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def train(shortest: int) -> None:
        for length in torch.randperm(50).mul(3).add(shortest).tolist():
            loss = next_token_loss(model, torch.randint(1, 8192, (4, length)).to(device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())

    for shortest in (101, 100):
        torch_pjrt.reset_metrics()
        rounds.append((seconds_of(lambda: train(shortest)), torch_pjrt.metrics().compiles, losses[-1]))  # noqa: B023
    return rounds


def chat() -> list[str]:
    from chat import rounds

    return [figures for _, figures in rounds()]


def rows() -> Iterator[list[str]]:
    cells = []
    for ours, eager in zip(*(in_new_process(train_on_many_lengths, device) for device in ("xla", "cpu"))):
        (seconds, compiles, loss), (cpu_seconds, _, expected) = ours, eager
        if abs(loss - expected) > 1e-3 * expected:
            sys.exit(f"Training ended at the loss {loss}, but on the CPU at {expected}.")
        cells.append(f"{seconds:.1f} s, {cpu_seconds / seconds:.2f}x CPU eager's speed, {compiles} compiles")
    yield ["a small Llama trains on 50 lengths", *cells]
    yield ["SmolLM2-135M answers 10 prompts, with 64 tokens each", *in_new_process(chat)]


if __name__ == "__main__":
    print_table(["program", "from a cold start", "again, on new inputs"], rows())
