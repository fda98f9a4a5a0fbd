"""Chunks of work that torch would run in turn share their memory."""

import pytest
import torch
from torch import nn

import torch_pjrt
from torch_pjrt._schedule import chunks
from torch_pjrt._schedule.policy import Policy

MB = 1 << 20


@pytest.fixture(autouse=True)
def small_excess(change_policy):
    change_policy(smallest_excess=2 * MB)


def most_temporary(state):
    return max(program.needs.temporary for program in state.programs.values())


def accumulated(device, sizes):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 512), nn.ReLU(), nn.Linear(512, 8)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for size in sizes:
        model(torch.randn(size, 8).to(device)).square().mean().backward()
    optimizer.step()
    return model[0].weight.detach().cpu()


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [[512] * 12, [512, 480, 500, 490]], ids=["equal", "unequal"])
def test_micro_batches_take_the_memory_of_one(sizes, state, monkeypatch):
    monkeypatch.setattr("torch_pjrt._schedule.overlap.is_worth_starting", lambda *_: False)
    accumulated("xla", [512])
    of_one = most_temporary(state)
    torch.testing.assert_close(accumulated("xla", sizes), accumulated("cpu", sizes))
    assert most_temporary(state) <= 1.5 * of_one
    compiles = torch_pjrt.metrics().compiles
    accumulated("xla", sizes)
    assert torch_pjrt.metrics().compiles == compiles <= 7


def test_a_loop_over_slices_in_a_region_shares_its_programs(state):
    def nearest(points):
        return torch.cat([(part @ points.t()).softmax(1) @ points for part in points.split(256)])

    points = torch.randn(4096, 4)
    exact = nearest(points.double()).float()  # on some processors, the CPU's float32 is the further from it
    torch.testing.assert_close(torch_pjrt.compile(nearest)(points.to("xla")).cpu(), exact)
    assert most_temporary(state) < 4 * 4 * MB and torch_pjrt.metrics().compiles <= 5


def test_layers_are_not_chunks(state):
    layers = [layer for _ in range(4) for layer in (nn.Linear(8, 512), nn.ReLU(), nn.Linear(512, 8))]
    with torch.no_grad():
        nn.Sequential(*layers).to("xla")(torch.ones(1024, 8).to("xla")).cpu()
    (program,) = state.programs.values()
    assert chunks.chunk_edges(program.graph, 1 << 40, 0, Policy()) == []


def test_programs_are_dropped_while_memory_mappings_are_short(state, monkeypatch):
    monkeypatch.setattr("torch_pjrt._execute.state._states", {0: state})
    monkeypatch.setattr("torch_pjrt._runtime.memory.is_short_of_mappings", lambda: len(state.programs) > 5)
    x = torch.ones(3).to("xla")
    for function in (
        torch.sin,
        torch.cos,
        torch.tan,
        torch.exp,
        torch.log,
        torch.abs,
        torch.neg,
        torch.sign,
        torch.sin,
    ):
        torch.testing.assert_close(function(x).cpu(), function(x.cpu()))
    assert len(state.programs) == 6 and torch_pjrt.metrics().compiles == 9
