"""Makes the device known to torch, and starts it on first use."""

import atexit
import multiprocessing.util
import os
import sys
import traceback
import warnings
from collections.abc import Callable

from torch_pjrt._device import guards, module, profiler, saving, serialization, sparse, streams, tensor_patches
from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._private import internals
from torch_pjrt._runtime import usage
from torch_pjrt._shim import native

_starting = native.Lock()


def install() -> None:
    native.on_first_use(hidden_from_dynamo(start))
    native.on_shortage(hidden_from_dynamo(usage.note_shortage))
    internals.register_device_module("xla", module)
    serialization.register()
    saving.install()
    guards.install()
    tensor_patches.install()
    sparse.install()
    profiler.install()


def start() -> None:
    with _starting:
        if native.device_count():
            return
        from torch_pjrt._device import autograd, dispatch, marks, optimizer_steps, precision
        from torch_pjrt._device.attention import dense, flex, fused, jagged
        from torch_pjrt._device.control import ops as control_flow
        from torch_pjrt._device.ops import packed_weights, recurrent
        from torch_pjrt._runtime import client

        try:
            count = len(client.devices())
        except RuntimeError as error:
            raise RuntimeError(f"The xla device found no PJRT device. Check JAX_PLATFORMS. {error}") from error
        # DataLoader's workers fork. That is safe: in the child, the device raises where JAX would hang.
        warnings.filterwarnings("ignore", r"os\.fork\(\) was called\. os\.fork\(\) is incompatible", RuntimeWarning)
        client.platform().start()
        dispatch.connect()
        recurrent.connect()
        packed_weights.connect()
        for attention in (fused, dense, jagged, flex):
            attention.connect()
        control_flow.connect()
        optimizer_steps.connect()
        if client.platform().is_host:
            precision.connect()
        native.connect_marks(marks.Mark)
        native.open(count, client.total_memory(), module._local_rank() or 0)
        autograd.connect()
        # A forked worker ends with no finalization of Python. Before 3.13, it skips `atexit` too.
        is_worker = multiprocessing.parent_process() is not None
        atexit.register(_shut_down, _fail_now if is_worker else native.fail_at_exit)
        if is_worker:
            multiprocessing.util.Finalize(None, _shut_down, (_fail_now,), exitpriority=-1000)
        for callback in streams.after_start:
            callback()


def _shut_down(fail: Callable[[], None]) -> None:
    """An error that nothing has raised is printed, and fails the process."""
    from torch_pjrt._record import endings, known_plans, recorder

    if not native.forked():
        known_plans.known_plans.save()
        if (failure := endings.shut_down(recorder.Recorder.everyone)) is not None:
            traceback.print_exception(failure.exception(". The process ended before this error could be raised."))
            fail()


def _fail_now() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
