"""Decides, once for each signature, who serves a call: a handler, a lowering, a decomposition or the CPU."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch

from torch_pjrt import _lowering
from torch_pjrt._cache import Cache
from torch_pjrt._device import decomposing, fallback, functions, indices, integers
from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._device.handlers import Handler, handlers, load_handlers
from torch_pjrt._ir import operators
from torch_pjrt._ir.arguments import tensors_in
from torch_pjrt._ir.operators import Operator
from torch_pjrt._ir.plans import Plan
from torch_pjrt._lowering.context import Unsupported
from torch_pjrt._lowering.table import Lowering, lowerings
from torch_pjrt._private import internals, patches
from torch_pjrt._record import planner, recorder
from torch_pjrt._record.calls import Call
from torch_pjrt._runtime import source
from torch_pjrt._shim import native

MOST_SIGNATURES = 8192
_ROUTE_BYTES = 8  # at the start of a call's key. The next one says whether its indices are known to be good.


@dataclass
class Route:
    operator: Operator
    handler: Handler | None = None
    lowering: Lowering | None = None
    functional: Operator | None = None  # whose lowering or decomposition this form of an op uses
    runtime: frozenset[int] = frozenset()
    plan: Callable[[Call], Plan] | None = None  # in place of a lowering


_routes: list[Route] = []
_adding = native.Lock()
plans = Cache[bytes, object](MOST_SIGNATURES)  # the shim looks here first
_servers = Cache[bytes, Callable[[list[Any]], list[Any]]](MOST_SIGNATURES)  # for calls that Python serves each time
overridden: set[str] = set()  # ops whose xla kernel is a user's, which has to see every call


def connect() -> None:
    _lowering.load_families()
    load_handlers()
    callbacks = (resolve, _route_late, fall_back, recorder.tape_for, recorder.hand_over, recorder.review, _settle)
    hidden_from_dynamo(type(source.file_roles).__missing__)
    native.connect(plans, source.file_roles, *map(hidden_from_dynamo, callbacks))  # type: ignore[arg-type]
    names = [*handlers, *lowerings]
    bases = {name.partition(".")[0] for name in names if "::" not in name}
    in_place = {f"__i{base[2:]}" if base.startswith("__") else f"{base}_" for base in bases}
    routes = [_route_for(form) for base in sorted(bases | in_place) for form in operators.forms_of(f"aten::{base}")]
    for route in filter(None, [*routes, Route(functions.APPLY, runtime=functions.RUNTIME, plan=functions.plan)]):
        add_kernel(route)
    for name in names:
        if "::" in name:
            patches.after_import(name.partition("::")[0], functools.partial(_serve_library_op, name))


def _serve_library_op(name: str, _library: ModuleType) -> None:
    """A library that has the name of the op's namespace defines it when it is imported. A user's own kernel stays."""
    operator = operators.find(name)
    if operator is not None and not operator.has_kernel("XLA") and (route := _route_for(operator)) is not None:
        add_kernel(route)


def add_kernel(route: Route) -> None:
    native.add_kernel(route.operator.namespace, route.operator.short_name, _add_route(route))


@functools.cache
def route_id(name: str) -> int:
    return next(index for index, route in enumerate(_routes) if route.operator.short_name == name)


def _add_route(route: Route) -> native.Route:
    with _adding:
        index = len(_routes)
        _routes.append(route)
    return _as_native(index)


def _as_native(route_id: int) -> native.Route:
    route = _routes[route_id]
    mask = sum(1 << position for position in route.runtime)
    plans_each_value = route.lowering is not None and route.lowering.plans_each_value
    index_rule = None if route.lowering is None else indices.rule_for(route.operator)
    return native.Route(route_id, mask, plans_each_value, bool(route.operator.written), index_rule)


def _settle(route_id: int, index: torch.Tensor, size: int, ignored: int | None) -> bool:
    return indices.settle(_routes[route_id].operator, index, size, ignored)


def has_good_indices(operator: Operator, arguments: Sequence[Any]) -> bool:
    """Judge a call's indices as its kernel would, but record nothing. The indexed tensor needs only its shape."""
    route, schema = _as_native(route_id(operator.short_name)), operator.schema
    return native.has_good_indices(route, schema.name, schema.overload_name, arguments)


def _route_late(name: str, overload: str) -> native.Route | None:
    """Return a route to torch's decomposition, if there is one, for an ATen op that has no lowering."""
    operator = Operator(internals.get_schema(name, overload))
    for form in filter(None, [operator.functional, operator]):
        if decomposing.has_decomposition(form):
            return _add_route(Route(operator, functional=None if form is operator else form))
    return None


def _route_for(operator: Operator) -> Route | None:
    name = operator.name.removeprefix("aten::")
    functional = None if name in lowerings else operator.functional
    handler, lowering = handlers.get(name), lowerings.get(functional.short_name if functional else name)
    if handler is None and lowering is None:
        return None
    # A kernel of ours would cost it the gradient that it has on the CPU.
    if operator.has_kernel("CompositeImplicitAutograd") and not operator.has_kernel("CPU"):
        return None
    runtime = frozenset() if lowering is None else planner.runtime_positions(operator, lowering)
    return Route(operator, handler, lowering, functional, runtime)


def resolve(route_id: int, key: bytes, arguments: list[Any]) -> object:
    """Return the plan to record the call by, or a list of the results of having served it.

    This is the shim's slow path.
    """
    route = _routes[route_id]
    if route.handler is not None:
        result = route.handler(*arguments)
        if result is not NotImplemented:
            return [result] if len(route.operator.schema.returns) == 1 else list(result or ())
    if (server := _servers.find(key)) is None:
        if key in plans:  # the route is intercepted
            return plans[key]
        if key[_ROUTE_BYTES] and route.lowering is not None:
            route = replace(route, lowering=indices.without_checks(route.lowering))
        answer = _decide(route, arguments, key[_ROUTE_BYTES:])
        if isinstance(answer, Plan):
            return plans.put(
                key, native.native_plan(answer, *integers.derivation_of(route.operator, answer, arguments))
            )
        server = _servers.put(key, answer)
    return server(arguments)


def _decide(route: Route, arguments: list[Any], key: bytes) -> Plan | Callable[[list[Any]], list[Any]]:
    operator = route.operator
    if route.lowering and (plan := planner.plan_by_analogy(operator, arguments, route.runtime, route.lowering)):
        return plan
    is_foreach = operator.base.startswith("_foreach_")
    try:
        if is_foreach and len({t.device for t in tensors_in(arguments) if t.is_xla or t.ndim}) > 1:
            raise Unsupported
        if is_foreach and not all(t.is_xla for t in arguments[0]):
            raise Unsupported
        _check_devices(operator, arguments)
        name = f"{operator.name} {hashlib.blake2b(key, digest_size=16).hexdigest()}"
        return _plan(route, Call(operator, arguments, route.runtime, name))
    except planner.NeedsResize as resize:
        return functools.partial(_resize_and_call, operator, resize.layouts)
    except Unsupported as reason:
        if is_foreach:
            return functools.partial(_one_by_one, operator)
        return functools.partial(fallback.run_on_cpu, operator, why=str(reason))


def _plan(route: Route, call: Call) -> Plan | Callable[[list[Any]], list[Any]]:
    if route.plan is not None:
        return route.plan(call)
    if route.lowering is not None:
        return planner.plan_call(call, route.lowering, route.functional)
    if route.handler is not None:
        raise Unsupported("it has no lowering for these arguments")
    return decomposing.serve(call, route.functional)


def _check_devices(operator: Operator, arguments: Sequence[Any]) -> None:
    if len(devices := {t.device for t in tensors_in(arguments)}) == 1 and devices.pop().type == "xla":
        return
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
    result = internals.call_kernel(operator.overload, internals.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
    return [result] * len(operator.schema.returns)


def fall_back(name: str, overload: str, arguments: list[Any]) -> list[Any]:
    # Looked up on each call, as a custom op can be redefined.
    operator = Operator(internals.get_schema(name, overload))
    if operator.namespace == "aten":
        _check_devices(operator, arguments)
    return fallback.run_on_cpu(operator, arguments)
