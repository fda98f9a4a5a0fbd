"""`torch_pjrt.compile` and the process-wide compile options: together they set the recorder's policy."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._runtime import options, source
from torch_pjrt._runtime.options import Options, Setting
from torch_pjrt._shim import native
from torch_pjrt._trace import differences, executor, recorder
from torch_pjrt._trace.evaluation import Node
from torch_pjrt._trace.jobs import Job

Graph = tuple[tuple[Node, ...], ...]  # what one run of a region recorded, program by program
_MOST_SITES = 1024


@dataclass(frozen=True)
class _UserOptions:
    given: dict[str, Setting]
    checked: Options

    @classmethod
    def of(cls, given: Mapping[str, Setting]) -> "_UserOptions":
        native.checked_index(-1)  # starts the device, or raises in a forked child
        checked = options.validated(given)
        return cls(dict(given), checked)


_process_wide = _UserOptions({}, ())
_active: list["_Entry"] = []
_graphs_by_site: OrderedDict[str, list[Graph]] = OrderedDict()


def set_custom_compile_options(options: Mapping[str, Setting]) -> None:
    """Set XLA's compile options for all work recorded from now on. `{}` clears them."""
    global _process_wide
    wanted = _UserOptions.of(options)
    with recorder.lock:
        if wanted.checked != _process_wide.checked and all(entry.region.options is None for entry in _active):
            recorder.cut("the compile options changed")
        _process_wide = wanted
        _apply_policy()


def get_custom_compile_options() -> dict[str, Setting]:
    """The options in force: the innermost region's that has any, or else the process-wide ones."""
    return dict(_in_force().given)


def compile(
    f: Callable[..., Any] | None = None,
    *,
    full_graph: bool = False,
    name: str | None = None,
    max_different_graphs: int | None = None,
    custom_compile_options: Mapping[str, Setting] | None = None,
) -> Any:
    """Make a function, or the body of a `with` block, one XLA program.

    With `full_graph`, anything that would cut the region in two raises RuntimeError. So does a run
    that records more than `max_different_graphs` different graphs. `custom_compile_options` takes
    the place of the process-wide options.
    """
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string or None, but is {name!r}.")
    if full_graph not in (True, False, None):
        raise TypeError(f"full_graph must be True or False, but is {full_graph!r}.")
    if max_different_graphs is not None and (type(max_different_graphs) is not int or max_different_graphs < 1):
        raise ValueError(f"max_different_graphs must be a positive integer or None, but is {max_different_graphs!r}.")
    chosen = None if custom_compile_options is None else _UserOptions.of(custom_compile_options)
    region = Region(full_graph, name, max_different_graphs, chosen, source.describe(source.user_line()))
    return region if f is None else region(f)


@dataclass
class Region:
    full_graph: bool
    name: str | None
    max_different_graphs: int | None
    options: _UserOptions | None
    site: str
    graphs: list[Graph] = field(default_factory=list)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(function):
            raise TypeError(f"torch_pjrt.compile takes a function, but got {type(function).__name__}.")
        name = self.name or getattr(function, "__name__", type(function).__name__)
        region = Region(self.full_graph, name, self.max_different_graphs, self.options, site="")

        @functools.wraps(function, updated=())
        def in_region(*args: Any, **kwargs: Any) -> Any:
            with region:
                return function(*args, **kwargs)

        return in_region

    def __str__(self) -> str:
        return f"the region {self.name!r}" if self.name else f"the region at {self.site}"

    @hidden_from_dynamo
    def __enter__(self) -> None:
        native.checked_index(-1)
        with recorder.lock:
            # Within another region or a capture, one that asks for nothing of its own joins that program.
            same_options = self.options is None or self.options.checked == _in_force().checked
            joins = recorder.stack[-1].private or (bool(_active) and same_options and not self.max_different_graphs)
            if not joins:
                recorder.cut(f"{self} began")
            _active.append(_Entry(self, threading.get_ident(), joins, self._seen_graphs()))
            _apply_policy()

    @hidden_from_dynamo
    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with recorder.lock:
            entry = next(e for e in reversed(_active) if e.region is self and e.thread == threading.get_ident())
            try:
                if not entry.joins:
                    recorder.policy.before_cut = None
                    recorder.cut(f"{self} ended")
            finally:
                _active.remove(entry)
                _apply_policy()
            if error_type is None and not entry.joins:
                entry.count_graph()
                executor.raise_unreported()

    def _seen_graphs(self) -> list[Graph]:
        """`with compile(...):` makes a new Region in each iteration, so there the line does the remembering."""
        if self.max_different_graphs is None or source.describe(source.user_line()) != self.site:
            return self.graphs
        if len(_graphs_by_site) > _MOST_SITES:
            _graphs_by_site.popitem(last=False)
        return _graphs_by_site.setdefault(f"{self.site} {self.name}", [])


@dataclass(eq=False)
class _Entry:
    region: Region
    thread: int
    joins: bool
    seen: list[Graph]
    jobs: list[tuple[tuple[Node, ...], list[source.Line]]] = field(default_factory=list)

    def count_graph(self) -> None:
        graph, limit = tuple(nodes for nodes, _ in self.jobs), self.region.max_different_graphs
        if limit is None or not graph or graph in self.seen:
            return
        if len(self.seen) < limit:
            self.seen.append(graph)
            return
        old, new = ([node for nodes in each for node in nodes] for each in (self.seen[-1], graph))
        cause, position = differences.between_nodes(old, new)
        line = [line for _, lines in self.jobs for line in lines][position]
        raise RuntimeError(
            f"With max_different_graphs={limit}, {self.region} recorded one graph too many: {cause}, "
            f"at {source.describe(line)}"
        )


def _in_force() -> _UserOptions:
    return next((e.region.options for e in reversed(_active) if e.region.options is not None), _process_wide)


def _apply_policy() -> None:
    name = next((entry.region.name or "region" for entry in reversed(_active) if not entry.joins), None)
    hooks = (_refuse_cut, _note_job) if _active else (None, None)
    recorder.policy = recorder.Policy(_in_force().checked, name, not _active, *hooks)


def _refuse_cut(reason: str) -> None:
    in_backward = torch._C._current_graph_task_id() != -1
    for entry in _active:
        if entry.region.full_graph and (in_backward or entry.thread == threading.get_ident()):
            where = source.describe(source.user_line())
            raise RuntimeError(f"With full_graph=True, {entry.region} must be one program, but {reason}, at {where}")


def _note_job(job: Job) -> None:
    for entry in _active:
        if entry.region.max_different_graphs is not None:
            entry.jobs.append((job.nodes, job.lines))
