"""Adds the device's kernels and memory to `torch.profiler`'s events and traces. Other profiles stay as they were."""

import contextlib
import gzip
import json
import os
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import wrapt
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

from torch_pjrt._device import module
from torch_pjrt._execute import profiling
from torch_pjrt._execute.profiling import Origin, TimedKernel
from torch_pjrt._private import patches


def install() -> None:
    patches.apply("torch.autograd.profiler:profile._start_trace", _start)
    patches.apply("torch.autograd.profiler:profile.__exit__", _stop)
    patches.apply("torch.autograd.profiler:profile._parse_kineto_results", _with_device_events)
    patches.apply("torch.autograd.profiler:profile.export_chrome_trace", _export)


def _finish_work(reason: str) -> None:
    if module.is_initialized():
        from torch_pjrt._record import recorder

        recorder.automatic_cut(reason)
        recorder.current().finish()
        recorder.current().raise_failures()


def _start(original: Callable[..., None], self: Any) -> None:
    _finish_work("a profile began")
    original(self)
    if self.use_device in (None, "xla"):  # a GPU takes one profiler at a time
        self._xla_collection = profiling.active = profiling.Collection()
        self._xla_kernels = None


def _stop(original: Callable[..., Any], self: Any, *exception: Any) -> Any:
    collection = getattr(self, "_xla_collection", None)
    with contextlib.ExitStack() as ending:  # last first, and each of them whatever the others raise
        ending.callback(original, self, *exception)
        if collection is not None:
            ending.callback(collection.stop)
            ending.callback(setattr, profiling, "active", None)
        if not any(exception):
            _finish_work("a profile ended")
    return False


def _kernels_of(self: Any) -> list[TimedKernel]:
    if getattr(self, "_xla_collection", None) is not None:
        self._xla_kernels, self._xla_collection = list(self._xla_collection.kernels()), None
    return getattr(self, "_xla_kernels", None) or []


def _label(origin: Origin, is_fused: bool = False) -> str:
    where = "" if origin.where is None else f", {os.path.basename(origin.where)}"
    return f"{origin.op}{' (fused)' * is_fused}{where}"


def _name_of(timed: TimedKernel) -> str:
    if not timed.origins:
        return f"xla::{timed.kernel.name.partition('.')[0]}"
    return _label(timed.origins[0], is_fused=len(timed.origins) > 1)


def _is_allocation(event: Any) -> bool:
    return event.device_type() == DeviceType.XLA


class _Allocation(wrapt.ObjectProxy):
    def device_type(self) -> DeviceType:
        return DeviceType.PrivateUse1  # torch sums the memory of only a few kinds of device


class _WithAllocations(wrapt.ObjectProxy):
    def events(self) -> list[Any]:
        return [_Allocation(event) if _is_allocation(event) else event for event in self.__wrapped__.events()]


def _with_device_events(original: Callable[..., list[Any]], self: Any, result: Any, *args: Any, **kwargs: Any) -> Any:
    kernels = _kernels_of(self)
    if self.profile_memory and self.use_device in (None, "xla") and any(map(_is_allocation, result.events())):
        result = _WithAllocations(result)
    elif not kernels:
        return original(self, result, *args, **kwargs)
    self.use_device = "xla"
    events, origin_ns = original(self, result, *args, **kwargs), result.trace_start_ns()
    first_id = max((event.id for event in events), default=0) + 1

    def add(name: str, start_ns: int, end_ns: int, **details: Any) -> FunctionEvent:
        times = {"start_us": (start_ns - origin_ns) / 1000, "end_us": (end_ns - origin_ns) / 1000}
        common = {"thread": -1, "overload_name": "", "input_shapes": [], "use_device": "xla", "trace_name": name}
        events.append(FunctionEvent(first_id + len(events), name, **times, **common, **details))
        return events[-1]

    by_op = defaultdict(list)
    for timed in kernels:
        # torch sums the times of only a few kinds of device, and XLA is not among them.
        device = {"device_type": DeviceType.PrivateUse1, "device_index": timed.device}
        stack = [origin.where for origin in timed.origins[:1] if origin.where]
        event = add(_name_of(timed), timed.kernel.start_ns, timed.kernel.end_ns, stack=stack, **device)
        if timed.origins:
            by_op[timed.origins[0].op].append(event)
    # Which of an op's calls a kernel served is not known. So the op's row gets its time by an event that is no call.
    for op, served in by_op.items():
        total = add(op, origin_ns, origin_ns, stack=[])
        total.count = 0
        for event in served:
            total.append_kernel(event.name, event.device_index, event.time_range.elapsed_us())
    return events


def _export(original: Callable[..., Any], self: Any, path: str, *args: Any, **kwargs: Any) -> Any:
    result = original(self, path, *args, **kwargs)
    if kernels := _kernels_of(self):
        opener: Any = gzip.open if os.fspath(path).endswith(".gz") else open
        with opener(path, "rt", errors="replace") as file:
            trace = json.load(file, strict=False)
        trace["traceEvents"] += [_trace_event(timed, trace.get("baseTimeNanoseconds", 0)) for timed in kernels]
        with opener(path, "wt") as file:
            json.dump(trace, file)
    return result


def _trace_event(timed: TimedKernel, origin_ns: int) -> dict[str, Any]:
    kernel, ops = timed.kernel, [{"op": origin.op, "line": origin.where} for origin in timed.origins]
    return {
        "ph": "X",
        "cat": "kernel",
        "name": _name_of(timed),
        "pid": f"xla:{timed.device}",
        "tid": kernel.lane,
        "ts": (kernel.start_ns - origin_ns) / 1000,
        "dur": (kernel.end_ns - kernel.start_ns) / 1000,
        "args": {"device": timed.device, "instruction": kernel.name, "ops": ops},
    }
