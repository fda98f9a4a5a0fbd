"""Threads with tensors of their own do not feel each other, and shared tensors stay right."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import late
from torch import nn

import torch_pjrt
from torch_pjrt._record.recorder import Recorder
from torch_pjrt._runtime import executables


@pytest.fixture
def elsewhere():
    """Runs a function on one other thread, which lives on between calls."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda function: pool.submit(function).result()


def trainer(width):
    model = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 1)).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step():
        optimizer.zero_grad()
        loss = model(torch.ones(2, 3).to("xla")).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def test_threads_that_train_at_once_get_the_losses_and_programs_of_one_alone():
    def make_steps():
        torch.manual_seed(0)
        return [trainer(4 + index) for index in range(4)]

    alone = [[step() for _ in range(30)] for step in make_steps()]
    steps = make_steps()
    torch_pjrt.reset_metrics()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda step: [step() for _ in range(30)], steps)) == alone
    assert torch_pjrt.metrics().compiles == 0


def test_an_error_stays_in_its_thread(elsewhere):
    table, mine = torch.ones(4).to("xla"), torch.ones(4).to("xla")
    elsewhere(lambda: (table.index_fill_(0, late([9]), 2), torch_pjrt.sync()))
    torch.xla.synchronize()
    assert mine.sum().item() == 4
    with pytest.raises(IndexError):
        elsewhere(table.cpu)
    assert table.tolist() == [1] * 4


@pytest.mark.parametrize("read", [torch.Tensor.cpu, lambda table: table.sum().item()])
def test_a_tensor_that_misses_another_threads_write_is_not_read_in_silence(elsewhere, read):
    table = torch.ones(4).to("xla")
    elsewhere(lambda: table.index_fill_(0, late([9]), 2))
    with pytest.raises(IndexError):
        read(table)
    assert elsewhere(table.tolist) == table.tolist() == [1] * 4


def test_threads_take_turns_at_one_tensor(elsewhere):
    x = torch.ones(50_000).to("xla")
    torch_pjrt.sync()
    old = x * 10  # pending here, while the other thread replaces what it reads
    elsewhere(lambda: x.add_(1)[0].item())
    x.mul_(3)
    new = elsewhere(lambda: x + 1)
    x.zero_()
    assert [tensor[0].item() for tensor in (old, new, x)] == [10, 7, 0]


def test_a_tensor_can_be_read_while_another_thread_updates_it():
    x, is_done = torch.zeros(50_000).to("xla"), threading.Event()

    def count():
        for _ in range(200):
            x.add_(1)
            torch_pjrt.sync()
        is_done.set()

    with ThreadPoolExecutor(1) as pool:
        counting, seen = pool.submit(count), []
        while not is_done.is_set() and not counting.done():
            seen.append(x.cpu().unique().item())
        counting.result()
    assert seen == sorted(seen) and x[0].item() == 200


def test_a_compile_holds_up_no_other_thread(monkeypatch):
    x, compile = torch.ones(21).to("xla"), executables._compile
    assert x.sum().item() == 21
    has_begun, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(executables, "_compile", lambda *a: (has_begun.set(), may_end.wait(60), compile(*a))[-1])
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(lambda: torch.ones(22).to("xla").erfc().cpu())
        assert has_begun.wait(60)
        assert x.sum().item() == 21 and not slow.done()
        may_end.set()


def test_a_region_is_its_threads_alone(elsewhere):
    with torch_pjrt.compile(full_graph=True, custom_compile_options={"xla_allow_excess_precision": True}):
        assert elsewhere(lambda: torch.ones(2).to("xla").sum().item()) == 2
        assert elsewhere(torch_pjrt.get_custom_compile_options) == {}


def test_threads_that_have_ended_are_forgotten_but_their_work_is_not():
    results = []
    for _ in range(30):
        thread = threading.Thread(target=lambda: results.append(torch.ones(2).to("xla") + 1))
        thread.start()
        thread.join()
    assert torch.cat(results).tolist() == [2] * 60
    torch.xla.synchronize()
    assert len(Recorder.everyone) < 10
