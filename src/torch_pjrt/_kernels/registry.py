"""The ordered lists of overrides, and the filters that switch them on and off."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torch_pjrt._device import streams
from torch_pjrt._ir import operators
from torch_pjrt._kernels import routing

log = logging.getLogger("torch_pjrt.overrides")
Names = str | Iterable[str] | None


@dataclass(frozen=True)
class Override:
    dsl_name: str
    op_symbol: str
    dispatch_key: str
    override_fn: Callable[..., Any]
    cond: Callable[..., Any] | None = None
    unconditional_override: bool = False
    opt_in: bool = False  # one of ours, which waits for `reenable_op_overrides` to name its DSL

    @property
    def active(self) -> bool:
        is_filtered = any(getattr(self, field) in names for field, names in _filters.items())
        return not is_filtered and (not self.opt_in or self.dsl_name in _opted_in)


_lock = threading.RLock()
_lists: dict[tuple[str, str], list[Override]] = {}
_filters: dict[str, set[str]] = {"dsl_name": set(), "op_symbol": set(), "dispatch_key": set()}
_opted_in: set[str] = set()


def register_op_override(
    backend: str,
    lib_symbol: str,
    op_symbol: str,
    dispatch_key: str,
    impl: Callable[..., Any],
    *,
    cond: Callable[..., Any] | None = None,
    allow_multiple_override: bool = False,
    unconditional_override: bool = False,
) -> None:
    """Have `impl`, which is written in the DSL `backend`, serve an ATen op such as "add.Tensor" from now on.

    It declines a call when `cond` is false for the call's arguments, or by returning NotImplemented.
    An unconditional override serves every call, and its `cond` is not asked.
    """
    if lib_symbol != "aten":
        raise ValueError(f'lib_symbol must be "aten", but is {lib_symbol!r}.')
    if dispatch_key not in routing.BACKEND_KEYS:
        raise ValueError(f"dispatch_key must be one of {', '.join(routing.BACKEND_KEYS)}, but is {dispatch_key!r}.")
    if not isinstance(backend, str) or not callable(impl) or not (cond is None or callable(cond)):
        raise TypeError(f"backend must be a string, impl and cond functions, but they are {(backend, impl, cond)}.")
    op_symbol = _checked_symbol(op_symbol)
    with _lock:
        earlier = [node.dsl_name for node in _lists.get((op_symbol, dispatch_key), ()) if not node.opt_in]
        if earlier and not allow_multiple_override:
            raise ValueError(
                f"{op_symbol} already has an override for {dispatch_key}, from {earlier[-1]!r}. "
                "Pass allow_multiple_override=True to add another."
            )
        add(Override(backend, op_symbol, dispatch_key, impl, cond, unconditional_override))


def add(node: Override) -> None:
    with _lock:
        _lists.setdefault((node.op_symbol, node.dispatch_key), []).append(node)
        _apply()


def deregister_op_overrides(
    *, disable_dsl_names: Names = None, disable_op_symbols: Names = None, disable_dispatch_keys: Names = None
) -> None:
    """Switch off every override, present or future, with one of these DSLs, ops or keys."""
    with _lock:
        for field, names in _by_field(disable_dsl_names, disable_op_symbols, disable_dispatch_keys).items():
            _filters[field] |= names
        _apply()


def reenable_op_overrides(
    *, enable_dsl_names: Names = None, enable_op_symbols: Names = None, enable_dispatch_keys: Names = None
) -> None:
    """Take these names out of the filters. Naming "pallas" also switches on the kernels that we ship."""
    named = _by_field(enable_dsl_names, enable_op_symbols, enable_dispatch_keys)
    with _lock:
        for field, names in named.items():
            _filters[field] -= names
        _opted_in.update(named["dsl_name"])
        _apply()


@contextlib.contextmanager
def disabled(*, dsl_names: Names = None, op_symbols: Names = None, dispatch_keys: Names = None) -> Iterator[None]:
    """Switch off the overrides with these names, or with no name all of them, for a block and in every thread."""
    if dsl_names is None and op_symbols is None and dispatch_keys is None:
        dispatch_keys = routing.BACKEND_KEYS
    with _lock:
        named = _by_field(dsl_names, op_symbols, dispatch_keys)
        added = {field: names - _filters[field] for field, names in named.items()}
        for field, names in added.items():
            _filters[field] |= names
        _apply()
    try:
        yield
    finally:
        with _lock:
            for field, names in added.items():
                _filters[field] -= names
            _apply()


def reorder_graphs_from_user_function(
    fn: Callable[[str, str, list[Override]], list[Override]], *, reregister_overrides: bool = False
) -> None:
    """Replace each list of overrides by `fn(op_symbol, dispatch_key, nodes)`. The last node is tried first.

    The new order applies at once with `reregister_overrides`, and otherwise from the registry's next change.
    """
    if not callable(fn):
        raise TypeError(f"reorder_graphs_from_user_function takes a function, but got {type(fn).__name__}.")
    with _lock:
        for place, nodes in list(_lists.items()):
            try:
                _lists[place] = _checked_list(fn(*place, list(nodes)), place)
            except Exception as error:
                log.warning("The overrides of %s for %s keep their order: %r", *place, error)
        if reregister_overrides:
            _apply()


def get_dsl_operations(dsl_name: str) -> list[str]:
    """Return the ops that have an override in this DSL, active or not, in sorted order."""
    with _lock:
        return sorted({node.op_symbol for nodes in _lists.values() for node in nodes if node.dsl_name == dsl_name})


def print_overrides() -> None:
    """Print each op's overrides, of which the last is tried first, and the filters."""
    with _lock:
        for (op_symbol, dispatch_key), nodes in sorted(_lists.items()):
            print(f"{op_symbol} for {dispatch_key}:")
            for node in nodes:
                kind = ", unconditional" if node.unconditional_override else ""
                print(f"  {node.dsl_name}: {'active' if node.active else 'inactive'}{kind}")
        for field, names in _filters.items():
            print(f"disabled {field}s: {', '.join(sorted(names)) or 'none'}")


def _checked_symbol(op_symbol: str) -> str:
    name = str(op_symbol).removesuffix(".default")
    if "::" in name or operators.find(name) is None:
        base = name.partition(".")[0]
        forms = [form.short_name for form in operators.forms_of(f"aten::{base}")] if base.isidentifier() else []
        hint = f"Its overloads are {', '.join(forms)}." if forms else 'Give a name such as "cosh" or "add.Tensor".'
        raise ValueError(f"torch {torch.__version__} has no ATen op {op_symbol!r}. {hint}")
    return name


def _checked_list(nodes: Any, place: tuple[str, str]) -> list[Override]:
    if not isinstance(nodes, list) or not all(
        isinstance(node, Override) and (node.op_symbol, node.dispatch_key) == place for node in nodes
    ):
        raise TypeError(f"the function must return a list of this op's nodes, but returned {nodes!r}")
    return list(nodes)


def _by_field(*given: Names) -> dict[str, set[str]]:
    sets = [{names} if isinstance(names, str) else set(names or ()) for names in given]
    if not all(isinstance(name, str) for names in sets for name in names):
        raise TypeError(f"Overrides are named by strings or lists of strings, but got {given}.")
    dsl_names, op_symbols, dispatch_keys = sets
    return dict(zip(_filters, (dsl_names, {name.removesuffix(".default") for name in op_symbols}, dispatch_keys)))


def _apply() -> None:
    with _lock:
        for (op_symbol, dispatch_key), nodes in _lists.items():
            routing.route(op_symbol, dispatch_key, [node for node in reversed(nodes) if node.active])


streams.after_start.append(_apply)
