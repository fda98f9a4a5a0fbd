"""Deep models and long loops run as blocks that share programs."""

import copy

import pytest
import torch
from support import assert_matches_cpu, late, run_python
from torch import nn

import torch_pjrt


@pytest.fixture
def small_blocks(change_policy):
    change_policy(smallest_in_blocks=24, smallest_training_step_in_blocks=24, smallest_block=4)


def compiled_nodes(state):
    return sum(len(key.graph.nodes) for key in state.programs)


def deep_model(layers):
    block = lambda: (nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())  # noqa: E731
    return nn.Sequential(nn.Embedding(9, 4), *(part for _ in range(layers) for part in block()))


def train(model, batches):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01, weight_decay=0.1), []
    for ids in batches:
        optimizer.zero_grad()
        losses.append(model(ids).square().mean())
        losses[-1].backward()
        optimizer.step()
    return [loss.detach() for loss in losses]


@pytest.mark.slow
def test_training_in_blocks_follows_the_cpu_and_depth_compiles_nothing_more(small_blocks, state):
    sizes = []
    for layers in (12, 24):
        start = deep_model(layers).double()

        def run(batches, start=start):
            model = copy.deepcopy(start).to(batches.device)
            return train(model, batches.clone().unbind()), model.state_dict()

        assert_matches_cpu(run, torch.randint(9, (1, 6)).expand(2, 6))
        sizes.append(compiled_nodes(state))
    assert torch_pjrt.metrics().executions > 2 * (12 + 24)
    assert sizes[1] < 1.3 * sizes[0]


@pytest.mark.slow
def test_a_step_that_goes_on_is_joined_into_one_program_at_a_fixed_count(small_blocks, change_policy):
    change_policy(training_step_that_compiles_whole=2)
    start, ids, executions = deep_model(8).double(), torch.randint(9, (6,)), []
    model = copy.deepcopy(start).to("xla")
    for _ in range(7):
        torch_pjrt.reset_metrics()
        train(model, [ids.to("xla")])
        executions.append(torch_pjrt.metrics().executions)
    assert [count == 1 for count in executions] == [False] * 3 + [True] * 4
    train(start, [ids] * 7)
    torch.testing.assert_close(model.state_dict(), start.state_dict(), check_device=False)


def test_inference_that_goes_on_is_joined_too(small_blocks, change_policy):
    change_policy(run_that_compiles_whole=2)
    model, ids, executions = deep_model(8).eval().requires_grad_(False), torch.randint(9, (6,)), []
    expected, model = model(ids), model.to("xla")
    with torch_pjrt.explain(schedules=True) as report:
        for _ in range(5):
            torch_pjrt.reset_metrics()
            torch.testing.assert_close(model(ids.to("xla")).cpu(), expected)
            executions.append(torch_pjrt.metrics().executions)
    assert [count == 1 for count in executions] == [False] * 3 + [True] * 2
    schedules = [event.cause for event in report if event.kind == "schedule"]
    assert ["blocks of" in each for each in schedules] == [True] * 3 + [False] * 2
    assert schedules[3].endswith("ops: one program, as it has run 4 times")


def test_a_bad_batch_changes_no_block_of_a_deep_model(small_blocks):
    model = deep_model(12).to("xla")
    before = {name: value.cpu() for name, value in model.state_dict().items() if "num_batches" not in name}
    with pytest.raises(IndexError, match="index 9"):
        train(model, [late([1, 9, 3])])[0].item()
    after = {name: model.state_dict()[name].cpu() for name in before}
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_a_bad_turn_of_a_loop_is_left_out_of_a_total_and_the_turns_before_it_are_not(small_blocks):
    table, total = torch.arange(5.0).to("xla"), torch.zeros(1).to("xla")
    indices = [late([7 if turn == 20 else 2]) for turn in range(40)]
    rows = []
    for index in indices:
        rows.append(table[index].exp().log())
        total += rows[-1]
    with pytest.raises(IndexError):
        total.item()
    with pytest.raises(IndexError):
        rows[20].item()
    assert round(total.item(), 3) in range(40, 79, 2) and rows[21].item() == pytest.approx(2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "work",
    [sum, torch.cat, torch.stack, lambda xs: torch.cat([xs[0].long(), *xs[1:-1], xs[-1].double()])],
    ids=["sum", "cat", "stack", "mixed cat"],
)
def test_ten_times_the_tensors_do_not_compile_ten_times_as_much(work, state):
    for count in (700, 7000):
        rows = torch.randint(9, (count, 2)).float()
        assert torch.equal(work([row.to("xla") for row in rows]).cpu(), work(list(rows)))
    assert sum(len(node.sources) for key in state.programs for node in key.graph.nodes) < 2100


@pytest.mark.cpu_platform
def test_a_step_whose_host_and_device_are_alike_is_read_before_it_ends(state):
    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256)).to("xla")
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(torch.ones(128, 256).to("xla")), torch.ones(128).long().to("xla"))
        loss.backward()
        optimizer.step()
        loss.item()
        assert [flight.job.graph.has_update for queue in state.queues for flight in queue.flights] == [True]
    assert (torch_pjrt.metrics().compiles, torch_pjrt.metrics().executions) == (2, 6)


def test_several_programs_are_in_flight_and_a_read_waits_only_for_its_own(state):
    results = []
    for factor in (2.0, 3.0, 4.0):
        results.append(torch.ones(3).to("xla") * factor)
        torch_pjrt.sync()
    assert results[0].tolist() == [2] * 3
    assert sum(len(queue.flights) for queue in state.queues) == 2


@pytest.mark.slow
def test_cuts_and_digests_are_the_same_in_every_run():
    source = """
        import torch, torch_pjrt
        from torch_pjrt._execute.state import state_of
        x = torch.zeros(3, device="xla")
        for _ in range(400):
            x = ((x + 2).sin() * 1.5).cos()
        x.cpu()
        print([key.graph.digest for key in state_of(0).programs])
    """
    first, second = (run_python(source, PYTHONHASHSEED=seed).stdout for seed in (1, 2))
    assert first == second != "[]\n"
