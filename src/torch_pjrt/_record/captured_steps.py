"""A step that is recorded once, and then run again and again on whatever its tensors hold."""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torch_pjrt._execute import executor
from torch_pjrt._execute.jobs import Job
from torch_pjrt._execute.values import Value
from torch_pjrt._ir.graph import Graph
from torch_pjrt._record import capture, recorder
from torch_pjrt._runtime.source import Line
from torch_pjrt._schedule.schedules import Allowed
from torch_pjrt._shim import native


@dataclass(frozen=True)
class _Draws:
    """The default generator's stream during a capture."""

    seed: int
    first: int
    count: int


class CapturedStep:
    """It names tensors by their storages, and keeps none of them alive."""

    def __init__(self, device: int, tape: native.Tape, first_own_storage: int, draws: _Draws) -> None:
        recording, written = tape.recording, tape.pending()
        self._device, self._draws, self._numbers = device, draws, recording.numbers
        self._graph = Graph.of(recording.nodes(), len(recording.inputs), [source for source, _ in written])
        self._lines: list[Line] = list(map(recording.line, range(len(recording))))
        self._outputs = [storage for _, storage in written]
        self._streams = [each.numbers[-2] for each in self._graph.statements() if each.plan.draws]
        for seed, offset in (self._numbers[place : place + 2] for place in self._streams):
            if seed != draws.seed or not 0 <= offset - draws.first < draws.count:
                raise RuntimeError("A captured graph can draw random numbers only from the device's default generator.")
        # What the step made for itself, such as an upload, starts each run as it was.
        self._inputs: list[int | Value] = [
            storage if storage < first_own_storage and native.is_alive(storage) else value
            for storage, value in zip(tape.input_storages, recording.inputs)
        ]
        self._storages = [each for each in self._inputs if isinstance(each, int)]
        constants = [each for each in self._inputs if not isinstance(each, int)]
        native.start_reading(constants)
        weakref.finalize(self, native.stop_reading, constants).atexit = False

    def run(self) -> None:
        me, device, reason = recorder.current(), self._device, "a captured graph was replayed"
        me.cut(reason, device)
        queue, tape = me.queue(device), me.tapes[device]
        with queue.state.lock:
            if not all(map(native.is_alive, self._storages)):
                raise RuntimeError("A tensor that the captured graph reads has been freed or resized. Keep it alive.")
            for storage in [each for each in self._storages if native.writer(each) is not None]:
                recorder.hand_over(storage)
            inputs = [native.stored(each) or Value() if isinstance(each, int) else each for each in self._inputs]
            outputs = [Value() for _ in self._outputs]
            native.start_reading(inputs)
            for storage, value in zip(self._outputs, outputs):
                native.store(storage, value)
            donatable = frozenset([index for index, value in enumerate(inputs) if native.is_donatable(value)])
            cut, places = me.cut_at(device, tape.start, self._lines.__getitem__), range(len(self._lines))
            tape.start += len(places)
            me.submit(
                Job(cut, self._graph, self._fresh_numbers(), inputs, donatable, outputs, places, ~Allowed.PADDING),
                reason,
            )
            executor.launch_all(queue)
        me.raise_failures()

    def _fresh_numbers(self) -> list[int | float | complex]:
        """Return its numbers, with the draws that the step's own code would make now."""
        numbers = list(self._numbers)
        if self._draws.count:
            seed, first = native.draw(None, self._device)
            native.default_generator(self._device).set_offset(first + self._draws.count)
            for place in self._streams:
                numbers[place : place + 2] = seed, numbers[place + 1] - self._draws.first + first
        return numbers


@contextlib.contextmanager
def capturing(device: int, found: list[CapturedStep]) -> Iterator[None]:
    """Record the block's ops without running them, and add the step to `found` if it has any."""
    me, generator = recorder.current(), native.default_generator(device)
    recorder.sync("a graph's capture began")
    first_own_storage = native.locate(torch.empty(1, device=torch.device("xla", device)))[0]
    seed, first = native.draw(None, device)
    generator.set_offset(first)
    with capture.private_tapes(has_good_indices=False) as tapes:
        native.pause_draws(False)  # so that code which restores the generator's state repeats its draws
        me.is_capturing_step = True
        try:
            yield
        finally:
            me.is_capturing_step = False
            draws = _Draws(seed, first, generator.get_offset() - first)
            generator.set_offset(first)
    if others := [f"xla:{index}" for index, tape in tapes.items() if index != device and len(tape)]:
        raise RuntimeError(f"A graph that is captured on xla:{device} cannot have ops on {others[0]}.")
    if len(tapes.get(device, ())):
        found.append(CapturedStep(device, tapes[device], first_own_storage, draws))
