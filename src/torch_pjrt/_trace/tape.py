"""The ops recorded on one device since the last cut.

Storages are mutable, and XLA's values are not. So the tape notes, for each storage, which node
wrote it last. Two iterations of a loop then give equal node lists, whatever their storages were,
and the list serves as the key of the compiled program.
"""

from typing import Any

from torch_pjrt._runtime.options import Options
from torch_pjrt._runtime.source import Line
from torch_pjrt._trace.evaluation import Node, Plan
from torch_pjrt._trace.jobs import Job
from torch_pjrt._trace.values import Value, contents


class Tape(dict[int, int]):
    """Maps a storage's serial number to its latest source: a node's output, or an input."""

    __slots__ = ("cut_before", "device", "inputs", "lines", "nodes", "numbers", "produced", "review_at", "serials")

    def __init__(self, device: int, review_at: int) -> None:
        self.device = device
        self.nodes: list[Node] = []
        self.numbers: list[Any] = []
        self.lines: list[Line] = []
        self.inputs: list[Value] = []
        self.serials: list[int] = []  # of the inputs' storages
        self.produced = 0
        self.review_at = review_at  # the length at which to consider an automatic cut
        self.cut_before: Plan | None = None

    def __missing__(self, serial: int) -> int:
        value, source = contents.get(serial) or Value(), ~len(self.inputs)
        self.inputs += (value,)
        self.serials += (serial,)
        self[serial] = source
        return source

    def is_pending(self, serial: int) -> bool:
        return self.get(serial, -1) >= 0

    def has_checks(self) -> bool:
        return any(plan.has_checks for plan, _ in self.nodes)

    def to_job(self, options: Options, name: str | None) -> tuple[Job, dict[int, Value]]:
        """The job, and the values that it will give to the storages that are still alive."""
        written = sorted([(source, serial) for serial, source in self.items() if source >= 0])
        outputs = {source: Value() for source, _ in written}
        latest = self.get
        spent = frozenset([i for i, serial in enumerate(self.serials) if latest(serial) != ~i])
        job = Job(self.device, tuple(self.nodes), self.numbers, self.lines, self.inputs, spent, outputs, options, name)
        return job, {serial: outputs[source] for source, serial in written}
