"""XLA's own profiler: when each kernel ran, and which of a program's scopes went into it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax

from torch_pjrt._private import internals

_COMPUTATION = re.compile(r"(ENTRY )?%?([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = ")
_SCOPE = re.compile(r'op_name="([^"]*)"')
_FUSED = re.compile(r" fusion\(.* calls=%?([\w.-]+)")
_CONTROL_FLOW = re.compile(r" (while|call|conditional)\(")
_WRAPPER = re.compile(r' call\(.* to_apply=%?([\w.-]+).*inlineable="false"')  # see `as_one_step`


@dataclass
class Kernel:
    name: str  # of its instruction
    start_ns: int  # since the epoch
    end_ns: int
    lane: str  # the thread or the stream that it ran on


@dataclass
class Run:
    """One execution of a program on one device. A platform that does not number them gives all of them as one."""

    module: str
    device: int
    kernels: list[Kernel] = field(default_factory=list)


@dataclass
class Instruction:
    scopes: list[str]  # its own, and then those of what was fused into it
    is_top_level: bool
    has_inner_kernels: bool
    is_wrapper: bool  # a call that only keeps its kernels together, which count by themselves


def start() -> Any:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    return internals.jax_profiler.ProfilerSession(options)


def stop(session: Any) -> list[Run]:
    """Return the session's runs, in the order in which they began."""
    planes = list(session.stop_and_get_profile_data().planes)
    origin = next(value for plane in planes for name, value in plane.stats if name == "profile_start_time")
    runs: dict[Any, Run] = {}
    for plane in planes:
        numbered = re.fullmatch(r"/device:\w+:(\d+)", plane.name)
        for kernel, stats in _kernels_in(plane, origin):
            module, device = stats["hlo_module"], int(numbered[1] if numbered else stats.get("device_ordinal", 0))
            key = module, device, stats.get("program_id"), stats.get("run_id")
            runs.setdefault(key, Run(module, device)).kernels.append(kernel)
    for run in runs.values():
        run.kernels.sort(key=lambda kernel: kernel.start_ns)
    return sorted(runs.values(), key=lambda run: run.kernels[0].start_ns)


def _kernels_in(plane: Any, origin: int) -> Iterator[tuple[Kernel, dict[str, Any]]]:
    events = [(line.name, event, dict(event.stats)) for line in plane.lines for event in line.events]
    # On the CPU platform, a kernel that hands its work to other threads is ended by an event of its own.
    ends = {stats.get("_c"): event.start_ns for _, event, stats in events if event.name.startswith("end: ")}
    modules = [(event, stats) for lane, event, stats in events if lane == "XLA Modules"]
    for lane, event, stats in events:
        if lane == "XLA Ops":  # a TPU names an op by its text, and its program on another line
            around = next((m for m in modules if m[0].start_ns <= event.start_ns < m[0].end_ns), None)
            if around is None:
                continue
            name = event.name.lstrip("%").partition(" ")[0]
            stats = {**around[1], "hlo_module": around[0].name.partition("(")[0], "hlo_op": name}
        if "hlo_op" in stats and "hlo_module" in stats:
            end = max(event.end_ns, ends.get(stats.get("_p", -1), 0))
            yield Kernel(stats["hlo_op"], origin + int(event.start_ns), origin + int(end), lane), stats


def instructions_of(executable: jax.stages.Compiled) -> tuple[str, dict[str, Instruction]]:
    """Return the module's name, and its instructions by theirs."""
    header, *lines = (executable.as_text() or "HloModule unknown").splitlines()
    instructions, scopes_in = {}, defaultdict[str, list[str]](list)
    computation, is_entry = "", False
    wrapped = {found[1] for found in map(_WRAPPER.search, lines) if found}
    for line in lines:  # a computation comes before those that call it
        if opened := _COMPUTATION.match(line):
            is_entry, computation = bool(opened[1]) or opened[2] in wrapped, opened[2]
        elif named := _INSTRUCTION.match(line):
            scopes = _SCOPE.findall(line)
            if fused := _FUSED.search(line):
                scopes += scopes_in[fused[1]]
            is_control_flow, is_wrapper = (bool(each.search(line)) for each in (_CONTROL_FLOW, _WRAPPER))
            instructions[named[1]] = Instruction(scopes, is_entry, is_control_flow, is_wrapper)
            if not re.search(
                r" (constant|parameter|broadcast|bitcast)\(", line
            ):  # XLA shares these between unrelated ops
                scopes_in[computation] += scopes
    return header.split()[1].rstrip(","), instructions
