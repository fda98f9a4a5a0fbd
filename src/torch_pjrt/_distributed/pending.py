"""Collectives that are on a tape, and whatever has to start them before its thread would."""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from torch_pjrt._device import sharding
from torch_pjrt._distributed.collectives import Collective, all_reduce
from torch_pjrt._execute import arrivals, executor
from torch_pjrt._execute.values import Failure
from torch_pjrt._ir.collectives import collective
from torch_pjrt._ir.graph import FORWARD
from torch_pjrt._record import recorder
from torch_pjrt._shim import native

PATROL_SECONDS = 1.0
_LARGEST_METRIC, _MOST_OPS_BEFORE_A_METRIC = 16, 32
_DEVICE = torch.device("xla", 0)
_owner: recorder.Recorder | None = None  # of the only tape that may have collectives, as a process has one order


def can_record(tensor: Tensor, outputs: Sequence[Tensor]) -> bool:
    return all(each.device == _DEVICE and each.numel() for each in (tensor, *outputs))


def record(
    group: Any, name: str, function: Collective, option: Any, tensor: Tensor, outputs: Sequence[Tensor]
) -> Callable[[], None]:
    """Record a collective, and return what is to be called once the caller waits for it."""
    global _owner
    if (me := recorder.current()).captures:
        me.cut("a collective was called")  # it raises
    if _owner is not me:
        start("another thread called a collective")
        _owner = me
        _start_patrolling()
    queue, tape = me.queue(0), me.tapes[0]
    is_first = not queue.awaits_collectives and len(tape) <= _MOST_OPS_BEFORE_A_METRIC
    # If the collective runs alone, no later program may be given its operand's buffer.
    is_replaced = len(outputs) == 1 and outputs[0] is tensor and _is_plain(tensor)
    source = tensor if is_replaced else _blank_like(tensor).copy_(tensor.detach())
    targets = _targets_for(outputs)
    storages = [native.locate(each)[0] for each in (source, *targets)]
    plan = collective(name, group, function, option, sharding.view_of(source), tuple(map(sharding.view_of, targets)))
    with queue.state.lock:
        queue.awaits_collectives = True
        queue.unawaited.add(place := tape.start + len(tape))
        native.record(plan, storages)
        queue.awaits_collectives = len(tape) > 0  # recording can cut
    for output, target in zip(outputs, targets):
        if target is not output:
            output.data.copy_(target)  # as with other backends, autograd does not see the write
    # Only some ranks may read the sum of a loss. The others would make it the start of their next step.
    if is_first and function is all_reduce and tensor.numel() <= _LARGEST_METRIC and me.rules.automatic_cuts:
        start("a few numbers were reduced")
    return functools.partial(queue.unawaited.discard, place)


def _is_plain(tensor: Tensor) -> bool:
    """Return whether the tensor is all of a storage on one device, in the order of its elements."""
    storage, nbytes, _ = native.locate(tensor)
    held = getattr(native.stored(storage), "type", None)
    is_whole = tensor.is_contiguous() and tensor.nbytes == nbytes and not (tensor.is_conj() or tensor.is_neg())
    return is_whole and not (held is not None and held.on_mesh)


def _blank_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=_DEVICE)


def _targets_for(outputs: Sequence[Tensor]) -> list[Tensor]:
    """A collective that fails loses its targets. A copy from one is only left out, which spares buckets and weights."""
    is_direct = recorder.phase() == FORWARD and len({native.locate(each)[0] for each in outputs}) == len(outputs)
    return [each if is_direct and _is_plain(each) else _blank_like(each) for each in outputs]


def start(reason: str, may_join: bool = False) -> None:
    """Start the pending collectives. With `may_join`, the caller may wait for the other ranks to get as far."""
    if (owner := _owner) is not None and (queue := owner.queues.get(0)) is not None:
        with queue.state.lock:
            if queue.awaits_collectives:
                owner.enqueue(0, reason, is_for_collective=not may_join)
            if any(job.graph.has_collectives for job in queue.jobs):
                executor.launch_all(queue)


def finish(reason: str) -> None:
    """Run them, and wait for all transfers. A failure is left to be raised."""
    start(reason, may_join=True)
    futures.wait(list(arrivals.under_way))


def finish_in_background(ended: Future[Failure | None]) -> None:
    """Do as `finish` does, and then give `ended` any failure that is yet to be raised."""

    def run() -> None:
        try:
            finish("a collective's end was asked for")
        finally:
            found = [getattr(_owner and _owner.queues.get(0), "failure", None), *arrivals.failures]
            ended.set_result(next((each for each in found if each is not None and not each.was_raised), None))

    if (owner := _owner) is not None:
        with recorder.lock_of(0):
            if 0 in owner.queues and owner.queues[0].awaits_collectives:  # here, so that the graph is always the same
                owner.enqueue(0, "a collective's end was asked for")
    threading.Thread(target=run, name="torch_pjrt finish", daemon=True).start()


@functools.cache
def _start_patrolling() -> None:
    threading.Thread(target=_patrol, name="torch_pjrt pending collectives", daemon=True).start()


def _patrol() -> None:
    """A thread that has stopped recording may be waiting, by other means, for a rank that needs its collectives."""
    last = None
    while threading.main_thread().is_alive():
        owner: Any = _owner
        queue, tape = owner.queues.get(0), owner.tapes.get(0)
        is_pending = queue is not None and tape is not None and queue.awaits_collectives
        now = (tape, tape.start + len(tape)) if is_pending else None
        if now is not None and now == last:
            start("its thread has recorded nothing for a while", may_join=True)
        last = now
        time.sleep(PATROL_SECONDS)
