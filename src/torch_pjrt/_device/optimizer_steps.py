"""Makes an optimizer's step all or nothing, and cuts the tape after it.

On the CPU, an error in the forward pass means that `step()` is never called. Here it can be found later: in a region,
or if memory runs out. So a step's ops are recorded as an update, whose writes the device leaves out after a failure,
and what the step did on the host (counting, or making its state) is undone when the error is raised.
"""

import functools
import itertools
import sys
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from operator import is_
from types import FrameType
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from torch_pjrt._device import dispatch, sharding, sparse
from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._device.handlers import handles
from torch_pjrt._device.ops import transfer
from torch_pjrt._ir.graph import FORWARD, UPDATE
from torch_pjrt._private import patches
from torch_pjrt._record import recorder
from torch_pjrt._shim import native

_NO_STEP = ". No optimizer step has been taken since."


def connect() -> None:
    optimizers.register_optimizer_step_pre_hook(_before_step)
    optimizers.register_optimizer_step_post_hook(_after_step)
    patches.apply("torch.amp:GradScaler.step", _scaled_step)


def _positions(me: recorder.Recorder) -> dict[int, int]:
    return {device: tape.start + len(tape) for device, tape in me.tapes.items()}


def _plain_parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    plain = (torch.nn.Parameter, torch.Tensor)
    every = [p for group in optimizer.param_groups for p in group["params"]]
    return [p for p in every if type(p) in plain and p.layout == torch.strided]


class _Snapshot:
    """An optimizer's state on the host, at the start of an update."""

    def __init__(self, optimizer: torch.optim.Optimizer, me: recorder.Recorder, previous: "_Snapshot | None") -> None:
        self.start, self.end = _positions(me), dict[int, int]()  # of the update, on each device
        self._state_id = id(optimizer.state)
        entries = [entry for entry in optimizer.state.values() if isinstance(entry, dict)]
        self._objects: list[Any] = [*optimizer.state, *itertools.chain.from_iterable(map(dict.values, entries))]
        # Most optimizers keep the same tensors from step to step.
        if (
            previous
            and len(previous._objects) == len(self._objects)
            and all(map(is_, previous._objects, self._objects))
        ):
            self._entries: list[tuple[Any, dict[Any, Any]]] = previous._entries
            self._counters: dict[torch.Tensor, Any] = previous._counters
        else:
            self._entries = [(key, entry.copy()) for key, entry in optimizer.state.items() if isinstance(entry, dict)]
            self._counters = {
                value: key
                for key, entry in self._entries
                for value in entry.values()
                if type(value) is torch.Tensor and value.is_cpu and value.ndim == 0
            }
        self._counts = list(map(torch.Tensor.item, self._counters))
        self._data = [(p, p.data) for p in _plain_parameters(optimizer)]

    def note_end(self, me: recorder.Recorder) -> None:
        self.end = _positions(me)
        self._data = [(p, old) for p, old in self._data if p.data_ptr() != old.data_ptr()]

    def restore(self, optimizer: torch.optim.Optimizer, device: int) -> None:
        def is_affected(key: Any) -> bool:
            return isinstance(key, torch.Tensor) and key.device == torch.device("xla", device)

        for parameter, old in self._data:  # an optimizer may assign `p.data`, and not write to it
            if is_affected(parameter):
                parameter.data = old
        if id(optimizer.state) != self._state_id:  # another state was loaded since
            return
        for key in list(filter(is_affected, optimizer.state)):
            del optimizer.state[key]
        optimizer.state.update((key, entry.copy()) for key, entry in self._entries if is_affected(key))
        for (counter, key), value in zip(self._counters.items(), self._counts):
            if is_affected(key):
                counter.detach().fill_(value)


@dataclass
class _Running:
    frame: FrameType  # of torch's wrapper around `step`
    outer_phase: int
    is_first: bool
    snapshot: _Snapshot | None = None


class _Updates:
    """One thread's steps: those that are running, and those that a failure could still undo."""

    def __init__(self, me: recorder.Recorder) -> None:
        self._me = me
        self.running: list[_Running] = []
        self.makes_state = False
        self._snapshots = weakref.WeakKeyDictionary[torch.optim.Optimizer, deque[_Snapshot]]()

    def resume(self, optimizer: torch.optim.Optimizer) -> None:
        """Call this at a step's start, and again after each call of its closure."""
        snapshots = self._snapshots.setdefault(optimizer, deque())
        previous = snapshots[-1] if snapshots else None
        while snapshots and self._is_safe(snapshots[0]):
            snapshots.popleft()
        if not self._me.captures:
            self.running[-1].snapshot = snapshot = _Snapshot(optimizer, self._me, previous)
            snapshots.append(snapshot)
        self._enter(UPDATE, self.running[-1].is_first)

    def pause(self) -> None:
        if (snapshot := self.running[-1].snapshot) is not None and not snapshot.end:
            snapshot.note_end(self._me)
        self._enter(FORWARD, False)

    def end(self) -> None:
        self.pause()
        ended = self.running.pop()
        self._enter(ended.outer_phase, bool(self.running) and self.running[-1].is_first)

    def end_abandoned(self) -> None:
        """torch calls no hook after a step that raises."""
        while self.running and not _is_on_stack(self.running[-1].frame):
            self.end()

    def undo_after(self, device: int, failed_at: int) -> str:
        """Return what to add to the error's message."""
        note = ""
        for optimizer, snapshots in list(self._snapshots.items()):
            if first := next((s for s in snapshots if not s.end or s.end.get(device, 0) > failed_at), None):
                first.restore(optimizer, device)
                is_inside = first.start.get(device, 0) <= failed_at
                note = ". The optimizer's step may be partly made." if is_inside else note or _NO_STEP
            snapshots.clear()
        return note

    def _enter(self, phase: int, makes_state: bool) -> None:
        native.set_phase(phase)
        self.makes_state = makes_state
        native.intercept(dispatch.route_id("zero_") if makes_state else -1)

    def _is_safe(self, snapshot: _Snapshot) -> bool:
        """Return whether its update, and all before that, is known to have passed."""
        for device, end in snapshot.end.items():
            queue = self._me.queues[device]
            jobs = [*(flight.job for flight in list(queue.flights)[:1]), *list(queue.jobs)[:1]]
            if queue.failure is not None or end > (jobs[0].cut.start if jobs else self._me.tapes[device].start):
                return False
        return bool(snapshot.end)


def _is_on_stack(wanted: FrameType) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not wanted:
        frame = frame.f_back
    return frame is wanted


@hidden_from_dynamo
def _before_step(optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling() or native.forked():
        return None
    if not any(getattr(p, "is_xla", False) for group in optimizer.param_groups for p in group["params"]):
        return None
    if recorder.current().is_capturing_step and not all(g.get("capturable", True) for g in optimizer.param_groups):
        raise RuntimeError(f"To capture its step in a graph, make the {type(optimizer).__name__} with capturable=True.")
    if not getattr(recorder.current().updates, "running", None):
        recorder.raise_due("optimizer.step() must not begin after an error")
    with native.Lock():
        me = recorder.current()
        updates = me.updates = me.updates or _Updates(me)
        updates.end_abandoned()
        updates.running.append(_Running(sys._getframe(1), native.set_phase(UPDATE), is_first=not optimizer.state))
        updates.resume(optimizer)
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": _outside_update(kwargs["closure"], optimizer, updates)}
    if len(args) > 1 and callable(args[1]) and not isinstance(args[1], torch.nn.Module):
        return (args[0], _outside_update(args[1], optimizer, updates), *args[2:]), kwargs
    return None


def _outside_update(closure: Callable[..., Any], optimizer: torch.optim.Optimizer, updates: _Updates) -> Any:
    step = updates.running[-1]

    @functools.wraps(closure, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if not any(each is step for each in updates.running):  # the optimizer kept it for later
            return closure(*args, **kwargs)
        updates.pause()
        result = closure(*args, **kwargs)
        updates.resume(optimizer)
        return result

    return call


@hidden_from_dynamo
def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling() or native.forked():
        return
    with native.Lock():
        updates = recorder.current().updates
        if updates is not None:
            updates.end_abandoned()
            if updates.running and updates.running[-1].frame is sys._getframe(1):
                is_first = updates.running[-1].is_first
                updates.end()
                if is_first and recorder.current().is_capturing_step and any(optimizer.state.values()):
                    optimizer.state.clear()
                    raise RuntimeError("Take one optimizer step before the capture, or each replay would be the first.")
        sparse.make_momentum_dense(optimizer)
        sharding.lay_out_state_like_parameters(optimizer)
        recorder.automatic_cut("optimizer.step() finished")


def _scaled_step(original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """After an error in here, the scaler would take the next step's gradients for unscaled already."""
    try:
        return original(scaler, optimizer, *args, **kwargs)
    except Exception:
        if getattr(getattr(scaler, "_scale", None), "is_xla", False):
            scaler._per_optimizer_states.pop(id(optimizer), None)
            for name in ("grad_scale", "found_inf"):
                vars(optimizer).pop(name, None)
        raise


@handles("zero_")
def _zero_state(tensor: torch.Tensor) -> Any:
    """An optimizer's new state is uploaded, so that it is an input now, as it will be in later steps."""
    if not getattr(recorder.current().updates, "makes_state", False) or not transfer.can_replace(tensor):
        return NotImplemented
    transfer.upload_zeros(tensor)
    return tensor
