"""All that a device remembers, and the lock that guards it."""

from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_pjrt._cache import Cache
from torch_pjrt._execute.jobs import Job
from torch_pjrt._execute.values import Failure
from torch_pjrt._ir.graph import Graph, Key
from torch_pjrt._ir.views import View
from torch_pjrt._programs.programs import Program
from torch_pjrt._runtime import memory
from torch_pjrt._runtime.progress import Progress
from torch_pjrt._schedule.history import History
from torch_pjrt._schedule.schedules import Parts
from torch_pjrt._shim import native

MOST_PROGRAMS = 256
FEWEST_PROGRAMS = 4  # that are kept, whatever they hold


@dataclass(eq=False, slots=True)
class Flight:
    """A job that was launched, and whose outcome the host has not yet looked at."""

    job: Job
    program: Program
    status: Any  # whether its checks and all earlier ones passed. It is ready when the program has ended.
    codes: Any  # of its checks
    checked_inputs: Any  # copies, if it is yet to be compared with the CPU


class Download(NamedTuple):
    """A copy to the host that is yet to be made."""

    position: int  # how many nodes its thread had recorded
    snapshot: torch.Tensor  # of its source
    storage: torch.UntypedStorage  # of its target, which lies there as follows
    view: View
    offset: int


class Queue:
    """One thread's work on one device. Each job is launched, and then settled, in order."""

    def __init__(self, state: "DeviceState") -> None:
        self.state = state
        self.jobs = deque[Job]()
        self.flights = deque[Flight]()
        self.downloads = deque[Download]()
        self.failure: Failure | None = None  # the first that is yet to be raised. Later ones mostly follow from it.
        self.failed_at = 0  # by the count of nodes that the thread had recorded
        self.progress: Progress | None = None  # while it waits for the compiler
        self.awaits_collectives = False  # whether its thread's tape has any
        self.unawaited: set[int] = set()  # the places in its recording of those that nobody has called `wait` for

    def fail(self, failure: Failure, when: int) -> None:
        native.forget_contents()  # some writes that the host has followed may not be made
        if self.failure is None:
            self.failure, self.failed_at = failure, when

    def replace(self, place: int, jobs: list[Job]) -> None:
        self.jobs.rotate(-place)
        self.jobs.popleft()
        self.jobs.extendleft(reversed(jobs))
        self.jobs.rotate(place)


class DeviceState:
    """Whenever the lock is free, all of it is whole. So it is let go for each wait, and signal handlers run then."""

    def __init__(self) -> None:
        self.lock = native.Lock()
        self.queues: list[Queue] = []
        self.graphs = Cache[bytes, Graph](MOST_PROGRAMS)  # by their tapes' keys
        self.programs = Cache[Key, Program](MOST_PROGRAMS)
        self.splits = Cache[tuple[Key, bool], Parts](MOST_PROGRAMS)  # the flag is whether blocks are allowed
        self.history = History()
        self.padded_kinds: set[tuple[np.dtype, int]] = set()  # the dtypes and ranks of arrays that the host has padded
        self.joints: Any = None  # of jobs with collectives: see joining.py

    def keep(self, key: Key, program: Program) -> Program:
        """Add a program. Old ones are dropped, on every device, while the process is short of memory mappings."""
        while memory.is_short_of_mappings():
            fullest = max((state.programs for state in (self, *_states.values())), key=len)
            if len(fullest) <= FEWEST_PROGRAMS:
                break
            fullest.drop_oldest(max(1, len(fullest) // 8))
        return self.programs.put(key, program)


_states: dict[int, DeviceState] = {}


def state_of(device: int) -> DeviceState:
    return _states.get(device) or _states.setdefault(device, DeviceState())
