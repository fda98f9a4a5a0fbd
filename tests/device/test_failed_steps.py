"""A step that follows a failure leaves the parameters and the optimizer as on the CPU, where it is never taken."""

import contextlib
import copy
from types import SimpleNamespace

import jax
import pytest
import torch
from support import late, run_python
from torch import nn, optim

import torch_pjrt
from torch_pjrt._runtime import client, forms, memory

OPTIMIZERS = {
    "AdamW": lambda p: optim.AdamW(p, 0.1, weight_decay=0.1),
    "fused AdamW": lambda p: optim.AdamW(p, 0.1, weight_decay=0.1, fused=True),
    "for-loop Adam": lambda p: optim.Adam(p, 0.1, amsgrad=True, foreach=False),
    "SGD": lambda p: optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.1),
    "NAdam": lambda p: optim.NAdam(p, 0.1),
    "ASGD": lambda p: optim.ASGD(p, 0.1),
    "Adagrad": lambda p: optim.Adagrad(p, 0.1, lr_decay=0.1),
    "Adafactor": lambda p: optim.Adafactor(p, 0.1),
    "LBFGS": lambda p: optim.LBFGS(p, 0.1, max_iter=2),
}


def train(start, make, device, tokens, *, reads=True, closure=False):
    """The parameters and the optimizer's state at each error, and at the end. In a region, errors come latest."""
    model = copy.deepcopy(start).to(device)
    optimizer, states = make(model.parameters()), []

    def state():
        return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])

    for token in tokens:

        def forward_and_backward(token=token):
            optimizer.zero_grad()
            # The second term's gradient does not depend on the batch.
            loss = model[0](late([token], device)).square().sum() + model[1].weight.square().sum()
            loss.backward()
            return loss

        try:
            with torch_pjrt.compile():
                loss = optimizer.step(forward_and_backward) if closure else forward_and_backward()
                optimizer.step() if not closure else None
            loss.item() if reads else None
        except IndexError:
            states.append(state())
            if not reads:
                break
    return states if not reads else [*states, state()]


def assert_same_states(*arguments, **options):
    start = nn.ModuleList([nn.Embedding(10, 4), nn.Linear(4, 2, bias=False)])
    found, wanted = (train(start, arguments[0], device, *arguments[1:], **options) for device in ("xla", "cpu"))
    assert len(found) == len(wanted) > 0
    torch.testing.assert_close(found, wanted, check_device=False, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_bad_batch_is_as_if_skipped(name):
    assert_same_states(OPTIMIZERS[name], [99, 1, 2, 99, 1], closure=name in ("LBFGS", "NAdam"))


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_steps_that_were_recorded_before_the_error_came_out_are_not_taken(name):
    assert_same_states(OPTIMIZERS[name], [1, 2, 99, *[1] * 8], reads=False)


@pytest.mark.parametrize("is_cut", [False, True])
def test_a_failure_in_this_program_of_a_region_or_an_earlier_one_stops_its_step(is_cut):
    weight = torch.ones(4).to("xla").requires_grad_()
    optimizer = optim.AdamW([weight])
    with pytest.raises(IndexError, match="index 9" if is_cut else "No optimizer step has been taken since"):
        with torch_pjrt.compile():
            weight[late([9])].sum().backward()
            torch_pjrt.sync() if is_cut else None
            optimizer.step()
        weight.cpu()
    assert weight.tolist() == [1] * 4 and not optimizer.state


def test_a_step_on_spoiled_gradients_raises_again_and_changes_nothing():
    weight = torch.ones(4).to("xla").requires_grad_()
    optimizer = optim.AdamW([weight])
    with pytest.raises(IndexError):
        with torch_pjrt.compile():
            (weight[late([9])] * weight).sum().backward()
        torch.xla.synchronize()
    with pytest.raises(IndexError):
        optimizer.step()
        torch.xla.synchronize()
    assert weight.tolist() == [1] * 4 and not optimizer.state


def test_after_a_step_that_raises_writes_are_ordinary_again():
    weight, total = torch.ones(2).to("xla").requires_grad_(), torch.zeros(1).to("xla")

    class Broken(optim.SGD):
        def step(self):
            raise KeyError

    with pytest.raises(KeyError):
        Broken([weight]).step()
    torch_pjrt.sync()
    with pytest.raises(IndexError):
        weight[late([9])]
        total.add_(1).cpu()
    assert total.item() == 1


def make_step():
    model = nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 1)).to("xla")
    optimizer = optim.AdamW(model.parameters())

    def step(batch):
        optimizer.zero_grad()
        loss = model(torch.ones(batch, 8).to("xla")).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["free", "total"])
def test_a_batch_that_does_not_fit_can_be_retried_smaller(limit, monkeypatch, state):
    def losses(tries_large):
        torch.manual_seed(0)
        step, found = make_step(), []
        for _ in range(3):
            with pytest.raises(torch.OutOfMemoryError) if tries_large else contextlib.nullcontext():
                step(1 << 14) if tries_large else None
            found.append(step(4))
            compiles.append(torch_pjrt.metrics().compiles)
        return found

    compiles = []
    if limit == "free":
        monkeypatch.setattr(memory, "has_room", lambda *_: False)
    else:
        monkeypatch.setattr(client, "device_memory", lambda: 16 << 20)
    assert losses(tries_large=True) == losses(tries_large=False)
    assert compiles[2] == compiles[1]


@pytest.mark.slow
@pytest.mark.cpu_platform
def test_the_limit_of_the_process_is_found_before_the_launch():
    run_python("""
        import resource, pytest, torch, torch_pjrt
        weight = torch.ones(4, 1 << 14).to("xla")
        weight.add_(1)[0, 0].item()
        used = next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if line.startswith("VmData"))
        resource.setrlimit(resource.RLIMIT_DATA, (used + (1 << 30), resource.RLIM_INFINITY))
        with pytest.raises(torch.OutOfMemoryError):
            wide = torch.ones(1 << 15, 4).to("xla") @ weight
            weight.add_(wide.sum(0)).cpu()
        assert weight.unique().item() == 2
    """)


@pytest.fixture
def shared_card(monkeypatch):
    """A GPU whose figures promise 80 GiB. Another process has all but `card.free` bytes of it."""
    card = SimpleNamespace(free=1 << 40, in_use=0, rehearsals=0)
    allocator = memory._allocator

    def allocate(sizes, devices):
        card.rehearsals += 1
        if sum(sizes) > card.free:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")
        return allocator(sizes, devices)

    monkeypatch.setattr(memory, "has_room", forms.portable(memory.has_room))
    monkeypatch.setattr(memory, "_report_of", lambda _: {"bytes_limit": 80 << 30, "bytes_in_use": card.in_use})
    monkeypatch.setattr(memory, "_allocator", allocate)
    return card


def add_outer_sum(weight):
    wide = torch.ones(512, 4).to("xla") @ weight
    weight.add_(wide.sum(0))
    return wide.cpu()


def test_weights_outlive_a_step_that_a_shared_card_has_no_room_for(shared_card):
    weight = torch.ones(4, 1 << 14).to("xla")
    shared_card.free = 8 << 20
    with pytest.raises(torch.OutOfMemoryError):
        add_outer_sum(weight)
    assert weight.unique().item() == 1
    shared_card.free = 1 << 30
    add_outer_sum(weight)
    assert weight.unique().item() == 2049


def test_memory_is_rehearsed_only_when_it_is_in_doubt(shared_card):
    def rehearsals(in_use):
        shared_card.in_use, shared_card.rehearsals = in_use, 0
        for _ in range(3):
            add_outer_sum(weight)
        return shared_card.rehearsals

    weight = torch.zeros(4, 1 << 14).to("xla")
    assert [rehearsals(in_use) for in_use in (1 << 30, 1 << 29, 2 << 30, (80 << 30) - (50 << 20))] == [1, 0, 1, 3]
