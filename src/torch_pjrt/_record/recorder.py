"""Each thread's tapes: cutting them, and getting at a storage's value.

Threads with tensors of their own never meet. One that uses a tensor which another has pending cuts that one's tape.
"""

import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch_pjrt._execute import arrivals, executor, scheduling
from torch_pjrt._execute.jobs import Cut, Job
from torch_pjrt._execute.state import Queue, state_of
from torch_pjrt._execute.values import Value, without_padding
from torch_pjrt._ir.array_types import POISONED
from torch_pjrt._ir.graph import FORWARD, Graph
from torch_pjrt._ir.plans import Constraint, fence
from torch_pjrt._passes import loops
from torch_pjrt._record import endings
from torch_pjrt._runtime import events, settings
from torch_pjrt._runtime.options import Options
from torch_pjrt._runtime.source import Line
from torch_pjrt._schedule import overlap
from torch_pjrt._schedule.schedules import ANY, Allowed
from torch_pjrt._shim import native

FIRST_REVIEW = 512  # nodes; a tape is reviewed again each time it has doubled
MOST_NODES = 1 << 16
MOST_DEAD_BYTES = 128 << 20
_type_of = operator.attrgetter("type")


@dataclass(frozen=True)
class Rules:
    """How one thread's tapes are cut and compiled. Cut before you change it."""

    options: Options | None = None  # in place of the process-wide ones
    name: str | None = None
    automatic_cuts: bool = True
    before_cut: Callable[[str], None] | None = None  # is given the reason, and may refuse by raising
    on_job: Callable[[Job], None] | None = None  # sees each job once it is queued


class CutInCapture(RuntimeError):
    """Code that is being captured needs the value of a tensor."""


class Recorder:
    """One thread's tapes and queues."""

    everyone: list["Recorder"] = []  # noqa: RUF012
    process_wide_options: Options = ()

    def __init__(self) -> None:
        self.tapes: dict[int, native.Tape] = {}  # by device
        self.queues: dict[int, Queue] = {}
        self.captures: list[dict[int, native.Tape]] = []  # private tapes, of which the last are recorded on
        self.is_capturing_step = False  # for `torch.xla.graph`, whose inputs are not constants
        self.rules = Rules()
        self.regions: list[Any] = []
        self.updates: Any = None  # its optimizers' steps, which are undone if they follow a failure
        self.answered: dict[int, tuple[int, set[int]]] = {}  # a tape's start, and the reads that needed no cut since
        self._bytes_assigned = 0  # since the tapes were last checked for dead inputs
        self.is_alive = native.adopt_thread(self)

    def tape(self, device: int) -> native.Tape:
        """Return the tape that is recorded on now."""
        if self.captures:
            return self.captures[-1].setdefault(device, native.Tape(True))
        self.queue(device)
        return self.tapes[device]

    def queue(self, device: int) -> Queue:
        if device not in self.queues:
            state = state_of(device)
            with state.lock:
                if device not in self.queues:
                    self.tapes[device], self.queues[device] = native.Tape(False), Queue(state)
                    self.tapes[device].review_at = _first_review()
                    state.queues.append(self.queues[device])
        return self.queues[device]

    def cut(self, reason: str, device: int | None = None, is_for_collective: bool = False) -> None:
        """Start its pending work, on one device or on all."""
        if self.captures:
            raise CutInCapture(f"{reason}, but the values of tensors are not known while code is being captured")
        if self.updates is not None:
            self.updates.end_abandoned()
        for index in list(self.queues) if device is None else [device]:
            queue, tape = self.queue(index), self.tapes[index]
            with queue.state.lock:
                if self.rules.before_cut is not None and (tape.has_checks or tape.pending()):
                    self.rules.before_cut(reason)
                self.enqueue(index, reason, is_for_collective)
                executor.launch_all(queue)

    def enqueue(self, device: int, reason: str, is_for_collective: bool = False) -> None:
        """Turn a tape into a job. Hold the device's lock. Any thread may call it."""
        tape, queue = self.tapes[device], self.queues[device]
        if not len(tape):
            return native.release_dead()
        start, must_run = tape.start, tape.has_checks or queue.awaits_collectives
        queue.awaits_collectives = False
        recording, key, kept, outputs, donatable = tape.cut()
        tape.review_at = _first_review()
        if not (outputs or must_run):
            return native.stop_reading(recording.inputs)
        graphs, inputs = queue.state.graphs, recording.inputs
        like = graphs.find(key)
        graph = like.resized(recording.plans()) if like else Graph.of(recording.nodes(), len(inputs), kept)
        if like is None:
            graphs.put(key, graph)
        job = Job(
            self.cut_at(device, start, recording.line, is_for_collective),
            graph,
            recording.numbers,
            inputs,
            donatable,
            outputs,
            range(len(graph.plans)),
            ANY,
        )
        self.submit(job, reason)

    def cut_at(self, device: int, start: int, line_at: Callable[[int], Line], is_for_collective: bool = False) -> Cut:
        options = Recorder.process_wide_options if self.rules.options is None else self.rules.options
        return Cut(device, options, self.rules.name, line_at, start, is_for_collective)

    def submit(self, job: Job, reason: str) -> None:
        """Queue a job. Hold the device's lock."""
        if job.cut.region is not None:
            job.allowed &= Allowed.PADDING
        self.queues[job.cut.device].jobs.append(job)
        if self.rules.on_job is not None:
            self.rules.on_job(job)
        if events.listeners:
            events.report("cut", f"{reason}, with {len(job.places)} ops pending")

    def raise_failure(self, device: int) -> None:
        """Raise the failure that has come to light, if one has. The device then takes updates again."""
        queue = self.queues[device]
        if queue.failure is None:
            return
        with queue.state.lock:
            self.enqueue(device, "an error was found")
            executor.finish(queue)
            failure, queue.failure = queue.failure, None
            if failure is not None:
                note = "" if self.updates is None else self.updates.undo_after(device, queue.failed_at)
                if note or not failure.was_raised:  # another thread may have, but a skipped step is news
                    raise failure.exception(note)

    def raise_failures(self) -> None:
        for device in list(self.queues):
            self.raise_failure(device)

    def finish(self) -> None:
        for queue in list(self.queues.values()):
            with queue.state.lock:
                executor.finish(queue)

    def finish_downloads(self, reason: str) -> None:
        """Complete the copies to the host that did not wait, as whatever is read next comes after them."""
        for device, queue in list(self.queues.items()):
            if queue.downloads and not self.captures:
                if self.tapes[device].start < queue.downloads[-1].position:
                    self.cut(reason, device)
                with queue.state.lock:
                    executor.finish_before(queue, max((each.position for each in queue.downloads), default=0))

    def note_upload(self, device: int, nbytes: int) -> None:
        self._bytes_assigned += nbytes
        if self._bytes_assigned > MOST_DEAD_BYTES // 4 and device in self.tapes:
            self._bytes_assigned = 0
            inputs = list(self.tapes[device].recording.inputs)
            if sum(getattr(v.array, "nbytes", 0) for v in inputs if not native.is_stored(v)) > MOST_DEAD_BYTES:
                automatic_cut("pending ops hold on to many tensors that are no longer used")


def current() -> Recorder:
    recorder = native.thread_recorder()
    if recorder is None:
        with native.Lock():  # a signal handler must not make a second one
            recorder = native.thread_recorder() or Recorder()
            Recorder.everyone.append(recorder)
        endings.retire_ended_threads(Recorder.everyone)
    return recorder


def lock_of(device: int) -> native.Lock:
    return state_of(device).lock


def is_capturing() -> bool:
    return bool(current().captures)


def tape_for(device: int) -> native.Tape:
    return current().tape(device)


def _first_review() -> int:
    return 1 if settings.mode == "eager" else FIRST_REVIEW


def review(device: int, is_at_anchor: bool) -> None:
    """The shim calls this when a tape has grown long, or its loop is about to take another turn."""
    recorder = current()
    tape = recorder.tapes[device]
    if not recorder.rules.automatic_cuts:
        tape.review_at, tape.cut_before = 2 * len(tape), None
    elif settings.mode == "eager":
        sync("TORCH_PJRT_MODE is eager", wait=True)
    elif is_at_anchor:
        recorder.cut("a loop has recorded many ops without a read", device)
    elif len(tape) >= MOST_NODES:
        recorder.cut(f"{len(tape)} ops are pending", device)
    else:
        native.release_dead()
        tape.review_at *= 2
        # The layers of a deep model repeat too, but each brings weights of its own.
        if not tape.meets_new_tensors(len(tape) // 2):
            tape.cut_before = loops.loop_anchor(tape.recording.plans(), tape.recording.phases())


def hand_over(storage: int) -> None:
    """Have the storage's pending value queued, as this thread is about to use it."""
    writer = native.writer(storage)
    for owner in list(Recorder.everyone):
        for device, tape in list(owner.tapes.items()):
            if tape is writer and owner is current():
                raise CutInCapture("captured code reads a tensor from outside that is still pending")
            if tape is writer:
                with lock_of(device):
                    owner.enqueue(device, "another thread uses one of its tensors")


def sync(reason: str, wait: bool = False) -> None:
    """Start this thread's pending work, and raise any failure that has come to light."""
    recorder = current()
    recorder.cut(reason)
    if wait:
        recorder.finish()
        endings.retire_ended_threads(Recorder.everyone)
        arrivals.finish()
    recorder.raise_failures()
    if wait:
        endings.raise_orphan()


def automatic_cut(reason: str) -> None:
    """Make a cut that is only good for speed or memory, and so is left out of regions and captures."""
    recorder = current()
    if recorder.rules.automatic_cuts and not recorder.captures:
        sync(reason)


def before_backward() -> None:
    """Raise a pending error first: on the CPU, an error in the forward pass leaves every gradient as it was."""
    raise_due("backward() must not begin after an error")
    recorder = current()
    if recorder.rules.automatic_cuts and not recorder.captures:
        for device, tape in list(recorder.tapes.items()):
            forward = tape.recording.plans()
            # A step whose sizes change stays in one piece, or its two parts could be padded unlike each other.
            is_steady = state_of(device).history.has_first_sizes(forward)
            if is_steady and overlap.is_worth_starting(forward, scheduling.policy()) and not uses_mesh(tape):
                recorder.cut("the forward pass can run while the backward pass is recorded", device)


def phase() -> int:
    native.set_phase(now := native.set_phase(FORWARD))
    return now


def uses_mesh(tape: native.Tape) -> bool:
    types = set(map(_type_of, tape.recording.inputs))
    return any(each is not None and each.on_mesh for each in types) or Constraint in set(
        map(type, set(tape.recording.plans()))
    )


def keep_apart(reason: str) -> None:
    """Have XLA finish what was recorded before it starts on what follows: by a cut, or else by a fence."""
    automatic_cut(reason)
    recorder = current()
    for device, tape in list((recorder.captures[-1] if recorder.captures else recorder.tapes).items()):
        if len(tape):
            native.record(fence(device), [])


def set_process_wide_options(options: Options) -> None:
    """Work runs with the options that it was recorded under, so each thread that follows them is cut."""
    if options == Recorder.process_wide_options:
        return
    if current().rules.options is None:
        current().cut("the compile options changed")
    for owner in list(Recorder.everyone):
        for device in list(owner.queues) if owner.rules.options is None else ():
            with lock_of(device):
                owner.enqueue(device, "the compile options changed")
    Recorder.process_wide_options = options


def finish_every_thread(reason: str) -> None:
    """Run all that any thread has recorded. An error is left for its own thread to raise."""
    for owner in list(Recorder.everyone):
        for device, queue in list(owner.queues.items()):
            with queue.state.lock:
                if device in owner.tapes:
                    owner.enqueue(device, reason)
                    executor.finish(queue)


def is_pending(storage: int, device: int) -> bool:
    private = [tapes[device].find(storage) for tapes in current().captures if device in tapes]
    return native.writer(storage) is not None or any(source is not None and source >= 0 for source in private)


def value_of(storage: int, device: int, reason: str) -> Value:
    """Return a storage's finished value. Hold the device's lock for as long as you use its array."""
    return without_padding(padded_value_of(storage, device, reason))


def padded_value_of(storage: int, device: int, reason: str) -> Value:
    """Return what `value_of` does, but leave any padding on its array."""
    recorder = current()
    queue, tape = recorder.queue(device), recorder.tapes[device]
    if recorder.is_capturing_step or (
        recorder.captures and (is_pending(storage, device) or getattr(native.stored(storage), "type", None) is None)
    ):
        recorder.cut(reason)
    for attempt in itertools.count():
        may_fail = tape.has_checks and recorder.rules.automatic_cuts and not recorder.captures
        if may_fail or native.writer(storage) is tape or (queue.awaits_collectives and not recorder.captures):
            recorder.cut(reason, device)
        elif native.writer(storage) is not None:
            hand_over(storage)
        value = native.stored(storage) or Value()
        # While this waits, another thread may replace the value. If that happened once, keep it from the array.
        held = [value] * bool(attempt)
        native.start_reading(held)
        try:
            executor.wait_for(queue, value)
            if value.array is not None and arrivals.pause_for_transfers(queue.state.lock, [value.type.sharding]):
                continue
            recorder.raise_failure(device)
            if value.failure is not None and (value.type is POISONED or not value.failure.was_raised):
                raise value.failure.exception()
            if native.stored(storage) in (value, None):
                return value
            if held:
                last = Value()
                last.array, last.type, value.is_shared = value.array, value.type, True
                return last
        finally:
            native.stop_reading(held)
    raise AssertionError


def raise_due(reason: str, but_for: int | None = None) -> None:
    """Settle this thread's checks, on each device but one, and raise if any has failed. Hold no lock."""
    recorder = current()
    for device, queue in list(recorder.queues.items()) if not recorder.captures else ():
        if device == but_for:
            continue
        if recorder.tapes[device].has_forward_checks and recorder.rules.automatic_cuts:
            recorder.cut(reason, device)
        if queue.jobs or queue.flights:
            with queue.state.lock:
                executor.wait_for(queue, Value())
        recorder.raise_failure(device)


def raise_all(reason: str) -> None:
    """Do what `raise_due` does, for the checks of a backward pass too."""
    recorder = current()
    if not recorder.captures:
        if any(tape.has_checks for tape in recorder.tapes.values()):
            recorder.cut(reason)
        recorder.finish()
        recorder.raise_failures()


def assign(storage: int, device: int, value: Value) -> None:
    """Replace all of a storage's contents. Ops that are already recorded keep the old ones."""
    nbytes = value.array.nbytes
    native.store(storage, value)
    current().note_upload(device, nbytes)
