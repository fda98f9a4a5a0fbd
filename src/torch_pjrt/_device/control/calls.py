"""Captures the bodies of one call of a branch or a loop, and records that call as one node.

Each call captures them anew, which costs what one turn would. Bodies that record the same ops share a program,
also where torch has made new graphs of them, as it does for each gradient.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from torch_pjrt._cache import Cache
from torch_pjrt._device.control import graphs
from torch_pjrt._device.functions import ArrayFunction
from torch_pjrt._ir.plans import digest_of
from torch_pjrt._ir.views import View
from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.control import Flow
from torch_pjrt._lowering.table import Lowering
from torch_pjrt._record import capture, planner, recorder
from torch_pjrt._runtime import settings
from torch_pjrt._shim import native

MOST_FORMS = 256
MOST_VARIANTS = 8  # of bodies that differ only in their sizes. Each costs a compile.


class NeedsHost(Exception):
    """It says why Python has to run this call."""


def may_read() -> bool:
    """Return whether a value can be read on the host now, with no capture or region that it would break."""
    return recorder.current().rules.automatic_cuts and not recorder.is_capturing()


def is_on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_xla


def types_of(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [None if each is None else (each.shape, each.dtype) for each in tensors]


@dataclass
class Body:
    segment: capture.Segment  # it gives the results that are defined, and then the shared tensors
    results: list[Tensor | None]  # on the meta device
    written: set[int]  # by their places among the shared tensors


@dataclass(frozen=True)
class _Form:
    """What the calls with equal bodies share."""

    name: str
    lower: Callable[..., list[Any]]
    options: tuple[Any, ...]
    segments: list[capture.Segment]
    own: int
    written: list[int]
    views: Sequence[View]
    numbers: list[Any]  # those of all the segments, with None for each that has changed, and is now passed

    @functools.cached_property
    def function(self) -> ArrayFunction:
        identities = [each.identity for each in self._with_numbers(self.numbers)]
        description = (self.lower.__name__, self.options, self.own, self.written, identities)
        lowering = Lowering(
            self._compute,
            holds_back=True,
            draws=int(any(each.draws for each in self.segments)),
            label=self.name,
            identity=None if None in identities else digest_of(description),
            serves_any_size=False,
        )
        return ArrayFunction(lambda *_: (lowering, self.views), written=[0])

    def _compute(self, op: Context, _function: int, arrays: Sequence[Any], varying: Sequence[Any]) -> list[Any]:
        (token, *operands), passed = arrays, iter(varying)
        bodies = self._with_numbers([next(passed) if each is None else each for each in self.numbers])
        flow = Flow(op, bodies, operands[self.own :], self.written)
        return [token, *self.lower(flow, operands[: self.own], *self.options)]

    def _with_numbers(self, numbers: Sequence[Any]) -> list[capture.Segment]:
        remaining = iter(numbers)
        return [replace(each, numbers=[next(remaining) for _ in each.numbers]) for each in self.segments]


_forms = Cache[Hashable, _Form](MOST_FORMS)
_variants = Cache[Hashable, set[Hashable]](MOST_FORMS)


class Call:
    def __init__(self, name: str, own: Sequence[Any], shared: Sequence[Any]) -> None:
        """The op's `own` operands change from turn to turn, or steer it. Each body also gets the `shared` ones."""
        if settings.checks and may_read():
            raise NeedsHost("TORCH_PJRT_CHECK compares each op")
        if not all(map(is_on_device, own)):
            raise NeedsHost("it depends on a value on the host")
        self.name, self.own, self._shared, self._bodies = name, list(own), list(shared), list[Body]()
        self._tensors = list(filter(is_on_device, shared))
        devices = {each.device for each in (*own, *shared) if isinstance(each, Tensor) and (each.ndim or each.is_xla)}
        if len(devices) != 1 or any(each.layout != torch.strided for each in (*own, *self._tensors)):
            raise NeedsHost("its tensors are not dense ones of one device")
        (self._device,) = devices

    def capture(self, graph: Any, examples: Sequence[Tensor]) -> list[Tensor | None]:
        """Add a body that takes tensors like these before the shared ones. Return tensors like its results."""
        if not isinstance(graph, fx.GraphModule):
            raise NeedsHost("its body is a plain function, which could read anything")
        if (op := graphs.foreign_op(graph)) is not None:
            raise NeedsHost(f"its body calls the custom op {op}")
        if graphs.works_on_cpu(graph, len(examples)):
            raise NeedsHost("its body computes on the CPU")
        _, peak = native.usage(self._device.index)
        try:
            self._bodies.append(_captured(graph, examples, self._shared, self._device.index))
        except recorder.CutInCapture as error:
            raise NeedsHost(f"its body needs the host ({error})") from error
        finally:
            native.set_peak(self._device.index, peak)  # a capture's tensors never exist
        return self._bodies[-1].results

    def record(self, lower: Callable[..., list[Any]], options: tuple[Any, ...], like: Sequence[Tensor]) -> list[Tensor]:
        """`lower(flow, own_arrays, *options)` gives results with the layouts of `like`."""
        written = sorted(set().union(*(body.written for body in self._bodies)))
        storages = [native.locate(each)[0] for each in (*self._tensors, *self.own)]
        if any(storages.count(storages[place]) > 1 for place in written):
            raise NeedsHost("its body writes to a tensor that shares memory with another")
        views = tuple(map(planner.dense_like, [*like, *(self._tensors[place] for place in written)]))
        segments = [body.segment for body in self._bodies]
        numbers = [number for each in segments for number in each.numbers]
        key = (lower, options, views, tuple(types_of(self.own)), *(each.key() for each in segments))
        if (form := _forms.find(key)) is None:
            self._count_variant((lower, options, *(each.patterns() for each in segments)), key)
            form = _forms.put(key, _Form(self.name, lower, options, segments, len(self.own), written, views, numbers))
        if changed := {i for i, old in enumerate(form.numbers) if old is not None and repr(old) != repr(numbers[i])}:
            steady = [None if place in changed else old for place, old in enumerate(form.numbers)]
            form = _forms.put(key, replace(form, numbers=steady))
        # An op that holds back a write is told whether its operands have passed their checks. That is all this is for.
        token = torch.empty((), dtype=torch.bool, device=self._device)
        varying = [new for new, old in zip(numbers, form.numbers) if old is None]
        results = form.function([token, *map(_resolved, [*self.own, *self._tensors])], varying)
        for place, new in zip(written, results[len(like) :]):
            self._tensors[place].copy_(new)
        return results[: len(like)]

    def _count_variant(self, family: Hashable, key: Hashable) -> None:
        """A body cannot be padded. So if its sizes keep changing, the ops that Python runs for it are."""
        seen = _variants.find(family) or _variants.put(family, set())
        if len(seen) < MOST_VARIANTS:
            seen.add(key)
        elif key not in seen and settings.pads and may_read():
            raise NeedsHost(f"it has had over {MOST_VARIANTS} different sizes")


def _captured(graph: fx.GraphModule, own: Sequence[Tensor], shared: Sequence[Any], device: int) -> Body:
    given = [capture.stand_in(each) if is_on_device(each) else each for each in (*own, *shared)]
    parameters = list(filter(is_on_device, given))

    def run() -> list[Tensor | None]:
        returned = graph(*given)
        results = list(returned) if isinstance(returned, list | tuple) else [returned]
        if not all(each is None or (is_on_device(each) and each.layout == torch.strided) for each in results):
            raise NeedsHost("its body returns something other than the device's dense tensors")
        return [*(None if each is None else _resolved(each) for each in results), *parameters]

    segment, results = capture.capture(run, parameters, device)
    count = len(results) - len(parameters)
    written = {i - len(own) for i, place in enumerate(segment.results[count:]) if place and place.source >= 0}
    if min(written, default=0) < 0:
        raise NeedsHost("its body writes to its own argument")
    segment.numbers = segment.numbers_for((0, 0))  # or the generator's state would pass for a number that changes
    segment.results = [*filter(None, segment.results[:count]), *segment.results[count + len(own) :]]
    return Body(segment, [None if x is None else torch.empty_like(x, device="meta") for x in results[:count]], written)


def _resolved(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().resolve_neg()
