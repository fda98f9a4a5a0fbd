"""How often work is compiled and run."""

import copy
import sys

import pytest
import torch
from support import assert_matches_cpu, run_python
from torch import nn

import torch_pjrt
from torch_pjrt._shim import native


def counts():
    now = torch_pjrt.metrics()
    torch_pjrt.reset_metrics()
    return now.compiles, now.executions


def test_nothing_runs_until_a_read():
    x = torch.arange(3.0).to("xla")
    y = (x * 2).sin() + x[1:].sum()
    assert counts() == (0, 0)
    y.cpu(), y.cpu()
    assert counts()[1] == 1


@pytest.mark.parametrize("reads_loss", [False, True])
@pytest.mark.parametrize("kind", [{}, {"fused": True}], ids=["foreach", "fused"])
def test_a_training_loop_compiles_its_step_once(reads_loss, kind):
    model = nn.Sequential(nn.Linear(6, 9), nn.Dropout(0.2), nn.LayerNorm(9), nn.Linear(9, 3)).to("xla")
    optimizer = torch.optim.AdamW(model.parameters(), **kind)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    for step in range(12):
        loss = nn.functional.cross_entropy(model(torch.randn(5, 6).to("xla")), torch.randint(3, (5,)).to("xla"))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if reads_loss:
            loss.item()
        compiles, executions = counts()
        assert (compiles, executions) == (0, 1) or (step == 0 and compiles <= 1)
    assert not torch_pjrt.metrics().fallbacks


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, fused=True),
        lambda p: torch.optim.AdamW(p, 0.1, amsgrad=True),
        lambda p: torch.optim.AdamW(p, 0.1, fused=True),
        lambda p: torch.optim.Adam(p, 0.1, weight_decay=0.1, foreach=False),
        lambda p: torch.optim.RMSprop(p, 0.01, momentum=0.5),
    ],
)
def test_optimizers_follow_the_cpu(make):
    start = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))

    def train(x):
        model = copy.deepcopy(start).to(x.device)
        optimizer = make(model.parameters())
        for _ in range(4):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        return list(model.parameters())

    assert_matches_cpu(train, torch.randn(3, 4), rtol=1e-4, atol=1e-5)


def test_new_numbers_and_offsets_do_not_keep_compiling():
    table = torch.arange(40.0).view(20, 2).to("xla")
    assert [(table[i] * (2.5 + i) + i).tolist() for i in range(2, 20)] == [
        [value * (2.5 + i) + i for value in (2 * i, 2 * i + 1)] for i in range(2, 20)
    ]
    assert counts()[0] <= 2


@pytest.mark.parametrize("numbers", [(1, 1.0, True), (0.0, -0.0), (float("nan"), float("inf"))])
def test_numbers_that_python_calls_equal_are_told_apart(numbers):
    for number in numbers:
        assert_matches_cpu(
            lambda x, n=number: (x * n, 1 / torch.full_like(x, n, dtype=torch.float32)), torch.tensor([True])
        )


def test_a_loop_with_no_read_is_cut_at_the_same_place_each_time():
    x = torch.zeros(3, device="xla")
    for _ in range(4000):
        x = (x + 2) * 1 - 1
    compiles, executions = counts()
    assert compiles <= 3 < executions
    assert x.tolist() == [4000] * 3


def test_the_program_cache_is_bounded(state):
    state.programs.limit = 2
    assert [torch.ones(n, device="xla").sum().item() for n in (1, 2, 3, 1)] == [1, 2, 3, 1]
    assert len(state.programs) == 2


def test_waiting_really_waits():
    x = torch.ones(1500, 1500, device="xla")
    x = x @ x
    torch.xla.synchronize()
    assert native.stored(native.locate(x)[0]).array.is_ready()
    assert counts()[1] == 1


@pytest.mark.slow
def test_eager_mode_runs_each_op_and_raises_at_its_line():
    source = """
        import torch, torch_pjrt
        x = torch.ones(2).to("xla").exp().log()
        assert torch_pjrt.metrics().executions == 2
        try:
            x[(x * 2).long()]
        except IndexError:
            print("raised")
    """
    assert run_python(source, TORCH_PJRT_MODE="eager").stdout == "raised\n"


@pytest.mark.parametrize("zeroes_gradients", [False, True], ids=["set to None", "zeroed"])
@pytest.mark.parametrize("has_closure", [False, True], ids=["plain", "closure"])
@pytest.mark.parametrize("make", [torch.optim.SGD, torch.optim.AdamW])
def test_a_first_step_costs_no_compile_of_its_own(make, has_closure, zeroes_gradients, state):
    model = nn.Linear(3, 4).to("xla")
    optimizer = make(model.parameters())
    for parameter in model.parameters() if zeroes_gradients else ():
        parameter.grad = torch.zeros(parameter.shape).to("xla")

    def closure():
        optimizer.zero_grad(set_to_none=not zeroes_gradients)
        loss = (model(torch.ones(2, 3).to("xla"))[:, 1:] + torch.zeros(3, device="xla")).sum()
        loss.backward()
        return loss

    for _ in range(3):
        (optimizer.step(closure) if has_closure else (closure(), optimizer.step())[0]).item()
    assert counts() == (1, 3)


def test_a_known_call_is_recorded_with_no_python_frame():
    x, frames = torch.ones(2).to("xla"), []
    for is_watched in (False, True):
        sys.setprofile((lambda frame, event, _: event == "call" and frames.append(frame)) if is_watched else None)
        torch.arange(2, device="xla").add(x).mul_(2.5).zero_()
        sys.setprofile(None)
    assert frames == []


@pytest.mark.cpu_platform
def test_small_graphs_that_seldom_come_back_are_replayed_and_steady_ones_are_not(auto_mode):
    x = torch.ones(3)
    for function in (torch.sin, torch.cos, torch.tan, torch.exp, torch.erf, torch.neg, torch.log):
        torch.testing.assert_close(function(x.to("xla")).cpu(), function(x))
    assert (torch_pjrt.metrics().compiles, torch_pjrt.metrics().replays) == (4, 3)
    weight = torch.ones(3).to("xla").requires_grad_()
    weight.sum().backward()
    torch.optim.SGD([weight]).step()
    for _ in range(30):
        x.to("xla").tanh().cpu()
    assert (torch_pjrt.metrics().compiles, torch_pjrt.metrics().replays) == (6, 3 + 16)
