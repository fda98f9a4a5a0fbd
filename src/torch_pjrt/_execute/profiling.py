"""Gives each kernel that XLA timed its ops and their lines. It loads JAX only once a program is launched."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch_pjrt._runtime import source

if TYPE_CHECKING:
    from torch_pjrt._execute.jobs import Job
    from torch_pjrt._ir.graph import Graph
    from torch_pjrt._programs.programs import Program
    from torch_pjrt._runtime.kernel_times import Instruction, Kernel, Run

_OP_SCOPE = re.compile(r"(?:^|/)([^/]+:\d+|the backward pass)/jit\((\w+)\)")  # as tracing.py names them
_Scope = tuple[str, str]  # a line and an op


@dataclass(frozen=True)
class Origin:
    op: str
    where: str | None


@dataclass
class TimedKernel:
    kernel: "Kernel"
    device: int
    origins: list[Origin]  # first the op that XLA names it after. None at all for XLA's own copies.


@dataclass(eq=False)
class _Launch:
    program: "Program"
    graph: "Graph"
    line_of: Callable[[int], source.Line]


class Collection:
    """The launches during one profile."""

    def __init__(self) -> None:
        self._launches: list[_Launch] = []
        self._session: Any = None
        self._runs: list[Run] = []

    def note_launch(self, job: "Job", program: "Program") -> None:
        from torch_pjrt._runtime import kernel_times

        self._launches.append(_Launch(program, job.graph, job.lines()))
        if len(self._launches) == 1:
            self._session = kernel_times.start()

    def stop(self) -> None:
        if self._session is not None:
            from torch_pjrt._runtime import kernel_times

            session, self._session = self._session, None
            try:
                self._runs = kernel_times.stop(session)
            except RuntimeError as error:  # XLA only now says that it could not start, as when jax.profiler runs
                warnings.warn(f"This profile has no times from the xla device: {error}", stacklevel=2)

    def kernels(self) -> Iterator[TimedKernel]:
        """A run belongs to its device's first open launch whose program has its kernels. Others are the user's JAX."""
        if not self._runs:
            return
        from torch_pjrt._runtime import client, kernel_times

        programs = {launch.program for launch in self._launches}
        modules = {program: kernel_times.instructions_of(program.executable) for program in programs}
        waiting = defaultdict[int, list[_Launch]](list)
        for launch in self._launches:
            for device in launch.program.where.addressable_devices:
                waiting[client.devices().index(device)].append(launch)
        for run in self._runs:
            device = run.device if len(client.devices()) > 1 else 0  # a rank's only GPU has any ordinal
            names = {kernel.name for kernel in run.kernels}
            for launch in waiting[device]:
                module, instructions = modules[launch.program]
                if module == run.module and names <= instructions.keys():
                    waiting[device].remove(launch)
                    yield from _attributed(run, device, launch, instructions)
                    break


active: Collection | None = None


def _attributed(
    run: "Run", device: int, launch: _Launch, instructions: dict[str, "Instruction"]
) -> Iterator[TimedKernel]:
    origins = _origins(launch, {scope for each in instructions.values() for scope in _scopes_of(each)})
    covered_until = 0
    for kernel in run.kernels:
        instruction = instructions[kernel.name]
        if instruction.is_wrapper:
            continue
        if not instruction.is_top_level and kernel.start_ns < covered_until:
            continue  # the loop around it counts its time
        if instruction.has_inner_kernels:
            covered_until = max(covered_until, kernel.end_ns)
        found = [origins[scope] for scope in _scopes_of(instruction) if scope in origins]
        yield TimedKernel(kernel, device, list(dict.fromkeys(found)))


def _scopes_of(instruction: "Instruction") -> list[_Scope]:
    return [(found[1], found[2]) for found in map(_OP_SCOPE.search, instruction.scopes) if found]


def _origins(launch: _Launch, scopes: set[_Scope]) -> dict[_Scope, Origin]:
    """A program has the lines of the code that was traced first, which for one from the disk may have changed since."""
    lines, names = defaultdict[str, dict[str, str]](dict), {}
    described: dict[source.Line, str] = {}
    for position, node in enumerate(launch.graph.nodes):
        op, line = re.sub(r"\W", "_", node.plan.name.removeprefix("aten::")), launch.line_of(position)
        where = described.get(line) or described.setdefault(line, source.describe(line))
        names[op], lines[op][os.path.basename(where)] = node.plan.name.partition(".")[0], where
    origins: dict[_Scope, Origin] = {}
    for op, current in lines.items():
        compiled = sorted((line for line, each in scopes if each == op), key=_reading_order)
        if current.keys() >= set(compiled):
            matched: Sequence[str | None] = [current[line] for line in compiled]
        elif len(current) in (1, len(compiled)):
            matched = [current[line] for line in sorted(current, key=_reading_order)] * (len(compiled) // len(current))
        else:
            matched = [None] * len(compiled)
        origins |= {(line, op): Origin(names[op], where) for line, where in zip(compiled, matched)}
    return origins


def _reading_order(line: str) -> tuple[bool, str, int]:
    file, _, number = line.rpartition(":")
    return not file, file, int(number) if file else 0
