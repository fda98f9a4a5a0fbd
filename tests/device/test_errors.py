import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import late, run_python

import torch_pjrt
from torch_pjrt._runtime import client, executables

REJECTED = {
    "shapes": lambda x: x + x[1:],
    "mixed dtypes in mm": lambda x: x @ x.double(),
    "mixed dtypes in conv": lambda x: F.conv1d(x[None], x[None].double()),
    "overlapping target": lambda x: x[:1].expand_as(x).add_(1),
    "partly overlapping target": lambda x: x.view(-1)[1:].add_(x.view(-1)[:-1]),
    "out= over the input": lambda x: torch.gather(x, 0, torch.zeros_like(x, dtype=torch.long), out=x),
    "copy of another shape": lambda x: x.view(2, -1, len(x)).copy_(x.clone()),
    "float indices": lambda x: x.index_select(0, x[0]),
    "integer softmax": lambda x: x.long().softmax(0),
    "dimension": lambda x: x.sum(2),
    "narrowing in place": lambda x: x.long().add_(0.5),
    "bool subtraction": lambda x: x.bool() - x.bool(),
    "view": lambda x: x.t().view(-1),
    "probability": lambda x: x.bernoulli_(1.5),
    "overflowing fill": lambda x: x.half().fill_(1e10),
}


@pytest.mark.parametrize("size", [4, 2100], ids=["small", "large"])
@pytest.mark.parametrize("name", REJECTED)
def test_what_the_cpu_rejects_is_rejected_at_the_call(name, size):
    with pytest.raises(Exception) as on_cpu:
        REJECTED[name](torch.empty(size, size))
    with pytest.raises(Exception) as on_device:
        REJECTED[name](torch.empty(size, size, device="xla"))
    assert on_device.type is on_cpu.type
    assert torch_pjrt.metrics().executions == 0


def test_mixing_with_the_cpu_raises():
    with pytest.raises(RuntimeError, match="two devices, xla:0 and cpu"):
        torch.ones(2, device="xla") + torch.ones(2)


def test_a_bad_index_names_its_op_and_line_and_spoils_only_what_depends_on_it():
    table, total = torch.ones(4, 2, device="xla"), torch.zeros(2, device="xla")
    looked_up, line = F.embedding(late([7]), table), sys._getframe().f_lineno
    total += looked_up[0]
    unrelated = table * 3
    message = rf"embedding.*index 7 is out of bounds for size 4, at .*test_errors.py:{line}"
    with pytest.raises(IndexError, match=message):
        unrelated.cpu()
    assert unrelated.sum().item() == 24
    assert total.tolist() == [0, 0]
    with pytest.raises(IndexError, match=message):
        (looked_up + 1).cpu()


def test_a_bad_batch_leaves_the_weights_as_they_were():
    model = torch.nn.Embedding(4, 2).to("xla")
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), model.weight.tolist()
    with pytest.raises(IndexError):
        model(late([1, 9])).square().sum().backward()
        optimizer.step()
        torch_pjrt.sync(wait=True)
    assert model.weight.tolist() == before


def test_a_failed_compile_spoils_only_its_op(monkeypatch):
    real = executables._compile

    def refuse_cosine(lowered, overrides):
        if "stablehlo.cosine" in lowered.as_text():
            raise RuntimeError("no cosines today")
        return real(lowered, overrides)

    monkeypatch.setattr(executables, "_compile", refuse_cosine)
    x = torch.zeros(11).to("xla")
    before, victim, after = x + 1, x.cos(), x + 2
    with pytest.raises(RuntimeError, match=r"aten::cos failed, at .*test_errors.py:\d+: no cosines today"):
        victim.cpu()
    assert (before + after).tolist() == [3] * 11


def test_an_allocation_that_cannot_fit_raises_at_the_call():
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(1 << 45, device="xla")
    assert torch.ones(2, device="xla").sum().item() == 2


def test_a_program_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr(client, "device_memory", lambda: 1 << 20)
    small, large = torch.ones(13, device="xla"), torch.ones(1 << 20, device="xla")
    with pytest.raises(torch.OutOfMemoryError, match="needs 4 MiB"):
        large.cpu()
    assert small.sum().item() == 13


def test_ctrl_c_during_a_compile_loses_nothing(monkeypatch):
    x = torch.ones(17).to("xla").mul_(5)
    real, was_interrupted = executables._compile, threading.Event()

    def compile_until_interrupted(*arguments):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        assert was_interrupted.wait(60)
        return real(*arguments)

    monkeypatch.setattr(executables, "_compile", compile_until_interrupted)
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)  # a background job ignores SIGINT
    with pytest.raises(KeyboardInterrupt):
        x.cpu()
    signal.signal(signal.SIGUSR1, previous)
    was_interrupted.set()
    assert x.tolist() == [5] * 17


@pytest.mark.slow
def test_ctrl_c_at_any_moment_loses_nothing():
    run_python("""
        import random, signal, time, torch, torch_pjrt
        count, twice = torch.zeros(50_000, device="xla"), torch.zeros(50_000, device="xla")
        for _ in range(2):
            torch._foreach_add_([count, twice], [1, 2])
            count[0].item()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        random.seed(0)
        def work():  # Python 3.13.0 leaves a loop's backward jump out of a try in the same function
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 4e-3))
            while signal.getitimer(signal.ITIMER_REAL)[0]:  # Python drops an interrupt that strikes a finalizer
                torch._foreach_add_([count, twice], [1, 2])
                count[0].item()
            time.sleep(0.001)
        for _ in range(150):
            try:
                work()
            except KeyboardInterrupt:
                pass
        assert count[0] > 2 and torch.equal(count * 2, twice)
    """)


def test_threads_record_and_read_at_once():
    shared = torch.arange(4.0, device="xla")

    def work(number):
        x = torch.full((4,), float(number), device="xla", requires_grad=True)
        (x * x * shared).sum().backward()
        return x.grad.tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(12))) == [[2 * n * i for i in range(4)] for n in range(12)]


def test_a_spoiled_tensor_can_be_overwritten_and_one_that_missed_a_write_can_be_written_again():
    table, total = torch.ones(4).to("xla"), torch.zeros(1).to("xla")
    spoiled = table[late([7])]
    total += spoiled
    with pytest.raises(IndexError):
        for _ in range(2):
            torch_pjrt.sync()
            total += 1
        total.cpu()
    assert (spoiled.zero_().item(), total.item()) == (0, 1)
