"""`torch_pjrt.compile` and the process-wide compile options: together they set the recorder's rules."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch_pjrt._cache import Cache
from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._execute.jobs import Job
from torch_pjrt._ir.graph import Node
from torch_pjrt._passes import differences
from torch_pjrt._record import recorder
from torch_pjrt._runtime import options, source
from torch_pjrt._runtime.options import Options, Setting
from torch_pjrt._shim import native

Run = tuple[tuple[Node, ...], ...]  # what one run of a region recorded, program by program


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
_graphs_by_site = Cache[str, list[Run]](1024)


def set_custom_compile_options(options: Mapping[str, Setting]) -> None:
    """Set XLA's compile options for all work recorded from now on. `{}` clears them."""
    global _process_wide
    wanted = _UserOptions.of(options)
    recorder.set_process_wide_options(wanted.checked)
    _process_wide = wanted


def get_custom_compile_options() -> dict[str, Setting]:
    """Return the options in force: the innermost region's that has any, or else the process-wide ones."""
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
    graphs: list[Run] = field(default_factory=list)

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
        me = recorder.current()
        # Within another region or a capture, one that asks for nothing of its own joins that program.
        same_options = self.options is None or self.options.checked == _in_force().checked
        joins = bool(me.captures) or (bool(me.regions) and same_options and not self.max_different_graphs)
        if not joins:
            me.cut(f"{self} began")
        entry = _Entry(self, joins, self._seen_graphs())
        try:
            with native.Lock():
                me.regions.append(entry)
                _apply_rules()
        except BaseException:  # a signal handler's, after which nobody would call __exit__
            me.regions[:] = [other for other in me.regions if other is not entry]
            _apply_rules()
            raise

    @hidden_from_dynamo
    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with native.Lock():
            me = recorder.current()
            entry = next(entry for entry in reversed(me.regions) if entry.region is self)
            try:
                if not entry.joins:
                    me.rules = replace(me.rules, before_cut=None)
                    me.cut(f"{self} ended")
            finally:
                me.regions.remove(entry)
                _apply_rules()
        if error_type is None and not entry.joins:
            entry.count_graph()
            me.raise_failures()

    def _seen_graphs(self) -> list[Run]:
        """`with compile(...):` makes a new Region in each iteration, so there the line does the remembering."""
        if self.max_different_graphs is None or source.describe(source.user_line()) != self.site:
            return self.graphs
        site = f"{self.site} {self.name}"
        return _graphs_by_site.find(site) or _graphs_by_site.put(site, [])


@dataclass(eq=False)
class _Entry:
    region: Region
    joins: bool
    seen: list[Run]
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


def _own_options() -> _UserOptions | None:
    regions = recorder.current().regions
    return next((entry.region.options for entry in reversed(regions) if entry.region.options is not None), None)


def _in_force() -> _UserOptions:
    return _own_options() or _process_wide


def _apply_rules() -> None:
    me, own = recorder.current(), _own_options()
    name = next((entry.region.name or "region" for entry in reversed(me.regions) if not entry.joins), None)
    hooks = (_refuse_cut, functools.partial(_note_job, me.regions)) if me.regions else (None, None)
    me.rules = recorder.Rules(None if own is None else own.checked, name, not me.regions, *hooks)


def _refuse_cut(reason: str) -> None:
    for entry in recorder.current().regions:
        if entry.region.full_graph and not _is_in_signal_handler():
            where = source.describe(source.user_line())
            raise RuntimeError(f"With full_graph=True, {entry.region} must be one program, but {reason}, at {where}")


def _is_in_signal_handler() -> bool:
    """A handler is no part of the region that it interrupts. Only a handler is given its caller's frame."""
    frame = sys._getframe()
    while frame.f_back is not None:
        names, rest, _, values = inspect.getargvalues(frame)
        given = [*map(values.get, names), *(packed if isinstance(packed := values.get(rest or ""), tuple) else ())]
        if any(argument is frame.f_back for argument in given):
            return True
        frame = frame.f_back
    return False


def _note_job(regions: list[_Entry], job: Job) -> None:
    for entry in regions:
        if entry.region.max_different_graphs is not None:
            entry.jobs.append((job.graph.nodes, list(map(job.line, range(len(job.places))))))
