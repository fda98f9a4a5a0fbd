"""What becomes of recorded work when its thread ends, or the process does. `everyone` lists the threads' recorders."""

import contextlib
import sys
from typing import Any

from torch_pjrt._execute import arrivals, executor
from torch_pjrt._execute.values import Failure
from torch_pjrt._runtime import executables

MOST_ORPHANS = 64
_orphans: list[Failure] = []  # of threads that ended before they were raised


def retire_ended_threads(everyone: list[Any]) -> None:
    """Run the work that they left, and forget them. Only their errors are kept."""
    for owner in [owner for owner in everyone if not owner.is_alive]:
        for device, queue in list(owner.queues.items()):
            with queue.state.lock:
                if device not in owner.tapes:
                    continue
                owner.enqueue(device, "its thread has ended")
                executor.finish(queue)
                if owner.tapes.pop(device, None) is not None:
                    queue.state.queues.remove(owner.queues.pop(device))
                    _adopt(queue.failure)
        if not owner.queues:
            with contextlib.suppress(ValueError):  # another thread was quicker
                everyone.remove(owner)


def _adopt(failure: Failure | None) -> None:
    _orphans[:] = [each for each in (*_orphans, failure) if each is not None and not each.was_raised][:MOST_ORPHANS]


def raise_orphan() -> None:
    """Raise one error that an ended thread left, if there is any."""
    for failure in list(_orphans):
        if not failure.was_raised:
            raise failure.exception()


def shut_down(everyone: list[Any]) -> Failure | None:
    """Run the checks that are still pending, and return an error that nobody has seen.

    Other pending work is dropped. XLA aborts if it is torn down while it works.
    """
    is_failing = hasattr(sys, "last_value")  # the program has raised, or has been interrupted
    queues = []
    for owner in list(everyone):
        for device, queue in list(owner.queues.items()):
            with queue.state.lock:
                if is_failing:
                    queue.jobs.clear()
                elif device in owner.tapes and owner.tapes[device].has_checks:
                    owner.enqueue(device, "the process is ending")
                elif not any(job.graph.has_checks for job in queue.jobs):
                    queue.jobs.clear()
                executor.finish(queue)
            queues.append(queue)
    executables.finish_background_work()
    failures = [*(queue.failure for queue in queues), *_orphans, *arrivals.failures]
    return next((failure for failure in failures if failure is not None and not failure.was_raised), None)
