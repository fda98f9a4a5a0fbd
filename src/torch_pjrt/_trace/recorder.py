"""The live tapes: recording on them, cutting them, and getting at a storage's value."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch_pjrt._runtime import events, settings
from torch_pjrt._runtime.options import Options
from torch_pjrt._runtime.source import user_line
from torch_pjrt._shim import native
from torch_pjrt._trace import executor, limits
from torch_pjrt._trace.evaluation import Plan
from torch_pjrt._trace.jobs import Job
from torch_pjrt._trace.tape import Tape
from torch_pjrt._trace.values import Value, contents

# Guards everything in _trace. Re-entrant, as ops are recorded while others are planned.
lock = threading.RLock()
NEVER = 1 << 62


@dataclass
class Policy:
    """How tapes are cut and compiled. Cut before you change it."""

    options: Options = ()
    name: str | None = None
    automatic_cuts: bool = True
    before_cut: Callable[[str], None] | None = None  # is given the reason, and may refuse by raising
    on_job: Callable[[Job], None] | None = None  # sees each job once it is queued


class Tapes(dict[int, Tape]):
    """By device. Private ones belong to a capture, and are never run."""

    def __init__(self, private: bool = False) -> None:
        self.private = private

    def __missing__(self, device: int) -> Tape:
        review_at = 1 if settings.mode == "eager" else limits.FIRST_REVIEW
        self[device] = tape = Tape(device, review_at if policy.automatic_cuts and not self.private else NEVER)
        return tape


class CutInCapture(RuntimeError):
    """Code that is being captured needs the value of a tensor."""


policy = Policy()
stack = [Tapes()]  # the last is recorded on
_bytes_assigned = 0  # since the tapes were last checked for dead inputs


def record(plan: Plan, operands: tuple[int, ...], targets: tuple[int, ...], numbers: tuple[Any, ...]) -> None:
    """The shim calls this for every op, with the serial numbers of the storages read and written."""
    line = user_line()
    with lock:
        tape = stack[-1][plan.device]
        if plan is tape.cut_before:
            cut("a loop has recorded many ops without a read")
            tape = stack[-1][plan.device]
        node = (plan, tuple(map(tape.__getitem__, operands)))
        # No calls in these lines: Python raises KeyboardInterrupt only at a call or a loop.
        first = tape.produced
        tape.nodes += (node,)
        tape.numbers += numbers
        tape.lines += (line,)
        tape.produced = first + plan.outputs
        if plan.outputs == 1:
            tape[targets[0]] = first
        else:
            tape.update(zip(targets, range(first, tape.produced)))
        if len(tape.nodes) >= tape.review_at:
            _review(tape)


def _review(tape: Tape) -> None:
    if settings.mode == "eager":
        sync("TORCH_PJRT_MODE is eager", wait=True)
    elif len(tape.nodes) >= limits.MOST_NODES:
        cut(f"{len(tape.nodes)} ops are pending")
    else:
        release_dead()
        tape.review_at *= 2
        tape.cut_before = limits.loop_anchor(tape)


def release_dead() -> None:
    """Forget the storages that torch has freed."""
    freed = native.take_freed()
    holders: list[dict[int, Any]] = [contents, *(tape for tapes in stack for tape in tapes.values())]
    for holder in holders if freed else ():
        for serial in holder.keys() & freed:
            del holder[serial]


def cut(reason: str) -> None:
    """Start all pending work. Hold the lock."""
    tapes = stack[-1]
    if tapes.private:
        raise CutInCapture(f"{reason}, but the values of tensors are not known while code is being captured")
    release_dead()
    on_job, jobs = policy.on_job, []
    for tape in list(tapes.values()):
        job, values = tape.to_job(policy.options, policy.name)
        is_needed = bool(job.outputs) or tape.has_checks()
        if is_needed:
            if policy.before_cut is not None:
                policy.before_cut(reason)
            events.report("cut", f"{reason}, with {len(job.nodes)} ops pending")
            jobs.append(job)
        executor.queue += (job,) * is_needed
        del tapes[tape.device]
        contents.update(values)
    executor.run_queue()
    if on_job is not None:
        for job in jobs:
            on_job(job)


def sync(reason: str, wait: bool = False) -> None:
    """Start all pending work, and raise any failure that has come to light."""
    with lock:
        cut(reason)
        if wait:
            executor.wait()
        executor.raise_unreported()


def automatic_cut(reason: str) -> None:
    """A cut that is only good for speed or memory, and so is left out of regions and captures."""
    with lock:
        if policy.automatic_cuts and not stack[-1].private:
            sync(reason)


def is_pending(serial: int, device: int) -> bool:
    return any(device in tapes and tapes[device].is_pending(serial) for tapes in stack)


def value_of(serial: int, device: int, reason: str) -> Value:
    """A storage's finished value. Hold the lock for as long as you use its array."""
    tapes = stack[-1]
    may_fail = not tapes.private and policy.automatic_cuts and any(tape.has_checks() for tape in tapes.values())
    if may_fail or is_pending(serial, device) or (tapes.private and serial not in contents):
        cut(reason)
    executor.wait()
    executor.raise_unreported()
    value = contents.get(serial) or Value()
    if value.failure is not None:
        raise value.failure.exception()
    return value


def assign(serial: int, device: int, value: Value) -> None:
    """Replace all of a storage's contents. Ops that are already recorded keep the old ones."""
    global _bytes_assigned
    with lock:
        release_dead()
        tape = stack[-1].get(device)
        contents[serial] = value
        if tape is None:
            return
        tape.pop(serial, None)
        _bytes_assigned += value.array.nbytes
        if _bytes_assigned > limits.MOST_DEAD_BYTES // 4:
            _bytes_assigned = 0
            if limits.dead_bytes(tape) > limits.MOST_DEAD_BYTES:
                automatic_cut("pending ops hold on to many tensors that are no longer used")
