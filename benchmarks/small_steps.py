"""Training steps that are small, change their sizes and read many values, in the default mode, beside CPU eager.

The detector is torchvision's, and is left out where that is not installed.
"""

import argparse
import importlib.util
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from harness import in_new_process, print_table, seconds_of
from torch import Tensor, nn

Loss = Callable[[], Tensor]  # of a new batch


def batch_of_graphs(graphs: int, features: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return one sparse matrix for all of them, the nodes' features, and the graph of each node."""
    sizes = torch.randint(10, 40, (graphs,))
    owners = torch.repeat_interleave(sizes)
    sources = torch.repeat_interleave(torch.randint(1, 6, owners.shape))
    targets = (sizes.cumsum(0) - sizes)[owners[sources]] + torch.randint(1000, sources.shape) % sizes[owners[sources]]
    weights = 1 / sources.bincount()[sources]
    edges = torch.sparse_coo_tensor(
        torch.stack([sources, targets]), weights, check_invariants=False, size=2 * owners.shape
    )
    return edges.coalesce(), torch.randn(len(owners), features), owners


def graph_network(device: str) -> tuple[nn.Module, Loss]:
    graphs, width = 64, 64
    layers = nn.ModuleList([*(nn.Linear(width, width) for _ in range(3)), nn.Linear(width, 4)]).to(device)

    def loss() -> Tensor:
        edges, x, owners = (each.to(device) for each in batch_of_graphs(graphs, width))
        for layer in layers[:-1]:
            x = x + torch.sparse.mm(edges, layer(x)).relu()
        pooled = x.new_zeros(int(owners.max()) + 1, width).index_add(0, owners, x)
        return F.cross_entropy(layers[-1](pooled / 25), torch.randint(4, (graphs,)).to(device))

    return layers, loss


def solve(slope: Callable[[Tensor], Tensor], y: Tensor, end: float, tolerance: float) -> Tensor:
    """Bogacki and Shampine's method of the third order. Its estimate of each step's error sets the next step's size."""
    time, step, first = 0.0, end / 8, slope(y)
    while time < end:
        step = min(step, end - time)
        second = slope(y + step / 2 * first)
        third = slope(y + 3 * step / 4 * second)
        candidate = y + step / 9 * (2 * first + 3 * second + 4 * third)
        last = slope(candidate)
        error = step / 72 * (6 * second + 8 * third - 5 * first - 9 * last) / (tolerance * (1 + y.abs()))
        ratio = error.square().mean().sqrt().item()
        if ratio <= 1:
            time, y, first = time + step, candidate, last
        step *= min(5, max(0.2, 0.9 * max(ratio, 1e-9) ** (-1 / 3)))
    return y


def adaptive_solver(device: str) -> tuple[nn.Module, Loss]:
    field = nn.Sequential(nn.Linear(16, 128), nn.Tanh(), nn.Linear(128, 16)).to(device)

    def loss() -> Tensor:
        start = torch.randn(256, 16).to(device)
        return F.mse_loss(solve(field, start, end=2 + 4 * torch.rand(()).item(), tolerance=1e-4), start.flip(1))

    return field, loss


def detector(device: str) -> tuple[nn.Module, Loss]:
    from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn as faster_rcnn

    side, classes = 160, 5
    settings = {"min_size": side, "max_size": side, "box_batch_size_per_image": 64}
    model = faster_rcnn(weights=None, weights_backbone=None, num_classes=classes, **settings).to(device)

    def target(count: int) -> dict[str, Tensor]:
        corners = torch.rand(count, 2) * side / 2
        boxes = torch.cat([corners, corners + (0.1 + 0.4 * torch.rand(count, 2)) * side], 1)
        return {"boxes": boxes.to(device), "labels": torch.randint(1, classes, (count,)).to(device)}

    def loss() -> Tensor:
        images = [torch.rand(3, side, side).to(device) for _ in range(2)]
        return sum(model(images, [target(int(torch.randint(2, 8, ()))) for _ in images]).values())

    return model, loss


class Program(NamedTuple):
    title: str
    make: Callable[[str], tuple[nn.Module, Loss]]
    steps: int  # to warm up, and as many again that are timed
    draws: bool = False  # on the device, so that its losses are not the CPU's


PROGRAMS = {
    "graphs": Program("a graph network on mini-batches", graph_network, 200),
    "solver": Program("an adaptive ODE solver", adaptive_solver, 200),
    "detector": Program("Faster R-CNN", detector, 120, draws=True),
}


def train(name: str, device: str, steps: int) -> tuple[float, float, list[float]]:
    """Return the seconds of a warm step, the last loss, and the warm steps' compiles, programs and replays."""
    import torch_pjrt

    torch.manual_seed(0)
    model, loss_of_batch = PROGRAMS[name].make(device)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9), []

    def run() -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            (loss := loss_of_batch()).backward()
            optimizer.step()
            losses.append(loss.item())

    run()
    if torch_pjrt.metrics().fallbacks:
        sys.exit(f"These ops ran on the CPU: {torch_pjrt.metrics().fallbacks}")
    torch_pjrt.reset_metrics()
    seconds, counts = seconds_of(run), torch_pjrt.metrics()
    return seconds / steps, losses[-1], [counts.compiles, counts.executions / steps, counts.replays / steps]


def rows(names: list[str], steps: int | None, mode: str) -> Iterator[list[str]]:
    for name in names:
        program = PROGRAMS[name]
        if program.make is detector and importlib.util.find_spec("torchvision") is None:
            yield [program.title, "it needs torchvision", *[""] * 4]
            continue
        runs = [in_new_process(train, name, on, steps or program.steps, TORCH_PJRT_MODE=mode) for on in ("xla", "cpu")]
        (seconds, loss, counts), (cpu_seconds, expected, _) = runs
        if not program.draws and abs(loss - expected) > 1e-3 * expected:
            sys.exit(f"{program.title} ended at the loss {loss}, but on the CPU at {expected}.")
        yield [program.title, f"{1000 * seconds:.1f}", f"{seconds / cpu_seconds:.2f}", *(f"{n:.3g}" for n in counts)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--steps", type=int, help="to warm up, and as many again that are timed")
    parser.add_argument("--mode", choices=["auto", "compile"], default="auto")
    given = parser.parse_args()
    header = ["program", "ms a warm step", "times the CPU's", "compiles once warm", "programs a step", "replays a step"]
    print_table(header, rows(given.only, given.steps, given.mode))
