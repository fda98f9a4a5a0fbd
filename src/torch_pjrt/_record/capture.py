"""Runs torch code on a private tape, and turns what it recorded into a lowering."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jax import Array

from torch_pjrt._execute import executor
from torch_pjrt._execute.values import Value, without_padding
from torch_pjrt._ir.array_types import POISONED
from torch_pjrt._ir.graph import FORWARD, Graph
from torch_pjrt._ir.plans import digest_of
from torch_pjrt._ir.views import View
from torch_pjrt._lowering.context import Context
from torch_pjrt._programs import strided
from torch_pjrt._programs.tracing import Cell, Tracing
from torch_pjrt._record import recorder
from torch_pjrt._runtime import client
from torch_pjrt._runtime.source import Line
from torch_pjrt._shim import native


@dataclass(frozen=True)
class _Place:
    source: int
    view: View
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor, source_of: Callable[[int], int]) -> "_Place":
        storage, nbytes, offset = native.locate(tensor)
        return cls(source_of(storage), View.of(tensor, nbytes), offset)


@dataclass(eq=False)
class Segment:
    """Captured ops as a function from arrays to arrays. Its numbers are fixed, but its random draws are not."""

    graph: Graph
    numbers: list[Any]
    lines: list[Line]
    constants: list[Any]  # each input's array, unless it is a parameter
    parameters: list[_Place]
    results: list[_Place | None]

    @classmethod
    def of(cls, recording: native.Recording, constants: list[Any], *places: Any) -> "Segment":
        # Whoever calls it decides whether its writes are an update.
        graph = Graph.of([(plan, sources, FORWARD) for plan, sources, _ in recording.nodes()], len(constants))
        return cls(graph, recording.numbers, list(map(recording.line, range(len(recording)))), constants, *places)

    @property
    def draws(self) -> int:
        return sum(plan.draws for plan in self.graph.plans)

    @property
    def identity(self) -> str | None:
        """As a lowering's."""
        if any(each is not None for each in self.constants) or not all(p.is_portable for p in self.graph.plans):
            return None
        return digest_of((self.graph.digest, self.numbers_for((0, 0)), self.parameters, self.results))

    def key(self) -> Hashable:
        """Return what is equal, in this process, for segments that differ only in their numbers."""
        constants = tuple(
            None if each is None else (each.shape, client.to_host(each).tobytes()) for each in self.constants
        )
        return self.graph.nodes, constants, *self.parameters, None, *self.results

    def patterns(self) -> Hashable:
        """Return what is equal for segments that differ only in their sizes, numbers and constants."""
        return tuple(plan.sized.pattern for plan in self.graph.plans)

    def __call__(self, op: Context, arrays: Sequence[Array]) -> list[Array | None]:
        inputs = [Cell(constant, origin=index) for index, constant in enumerate(self.constants)]
        for place, array in zip(self.parameters, arrays):
            cell = inputs[~place.source]
            cell.array = strided.write(place.view, cell.array, array, place.offset)
        tracing = Tracing(has_forward_pass=False)
        if op.may_write is not None:
            tracing.earlier_passed, tracing.guarded_inputs = op.may_write, range(len(inputs))
        outputs = sorted({place.source for place in self.results if place and place.source >= 0})
        kept = Graph.of(self.graph.nodes, self.graph.inputs, outputs)
        values = tracing.run(kept, inputs, self.numbers_for(op.stream), self.lines.__getitem__)
        op.checks += [check.within(name) for _, name, check in tracing.checks]
        op.codes += tracing.codes
        return [
            None if p is None else strided.read(p.view, tracing.final(values[p.source]), p.offset) for p in self.results
        ]

    def numbers_for(self, stream: tuple[Any, ...] | None) -> list[Any]:
        numbers, drawn = list(self.numbers), 0
        for step in self.graph.statements():
            if step.plan.draws and stream is not None:
                numbers[step.numbers[-2]], numbers[step.numbers[-1]] = stream[0], stream[1] + drawn
                drawn += step.plan.draws
        return numbers


@contextlib.contextmanager
def private_tapes(has_good_indices: bool) -> Iterator[dict[int, native.Tape]]:
    """Record on tapes that never run. A backward pass must stay on this thread, and signal handlers are held back."""
    captures = recorder.current().captures
    with native.Lock(), torch.autograd.set_multithreading_enabled(False):
        was_paused, trusted = native.pause_draws(True), native.trust_indices(has_good_indices)
        captures.append({})
        native.switch_tapes(True)
        try:
            yield captures[-1]
        finally:
            captures.pop()
            native.switch_tapes(bool(captures))
            native.pause_draws(was_paused)
            native.trust_indices(trusted)


def stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor like this one with a blank storage of its own."""
    return torch.empty_like(tensor, memory_format=torch.preserve_format)


def capture(
    function: Callable[[], Sequence[torch.Tensor | None]],
    parameters: Sequence[torch.Tensor],
    device: int,
    has_good_indices: bool = False,
) -> tuple[Segment, Sequence[torch.Tensor | None]]:
    """Capture `function`, which reads `parameters` (stand-ins) and returns its results.

    Any other tensor that it reads becomes a constant. Raises CutInCapture if it needs a value.
    With `has_good_indices`, the caller vouches for every index, and none is checked.
    """
    outer = [tapes[device] for tapes in recorder.current().captures if device in tapes]
    with private_tapes(has_good_indices) as tapes:
        tape = recorder.tape_for(device)

        def source_of(storage: int) -> int:
            recorder.hand_over(storage)
            return tape.source_of(storage)

        places = [_Place.of(parameter, source_of) for parameter in parameters]
        given = len(tape.recording.inputs)
        returned = function()
        results = [None if tensor is None else _Place.of(tensor, source_of) for tensor in returned]
        if len(tapes) > 1:
            raise recorder.CutInCapture("captured code must stay on one device")
        read = tape.recording.inputs[given:]
        if any(each.has_written(value) for each in outer for value in read):
            raise recorder.CutInCapture("captured code reads a tensor from outside that is still pending")
        constants = [None] * given + _arrays_of(read, device)
        for value in read:
            value.is_shared = True
    return Segment.of(tape.recording, constants, places, results), returned


def pending_work(tensors: Sequence[torch.Tensor]) -> Segment:
    """Return what this thread's tape would compute for these tensors.

    Hold the device's lock for as long as you use it.
    """
    device = tensors[0].device.index
    tape = recorder.tape_for(device)
    recording = tape.snapshot()

    def source_of(storage: int) -> int:
        if native.writer(storage) is not tape:
            recorder.hand_over(storage)
        if (source := tape.find(storage)) is not None:
            return source
        recording.inputs.append(native.stored(storage) or Value())
        return -len(recording.inputs)

    results = [_Place.of(tensor, source_of) for tensor in tensors]
    return Segment.of(recording, _arrays_of(recording.inputs, device), [], results)


def _arrays_of(values: Sequence[Value], device: int) -> list[Any]:
    queue = recorder.current().queue(device)
    with queue.state.lock:
        for value in values:
            executor.wait_for(queue, value, for_checks=False)
            if value.type is POISONED:
                raise value.failure.exception()
        return [without_padding(value).array for value in values]
