"""A captured graph does at each replay what its code would do."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import run_python
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_pjrt
from torch_pjrt._shim import native


def captured(function):
    graph = torch.xla.XLAGraph()
    with torch.xla.graph(graph):
        assert torch.xla.is_current_stream_capturing()
        result = function()
    assert not torch.xla.is_current_stream_capturing()
    return graph, result


def test_a_replay_reads_and_writes_the_same_tensors_with_one_program():
    x, cache, place = torch.zeros(3).to("xla"), torch.zeros(4, 3).to("xla"), torch.zeros(1).long().to("xla")

    def step():
        cache.index_copy_(0, place, x[None] * 2)
        place.add_(1)
        return cache.sum(0) + torch.ones(3).to("xla").add_(1)

    graph, total = captured(step)
    assert (place.item(), torch_pjrt.metrics().executions) == (0, 0)
    earlier = []
    for turn in range(1, 5):
        x.copy_(torch.full((3,), float(turn)))
        old = native.stored(native.locate(cache)[0]).array
        graph.replay()
        assert total.tolist() == [turn * (turn + 1) + 2] * 3
        earlier.append(old)
    assert (torch_pjrt.metrics().compiles, torch_pjrt.metrics().executions) == (1, 4)
    assert earlier[-1].is_deleted()  # the cache was updated in place


def test_work_before_and_after_a_replay_keeps_its_order():
    x = torch.ones(2).to("xla")
    graph, _ = captured(lambda: x.mul_(10))
    before = x + 1
    x += 2
    graph.replay()
    after = x + 1
    graph.replay()
    assert [each.tolist() for each in (before, after, x)] == [[2, 2], [31, 31], [300, 300]]


def test_an_event_waits_for_a_replay(state):
    x = torch.ones(2).to("xla")
    graph, _ = captured(x.exp_)
    graph.replay()
    event = torch.xla.Event()
    event.record()
    event.synchronize()
    assert not any(queue.flights for queue in state.queues)


def test_random_numbers_are_those_of_the_plain_code():
    x = torch.ones(50).to("xla").requires_grad_()

    def step():
        y = checkpoint(lambda x: F.dropout(x).square(), x, use_reentrant=False) + torch.rand(50, device="xla")
        return torch.stack([y.detach(), *torch.autograd.grad(y.sum(), x)])

    torch.manual_seed(1)
    expected = [step().cpu() for _ in range(3)]
    torch.manual_seed(2)
    graph, result = captured(step)
    torch.manual_seed(1)
    for each in expected:
        graph.replay()
        assert_close(result.cpu(), each)
    assert not torch.equal(*expected[:2])


def test_training_follows_the_cpu_and_a_bad_batch_changes_nothing():
    reference = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 3))
    model, batches = copy.deepcopy(reference).to("xla"), torch.randint(9, (4, 5))
    optimizer, tokens = torch.optim.AdamW(model.parameters(), 0.1, capturable=True), batches[0].to("xla")

    def step(model, optimizer, tokens):
        optimizer.zero_grad()
        model(tokens).square().mean().backward()
        optimizer.step()

    step(model, optimizer, tokens)
    graph, _ = captured(lambda: step(model, optimizer, tokens))
    tokens.copy_(torch.full((5,), 9))
    with pytest.raises(IndexError, match="index 9"):
        graph.replay(), torch.xla.synchronize()
    for batch in batches[1:]:
        tokens.copy_(batch)
        graph.replay()
    on_cpu = torch.optim.AdamW(reference.parameters(), 0.1)
    for batch in batches:
        step(reference, on_cpu, batch)
    assert_close(model.state_dict(), reference.state_dict(), check_device=False, rtol=1e-4, atol=1e-5)


def first_step(x, **options):
    weight = x.clone().requires_grad_()
    weight.grad = x.clone()
    torch.optim.Adam([weight], **options).step()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.sum().item(), "read on the host, but the values of tensors are not known"),
        (lambda x: x.tolist(), "the values of tensors are not known"),
        (lambda x: x.nonzero(), "the values of tensors are not known"),
        (lambda x: captured(x.exp), "capture began, but"),
        (lambda x: x.normal_(generator=torch.Generator("xla").manual_seed(7)), "default generator"),
        (first_step, "capturable=True"),
        (lambda x: first_step(x, capturable=True), "one optimizer step before"),
    ],
)
def test_what_a_replay_could_not_repeat_is_refused(function, message):
    x, graph = torch.ones(2).to("xla"), torch.xla.XLAGraph()
    with pytest.raises(RuntimeError, match=message), torch.xla.graph(graph):
        function(x)
    with pytest.raises(RuntimeError, match="no capture"):
        graph.replay()
    assert (x + 1).tolist() == [2, 2]


def test_a_freed_input_is_an_error_and_a_reset_graph_can_capture_again():
    inputs = [torch.ones(2).to("xla")]
    graph, y = captured(inputs[0].exp)
    inputs.clear()
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()
    with pytest.raises(RuntimeError, match="reset"):
        graph.capture_begin()
    graph.reset()
    with graph:
        y.fill_(3)
    graph.replay()
    assert y.tolist() == [3, 3]


@pytest.mark.slow
@pytest.mark.cpu_platform
def test_it_is_the_accelerators_graph():
    run_python("""
        import torch, torch_pjrt
        torch_pjrt.use_as_accelerator()
        x, graph = torch.zeros(2, device="xla"), torch.accelerator.Graph()
        with torch.Stream(), graph:
            x += 1
        graph.replay(), graph.replay()
        assert x.tolist() == [2, 2]
    """)
