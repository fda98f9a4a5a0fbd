"""Streams, events, pinned memory and uploads beside a running step."""

import threading

import pytest
import torch
from support import late

import torch_pjrt
from torch_pjrt._device import marks
from torch_pjrt._record import recorder


class Gate:
    """Stands in for a program's status, so that the program seems to run until the gate is opened."""

    def __init__(self):
        self.opened = threading.Event()

    def is_ready(self):
        return self.opened.is_set()

    def block_until_ready(self):
        assert self.opened.wait(20)

    def __call__(self, x):
        result = x.clone()
        torch_pjrt.sync()
        flight = recorder.current().queue(0).flights[-1]
        flight.status.block_until_ready()
        flight.status = self
        return result


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.opened.set()


def test_streams_and_plain_events_neither_cut_nor_wait():
    x, side = torch.ones(3).to("xla"), torch.xla.Stream(priority=-1)
    with torch_pjrt.explain() as report:
        y = x + 1
        side.wait_stream(torch.xla.current_stream())
        with torch.xla.stream(side):
            y = y * 2
            y.record_stream(side)
            done = side.record_event()
        torch.xla.current_stream().wait_event(done)
        event = torch.xla.Event()
        event.record()
        event.wait(side)
        side.wait_event(side.record_event(event))
        assert isinstance(event, torch.xla.Event) and not isinstance(torch.Event("cpu"), torch.xla.Event)
    assert report == [] and torch_pjrt.metrics().executions == 0
    event.synchronize()
    assert torch_pjrt.metrics().executions == 1 and done.query() and side.query()
    assert y.tolist() == [4, 4, 4]


def test_the_current_stream_is_restored_and_is_the_threads_own():
    last = torch.xla.device_count() - 1
    side, seen = torch.xla.Stream(last), []
    assert side != torch.xla.default_stream(last) != torch.Stream(f"xla:{last}") != side
    with side:
        assert torch.xla.current_stream() == side and torch.xla.current_device() == last
        with torch.xla.stream(None):
            assert torch.xla.current_stream() == side
        other = threading.Thread(target=lambda: seen.append(torch.xla.current_stream(last)))
        other.start()
        other.join()
    assert seen == [torch.xla.current_stream(last)] == [torch.xla.default_stream(last)]
    assert torch.xla.current_device() == 0


def test_an_event_waits_only_for_what_came_before_it(gate):
    x = torch.ones(2, device="xla") + 1
    before, after = torch.Event("xla"), torch.Event("xla")
    before.record()
    torch_pjrt.sync()
    y = gate(x)
    after.record()
    assert not after.query() and not torch.xla.current_stream().query()
    before.synchronize()
    gate.opened.set()
    waiter = threading.Thread(target=after.synchronize)
    waiter.start()
    waiter.join()
    assert after.query() and y.tolist() == [2, 2]


def test_an_events_time_is_when_the_work_before_it_ended(gate, monkeypatch):
    now = [10.0]
    monkeypatch.setattr(marks, "time", type("Clock", (), {"perf_counter": staticmethod(lambda: now[0])}))
    start, end = torch.Event("xla", enable_timing=True), torch.xla.Event(enable_timing=True)
    start.record()
    y = gate(torch.ones(2, device="xla"))
    end.record()
    with pytest.raises(RuntimeError, match="must be completed"):
        start.elapsed_time(end)
    now[0] = 12.5
    gate.opened.set()
    end.synchronize()
    assert start.elapsed_time(end) == 2500 and y.tolist() == [1, 1]


def test_synchronizing_raises_what_failed_before():
    picked = torch.ones(2, device="xla")[late([5])]
    with pytest.raises(IndexError):
        torch.xla.current_stream().record_event().synchronize()
    del picked


def test_bad_streams_and_events():
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.Stream("xla:99")
    with pytest.raises(ValueError, match="stream of the xla device"):
        torch.xla.stream(torch.Stream("cpu"))
    with pytest.raises(TypeError, match="Expected a stream"):
        torch.xla.set_stream(0)
    with pytest.raises(NotImplementedError, match="between processes"):
        torch.xla.Event(interprocess=True)
    with pytest.raises(ValueError, match="enable_timing"):
        torch.xla.Event().elapsed_time(torch.xla.Event())


def test_pinned_memory():
    x = torch.arange(6.0).view(2, 3).t()
    pinned = x.pin_memory()
    assert pinned.is_pinned() and pinned[1].is_pinned() and pinned.pin_memory() is pinned
    assert pinned.stride() == x.stride() and torch.equal(pinned, x)
    assert not x.is_pinned() and not pinned.clone().is_pinned() and not pinned.to("xla").is_pinned()
    for made in (
        torch.zeros(2, pin_memory=True),
        torch.empty_like(x, pin_memory=True),
        x.untyped_storage().pin_memory(None),  # torch 2.11 would take "cuda"
    ):
        assert made.is_pinned()
    assert torch.tensor([1, 2], pin_memory=True).is_pinned()


@pytest.mark.parametrize("size", [4, 1 << 16])
def test_an_upload_overlaps_the_running_step_and_frees_its_source_at_once(gate, size):
    source, buffer = torch.ones(size, pin_memory=True), torch.zeros(size).to("xla")
    running = gate(buffer)
    step = torch.xla.current_stream().record_event()
    assert not step.query()
    batch = source.to("xla", non_blocking=True)
    buffer.copy_(source.fill_(2), non_blocking=True)
    source.fill_(3)
    assert not step.query()
    gate.opened.set()
    assert [each.mean().item() for each in (running, batch, buffer)] == [0, 1, 2]


def test_a_copy_to_the_host_that_does_not_block_arrives_with_its_event():
    x, event = torch.arange(6.0).view(2, 3).to("xla"), torch.xla.Event()
    with torch.inference_mode():
        pinned = torch.zeros(3, 2, dtype=torch.int64).pin_memory().T
        pinned.copy_(x * 2, non_blocking=True)
    fresh = x.to("cpu", non_blocking=True)
    x.add_(100)  # the copies have the values that it had
    event.record()
    later = x * 3
    torch_pjrt.sync()
    assert (torch_pjrt.metrics().downloads, torch_pjrt.metrics().executions) == (0, 2)
    event.synchronize()
    assert (pinned.tolist(), fresh.tolist()) == ([[0, 2, 4], [6, 8, 10]], [[0, 1, 2], [3, 4, 5]])
    assert (torch_pjrt.metrics().downloads, torch_pjrt.metrics().waits) == (2, 0)
    assert later[0, 0].item() == 300


def poll(event):
    event.record()
    while not event.query():
        pass


@pytest.mark.parametrize(
    "wait",
    [lambda _: torch.xla.synchronize(), lambda old: old.item(), lambda _: poll(torch.xla.Event())],
    ids=["synchronize", "any read", "query"],
)
def test_whatever_waits_for_later_work_completes_such_a_copy(wait):
    old = torch.ones(()).to("xla")
    target = (torch.arange(3.0).to("xla") + 1).to("cpu", non_blocking=True)
    wait(old)
    assert target.tolist() == [1, 2, 3]


def test_such_a_copy_can_be_sent_back_at_once_and_one_to_plain_memory_waits():
    x = torch.arange(3.0).to("xla") + 1
    assert x.to("cpu", non_blocking=True)[1:].to("xla", non_blocking=True).tolist() == [2, 3]
    assert torch.zeros(3).copy_(x * 2, non_blocking=True).tolist() == [2, 4, 6]


def test_such_a_copy_of_a_failed_result_raises_each_time():
    failed = torch.zeros(3).to("xla")[late([5])]
    for _ in range(2):
        failed.to("cpu", non_blocking=True)
        with pytest.raises(IndexError, match="index 5"):
            torch.xla.synchronize()
