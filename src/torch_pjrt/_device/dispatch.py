"""Decides, once for each signature, who serves a call: a handler, a lowering, a decomposition or the CPU."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_pjrt import _lowering
from torch_pjrt._device import decomposing, fallback, functions
from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._device.handlers import Handler, handlers, load_handlers
from torch_pjrt._lowering.context import Unsupported
from torch_pjrt._lowering.table import Lowering, decompositions, lowerings
from torch_pjrt._shim import native
from torch_pjrt._trace import operators, planner, recorder
from torch_pjrt._trace.calls import Call, tensors_in
from torch_pjrt._trace.operators import Operator

MOST_SIGNATURES = 8192
Answer = native.Recipe | Callable[[list[Any]], list[Any]]


@dataclass
class Route:
    operator: Operator
    handler: Handler | None = None
    lowering: Lowering | None = None
    decomposes: bool = False
    functional: Operator | None = None  # whose lowering or decomposition this form of an op uses
    runtime: frozenset[int] = frozenset()
    plan: Callable[[Call], planner.Planned] | None = None  # in place of a lowering


_routes: list[Route] = []
recipes: dict[bytes, native.Recipe] = {}  # the shim looks here first
_answers: dict[bytes, Answer] = {}  # for calls that need Python each time
overridden: set[str] = set()  # ops whose xla kernel is a user's, which has to see every call


def connect() -> None:
    _lowering.load_families()
    load_handlers()
    callbacks = (resolve, recorder.record, _fall_back)
    native.connect(recipes, *map(hidden_from_dynamo, callbacks))  # type: ignore[arg-type]
    served = {*handlers, *lowerings, *decompositions}
    bases = {name.partition(".")[0] for name in served}
    in_place = {f"__i{base[2:]}" if base.startswith("__") else f"{base}_" for base in bases}
    for base in sorted(bases | in_place):
        for operator in operators.forms_of(f"aten::{base}"):
            if route := _route_for(operator):
                _add_route(route)
    _add_route(Route(functions.APPLY, runtime=functions.RUNTIME, plan=functions.plan))


def _add_route(route: Route) -> None:
    _routes.append(route)
    mask = sum(1 << position for position in route.runtime)
    native.route(route.operator.namespace, route.operator.short_name, len(_routes) - 1, mask)


def _route_for(operator: Operator) -> Route | None:
    def is_served(name: str) -> bool:
        return name in lowerings or name in decompositions

    functional = None if is_served(operator.short_name) else operator.functional
    name = (functional or operator).short_name
    handler = handlers.get(operator.short_name)
    if handler is None and not is_served(name):
        return None
    if operator.has_kernel("CompositeImplicitAutograd"):  # a kernel of ours would cost it its gradient
        return None
    lowering = lowerings.get(name)
    runtime = frozenset() if lowering is None else planner.runtime_positions(operator, lowering)
    return Route(operator, handler, lowering, name in decompositions, functional, runtime)


def resolve(route_id: int, key: bytes, arguments: list[Any]) -> native.Recipe | list[Any]:
    """The shim's slow path. Returns the recipe to record the call by, or the results of having served it."""
    route = _routes[route_id]
    if route.handler is not None:
        result = route.handler.function(*arguments)
        if result is not NotImplemented:
            return [result] if len(route.operator.schema.returns) == 1 else list(result or ())
    needs_python = route.handler is not None and route.handler.every_call
    if route.lowering is not None and route.lowering.shape_from_numbers:
        key, needs_python = key + repr([a for a in arguments if isinstance(a, int | float)]).encode(), True
    answer = _answers.get(key)
    if answer is None:
        answer = _decide(route, arguments)
        _remember(recipes if isinstance(answer, native.Recipe) and not needs_python else _answers, key, answer)
    return answer if isinstance(answer, native.Recipe) else answer(arguments)


def _remember(table: dict[bytes, Any], key: bytes, answer: Answer) -> None:
    with recorder.lock:
        if len(table) >= MOST_SIGNATURES:
            for oldest in list(itertools.islice(table, MOST_SIGNATURES // 4)):
                del table[oldest]
        table[key] = answer


def _decide(route: Route, arguments: list[Any]) -> Answer:
    operator = route.operator
    is_foreach = operator.base.startswith("_foreach_")
    try:
        if is_foreach and len({t.device for t in tensors_in(arguments) if t.is_xla or t.ndim}) > 1:
            raise Unsupported
        if is_foreach and not all(t.is_xla for t in arguments[0]):
            raise Unsupported
        _check_devices(operator, arguments)
        return _plan(route, arguments).recipe()
    except planner.NeedsResize as resize:
        return functools.partial(_resize_and_call, operator, resize.layouts)
    except Unsupported as reason:
        if is_foreach:
            return functools.partial(_one_by_one, operator)
        return functools.partial(fallback.run_on_cpu, operator, why=str(reason))


def _plan(route: Route, arguments: list[Any]) -> planner.Planned:
    call = Call(route.operator, arguments, route.runtime)
    if route.plan is not None:
        return route.plan(call)
    if route.lowering is not None:
        try:
            return planner.plan_call(call, route.lowering, route.functional)
        except Unsupported:
            if not route.decomposes or len(call.slots) > sum(o.offset_slot is not None for o in call.operands):
                raise  # a decomposition would take this call's run-time numbers for constants
    if not route.decomposes:
        raise Unsupported("it has no lowering for these arguments")
    return decomposing.plan_decomposed(call, route.functional)


def _check_devices(operator: Operator, arguments: Sequence[Any]) -> None:
    written = tensors_in([arguments[position] for position in operator.written])
    devices = {t.device for t in written} | {t.device for t in tensors_in(arguments) if t.ndim or not t.is_cpu}
    if any(isinstance(a, torch.Generator) for a in arguments) and {d.type for d in devices} == {"cpu"}:
        raise RuntimeError("Expected a 'cpu' device type for generator but found 'xla'")
    if len(devices) > 1:
        first, second = sorted(map(str, devices), reverse=True)[:2]
        raise RuntimeError(
            f"{operator.base}: Expected all tensors to be on the same device, but found at least two devices, "
            f"{first} and {second}!"
        )


def _resize_and_call(operator: Operator, layouts: dict[int, Any], arguments: list[Any]) -> list[Any]:
    for position, (sizes, strides) in layouts.items():
        arguments[position].resize_(sizes).as_strided_(sizes, strides)
    return operator(arguments)


def _one_by_one(operator: Operator, arguments: list[Any]) -> list[Any]:
    """torch's own foreach kernel, which calls the single op on each tensor."""
    args, kwargs = operator.keywords(arguments)
    result = operator.overload._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
    return [result] * len(operator.schema.returns)


def _fall_back(name: str, overload: str, arguments: list[Any]) -> list[Any]:
    # Looked up on each call, as a custom op can be redefined.
    operator = Operator(torch._C._get_schema(name, overload))
    if operator.namespace == "aten":
        _check_devices(operator, arguments)
    return fallback.run_on_cpu(operator, arguments)
