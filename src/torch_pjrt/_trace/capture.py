"""Runs torch code on a private tape, and turns what it recorded into a lowering."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jax import Array

from torch_pjrt._lowering.context import Op
from torch_pjrt._runtime.source import Line
from torch_pjrt._shim import native
from torch_pjrt._trace import executor, recorder
from torch_pjrt._trace.evaluation import Cell, Evaluation, Node
from torch_pjrt._trace.tape import Tape
from torch_pjrt._trace.values import Value
from torch_pjrt._trace.views import View


@dataclass(frozen=True)
class _Place:
    source: int
    view: View
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor, tape: Tape) -> "_Place":
        serial, nbytes, offset = native.locate(tensor)
        return cls(tape[serial], View.of(tensor, nbytes), offset)


@dataclass(eq=False)
class Segment:
    """Captured ops as a function from arrays to arrays. Its numbers are fixed, but its random draws are not."""

    nodes: tuple[Node, ...]
    numbers: list[Any]
    lines: list[Line]
    constants: list[Any]  # each tape input's array, unless it is a parameter
    parameters: list[_Place]
    results: list[_Place | None]

    @property
    def draws(self) -> int:
        return sum(plan.draws for plan, _ in self.nodes)

    def __call__(self, op: Op, arrays: Sequence[Array]) -> list[Array | None]:
        inputs = [Cell(constant) for constant in self.constants]
        for place, array in zip(self.parameters, arrays):
            cell = inputs[~place.source]
            cell.array = place.view.write(cell.array, array, place.offset)
        numbers, end, drawn = list(self.numbers), 0, 0
        for plan, _ in self.nodes:
            end += len(plan.slots)
            if plan.draws and op.stream is not None:
                numbers[end - 2 : end] = op.stream[0], op.stream[1] + drawn
                drawn += plan.draws
        evaluation = Evaluation()
        produced = evaluation.run(self.nodes, inputs, numbers, self.lines)
        for (_, name, check), code in zip(evaluation.checks, evaluation.codes):
            assert check is not None
            op.checks.append(check.within(name))
            op.codes.append(code)
        cells = [*produced, *reversed(inputs)]  # so that ~i finds input i
        return [None if p is None else p.view.read(cells[p.source].array, p.offset) for p in self.results]


@contextlib.contextmanager
def private_tapes() -> Iterator[recorder.Tapes]:
    """Other threads wait meanwhile, so a backward pass has to run on this one."""
    with recorder.lock, torch.autograd.set_multithreading_enabled(False):
        tapes = recorder.Tapes(private=True)
        was_paused = native.pause_draws(True)
        recorder.stack.append(tapes)
        try:
            yield tapes
        finally:
            recorder.stack.pop()
            native.pause_draws(was_paused)


def stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor like this one with a blank storage of its own."""
    return torch.empty_like(tensor, memory_format=torch.preserve_format)


def capture(
    function: Callable[[], Sequence[torch.Tensor | None]], parameters: Sequence[torch.Tensor], device: int
) -> tuple[Segment, Sequence[torch.Tensor | None]]:
    """Capture `function`, which reads `parameters` (stand-ins) and returns its results.

    Any other tensor that it reads becomes a constant. Raises CutInCapture if it needs a value.
    """
    with private_tapes() as tapes:
        tape = tapes[device]

        places = [_Place.of(parameter, tape) for parameter in parameters]
        given = len(tape.inputs)
        returned = function()
        results = [None if tensor is None else _Place.of(tensor, tape) for tensor in returned]
        if len(tapes) > 1:
            raise recorder.CutInCapture("captured code must stay on one device")
        outer = [each[device] for each in recorder.stack[:-1] if device in each]
        if any(each.is_pending(serial) for each in outer for serial in tape.serials[given:]):
            raise recorder.CutInCapture("captured code reads a tensor from outside that is still pending")
        constants = [None] * given + _arrays_of(tape.inputs[given:])
        for value in tape.inputs[given:]:
            value.pinned = True
    return Segment(tuple(tape.nodes), tape.numbers, tape.lines, constants, places, results), returned


def pending_work(tensors: Sequence[torch.Tensor]) -> Segment:
    """What the live tape would compute for these tensors. Hold the lock for as long as you use it."""
    live = recorder.stack[-1][tensors[0].device.index]
    tape = Tape(live.device, live.review_at)
    tape.update(live)
    tape.inputs += live.inputs
    results: list[_Place | None] = [_Place.of(tensor, tape) for tensor in tensors]
    return Segment(tuple(live.nodes), live.numbers, live.lines, _arrays_of(tape.inputs), [], results)


def _arrays_of(values: Sequence[Value]) -> list[Any]:
    if executor.queue or any(value.array is not None for value in values):
        executor.wait()
    for value in values:
        if value.failure is not None:
            raise value.failure.exception()
    return [value.array for value in values]
