"""A signal handler may use the device, or raise, at any moment."""

import signal

import pytest
import torch
from support import run_python

import torch_pjrt
from torch_pjrt._runtime import executables

TRAINING = """
    import io, random, signal, time, torch, torch_pjrt
    random.seed(0)
    weights = [torch.zeros(30_000, device="xla", requires_grad=True) for _ in range(2)]
    optimizer = torch.optim.SGD(weights, 1)

    def step():
        optimizer.zero_grad()
        (-weights[0].sum() - 2 * weights[1].sum()).backward()
        optimizer.step()

    def again():
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3))

    step()
"""


@pytest.mark.slow
def test_a_handler_saves_checkpoints():
    run_python(f"""{TRAINING}
    saved = []

    def save(*_):
        file = io.BytesIO()
        torch.save(weights, file)
        saved.append(file.getvalue())
        if len(saved) < 150:
            again()

    signal.signal(signal.SIGALRM, save)
    again()
    steps = 1
    while len(saved) < 150:
        step()
        steps += 1
    assert [weight.unique().item() for weight in weights] == [steps, 2 * steps]
    for data in saved:
        once, twice = torch.load(io.BytesIO(data), map_location="cpu")
        assert torch.equal(2 * once, twice)
    """)


def test_a_handler_raises():
    run_python(f"""{TRAINING}
    def time_out(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, time_out)
    for _ in range(200):
        try:
            again()
            while signal.getitimer(signal.ITIMER_REAL)[0]:  # Python drops an error that strikes a finalizer
                step()
                weights[0][0].item()
            time.sleep(0.001)
        except TimeoutError:
            torch.set_grad_enabled(True)  # torch's own context managers can be left half way
    once, twice = (weight.unique().item() for weight in weights)
    assert 2 * once == twice > 4
    assert signal.getsignal(signal.SIGALRM) is time_out
    """)


def test_a_handler_that_runs_during_a_compile_sees_the_users_state(monkeypatch):
    compile, gradients = executables._compile, []

    def differentiate(*_):
        x = torch.ones(2, requires_grad=True)
        gradients.extend(torch.autograd.grad((x * 3).sum(), x))

    def compile_after_a_signal(*arguments):
        signal.raise_signal(signal.SIGUSR1)
        return compile(*arguments)

    monkeypatch.setattr(executables, "_compile", compile_after_a_signal)
    previous = signal.signal(signal.SIGUSR1, differentiate)
    try:
        assert torch.ones(27).to("xla").sum().item() == 27
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert [gradient.tolist() for gradient in gradients] == [[3, 3]]


def test_a_handler_may_read_in_a_region_that_may_not():
    x, seen = torch.ones(2).to("xla"), []
    previous = signal.signal(signal.SIGUSR1, lambda *_: seen.append(x.tolist()))
    try:
        with torch_pjrt.compile(full_graph=True):
            x.add_(1)
            signal.raise_signal(signal.SIGUSR1)
            with pytest.raises(RuntimeError, match="must be one program"):
                x.add_(1).tolist()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert seen == [[2, 2]]
