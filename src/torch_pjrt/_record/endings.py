"""What becomes of recorded work when its thread ends, or the process does. `everyone` lists the threads' recorders."""

import contextlib
from typing import Any

from torch_pjrt._execute import executor
from torch_pjrt._runtime import executables


def retire_ended_threads(everyone: list[Any], heir: Any = None) -> None:
    """Forget those that left nothing. An heir runs what they did leave, and gets their errors."""
    for owner in [owner for owner in everyone if not owner.is_alive]:
        for device, queue in list(owner.queues.items()):
            with queue.state.lock:
                tape = owner.tapes.get(device)
                if tape is None or (heir is None and (queue.jobs or tape.has_checks or tape.pending())):
                    continue
                owner.enqueue(device, "its thread has ended")
                executor.finish(queue)
                if queue.failure is not None and not queue.failure.was_raised:
                    if heir is None:
                        continue
                    heir.queue(device).fail(queue.failure, 1 << 62)
                if owner.tapes.pop(device, None) is not None:
                    queue.state.queues.remove(owner.queues.pop(device))
        if not owner.queues:
            with contextlib.suppress(ValueError):  # another thread was quicker
                everyone.remove(owner)


def shut_down(everyone: list[Any]) -> None:
    """XLA aborts if it is torn down while it works. Errors that nobody has seen are raised."""
    queues = [queue for owner in list(everyone) for queue in list(owner.queues.values())]
    for queue in queues:
        with queue.state.lock:
            queue.jobs.clear()
            executor.finish(queue)
    executables.finish_background_work()
    for failure in (queue.failure for queue in queues):
        if failure is not None and not failure.was_raised:
            raise failure.exception()
