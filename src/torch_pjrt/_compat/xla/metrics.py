"""`torch_pjrt.metrics()` under the names of torch_xla's counters and metrics."""

import math
import time
from collections import Counter
from collections.abc import Sequence

from torch_pjrt._runtime.metrics import metrics

_COUNTERS = ("UncachedCompile", "CachedCompile", "PersistentCacheHit")
_METRICS = ("CompileTime", "ExecuteTime", "TransferToDeviceTime", "TransferFromDeviceTime")
_COMPILE_NANOSECONDS = "nanoseconds"
_cleared = Counter[str]()  # the totals at the time when each was last cleared


def _totals() -> Counter[str]:
    now = metrics()
    counters = (now.compiles, now.executions - now.compiles - now.disk_hits, now.disk_hits)
    totals = Counter(
        dict(zip(_COUNTERS + _METRICS, (*counters, now.compiles, now.executions, now.uploads, now.downloads)))
    )
    totals[_COMPILE_NANOSECONDS] = round(now.compile_seconds * 1e9)
    return totals + Counter(now.fallbacks)


def _current() -> Counter[str]:
    return _totals() - _cleared


def executed_fallback_ops() -> list[str]:
    return sorted(name for name in _current() if "::" in name)


def counter_names() -> list[str]:
    return [name for name in _COUNTERS if _current()[name]] + executed_fallback_ops()


def metric_names() -> list[str]:
    return [name for name in _METRICS if _current()[name]]


def _require_kept(name: str, kept: Sequence[str]) -> None:
    """None would say that it never happened."""
    if name not in kept:
        raise KeyError(f"{name} is not counted, only {', '.join(kept)}. Use torch_pjrt.metrics().")


def counter_value(name: str) -> int | None:
    if "::" not in name or name.startswith("xla::"):
        _require_kept(name, _COUNTERS)
    return _current().get(name)


def metric_data(name: str) -> tuple[int, float, tuple[()]] | None:
    """Return the count, the nanoseconds in all and no samples. Only compiles are timed: the others have NaN."""
    _require_kept(name, _METRICS)
    current = _current()
    nanoseconds = float(current[_COMPILE_NANOSECONDS]) if name == "CompileTime" else math.nan
    return (current[name], nanoseconds, ()) if name in current else None


def _clear(names: Sequence[str]) -> None:
    totals = _totals()
    for name in names:
        _cleared[name] = totals[name]


def clear_counters() -> None:
    _clear([*_COUNTERS, *metrics().fallbacks])


def clear_metrics() -> None:
    _clear([*_METRICS, _COMPILE_NANOSECONDS])


def clear_all() -> None:
    clear_counters()
    clear_metrics()


def short_metrics_report(counter_names: Sequence[str] | None = None, metric_names: Sequence[str] | None = None) -> str:
    lines = []
    for name in metric_names or _METRICS:
        if data := metric_data(name):
            lines += [f"Metric: {name}", f"  TotalSamples: {data[0]}"]
            lines += [] if math.isnan(data[1]) else [f"  Accumulator: {data[1] / 1e9:.3f}s"]
    for name in counter_names or [*_COUNTERS, *executed_fallback_ops()]:
        if value := counter_value(name):
            lines += [f"Counter: {name}", f"  Value: {value}"]
    return "\n".join(lines)


def metrics_report() -> str:
    return short_metrics_report()


class RateTracker:
    """Items a second. `rate` is smoothed over its own calls, and `global_rate` is since the start."""

    def __init__(self, smooth_factor: float | None = None) -> None:
        self._smoothing = 0.4 if smooth_factor is None else smooth_factor
        self._start = self._last_time = time.perf_counter()
        self._count = self._last_count = 0
        self._rate: float | None = None

    def add(self, count: int) -> None:
        self._count += count

    def rate(self) -> float:
        now = time.perf_counter()
        latest = (self._count - self._last_count) / (now - self._last_time)
        self._last_time, self._last_count = now, self._count
        self._rate = latest if self._rate is None else latest + self._smoothing * (self._rate - latest)
        return self._rate

    def global_rate(self) -> float:
        return self._count / (time.perf_counter() - self._start)
