"""An error that only the device can find loses no file, no gradient and no good batch, and is never lost itself."""

import threading
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import late, run_python
from torch import nn

import torch_pjrt
from torch_pjrt._record import recorder


def exported(model):
    program = torch.export.export(nn.Linear(2, 2), (torch.ones(2),))
    program.state_dict["bias"] = model.bias
    return program


SAVES = {
    "torch.save": lambda model, path: torch.save({"model": model.state_dict()}, path),
    "the old format": lambda model, path: torch.save(obj=model, f=path, _use_new_zipfile_serialization=False),
    "torch.jit.save": lambda model, path: torch.jit.save(torch.jit.script(model), path),
    "torch.export.save": lambda model, path: torch.export.save(exported(model), path.with_suffix(".pt2")),
    "a distributed checkpoint": lambda model, path: dcp.save(model.state_dict(), checkpoint_id=path),
    "spmd.save": lambda model, path: torch_pjrt.spmd.save({"model": model}, path),
    "safetensors": lambda model, path: pytest.importorskip("safetensors.torch").save_file(model.state_dict(), path),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SAVES)
def test_a_save_that_raises_leaves_the_old_files(name, tmp_path):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    model = nn.Linear(2, 2).to("xla")
    SAVES[name](model, tmp_path / "last")
    before = files()
    model.bias.data = torch.ones(4).to("xla")[late([0, 7])]
    for _ in range(2):  # once the error has been raised, the tensor still has no value
        with pytest.raises(IndexError, match="index 7"):
            SAVES[name](model, tmp_path / "last")
        assert files() == before


def test_a_save_of_other_data_raises_the_pending_error_first(tmp_path):
    torch.ones(4).to("xla")[late([7])]
    with pytest.raises(IndexError):
        torch.save({"step": 3}, tmp_path / "step.pt")
    assert not list(tmp_path.iterdir())


UNREAD = "torch.ones(4).to('xla')[(torch.ones(1).to('xla') * {}).long()]"
ENDINGS = {
    "pending": "{}",
    "in flight": "{}; torch.xla.Event(enable_timing=True).record()",
    "in a thread": "thread = threading.Thread(target=lambda: {}); thread.start(); thread.join()",
    "in a forked worker": (
        "worker = multiprocessing.get_context('fork').Process(target=lambda: {}); worker.start(); worker.join(); "
        "sys.exit(worker.exitcode)"
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ENDINGS)
def test_an_error_that_nothing_raised_fails_the_process(name):
    start = "import atexit, multiprocessing, sys, threading, torch, torch_pjrt; atexit.register(print, 'bye'); "
    ended = run_python(start + ENDINGS[name].format(UNREAD.format(7)), check=False)
    assert ended.returncode == 1 and "index 7 is out of bounds" in ended.stderr and "bye" in ended.stdout


@pytest.mark.slow
def test_an_error_that_was_caught_and_a_check_that_passes_do_not():
    run_python(f"""
        import contextlib, torch, torch_pjrt
        with contextlib.suppress(IndexError):
            {UNREAD.format(7)}.cpu()
        {UNREAD.format(3)}
    """)


class Rebinding(torch.optim.Optimizer):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.data = p.data - 0.1 * p.grad


def trained(device, make_optimizer, zeroes_first=True, scales=False, region=False):
    """It reads nothing, and goes on after each error."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 3)).to(device)
    optimizer, scaler = make_optimizer(model.parameters()), torch.amp.GradScaler(device, enabled=scales)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) if not (region or scales) else None

    def step(token):
        if zeroes_first:
            optimizer.zero_grad()
        loss = model(late([token], device)).square().sum() + model[1].bias.sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        schedule.step() if schedule else None
        return loss

    for token in (1, 99, 2, 3, 99, 4):
        try:
            torch_pjrt.compile(step)(token).item() if region else step(token)
        except IndexError:
            continue
    return [p.detach().cpu() for p in model.parameters()]


LOOPS = {
    "plain": (lambda p: torch.optim.SGD(p, 0.1), {}),
    "zero_grad last": (lambda p: torch.optim.SGD(p, 0.1), {"zeroes_first": False}),
    "GradScaler": (lambda p: torch.optim.SGD(p, 0.1), {"scales": True}),
    "GradScaler in a region": (lambda p: torch.optim.SGD(p, 0.1), {"scales": True, "region": True}),
    "p.data in a region": (lambda p: Rebinding(p, {}), {"region": True}),
}


@pytest.mark.parametrize("name", LOOPS)
def test_only_the_bad_batches_are_left_out(name):
    make, options = LOOPS[name]
    torch.testing.assert_close(trained("xla", make, **options), trained("cpu", make, **options))


def in_a_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def test_an_ended_thread_is_forgotten_but_its_result_and_its_error_are_not():
    table, kept, recorders = torch.arange(4.0).to("xla"), [], []

    def request(index):
        kept.append(table[late([index])])
        recorders.append(weakref.ref(recorder.current()))

    for index in (1, 7, 2, 3, 3):
        in_a_thread(lambda index=index: request(index))
    assert recorders[0]() is recorders[1]() is None
    assert kept[0].item() == 1
    with pytest.raises(IndexError, match="index 7"):
        torch.xla.synchronize()
