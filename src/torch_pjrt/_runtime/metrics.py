"""Counts of what the device did."""

from dataclasses import dataclass, field, replace

from torch_pjrt._runtime import events, source


@dataclass
class Metrics:
    """What the device did for the user's programs since the last `reset_metrics()`."""

    compiles: int = 0
    disk_hits: int = 0
    executions: int = 0
    replays: int = 0
    compile_seconds: float = 0.0
    fallbacks: dict[str, int] = field(default_factory=dict)
    uploads: int = 0
    uploaded_bytes: int = 0
    downloads: int = 0
    downloaded_bytes: int = 0
    padded_runs: int = 0
    waits: int = 0
    host_answers: int = 0


counts = Metrics()


def count_fallback(op_name: str, why: str, line: source.Line = None) -> None:
    counts.fallbacks[op_name] = counts.fallbacks.get(op_name, 0) + 1
    events.report("fallback", f"{op_name} ran on the CPU, as {why}", line)


def metrics() -> Metrics:
    """Return a snapshot of the counters. It runs no pending work."""
    return replace(counts, fallbacks=dict(counts.fallbacks))


def reset_metrics() -> None:
    """Set every counter back to zero."""
    vars(counts).update(vars(Metrics()))
