"""XLA's compile options: ours, and the user's over them."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from torch_pjrt._runtime import client
from torch_pjrt._runtime.platform import Options as Options
from torch_pjrt._runtime.platform import Platform
from torch_pjrt._runtime.platform import Setting as Setting

DISABLED_PASSES = "xla_disable_hlo_passes"
# Each of our options guards values. Beside its setting is what happens without it.
_GUARDS: dict[str, tuple[Setting, str]] = {
    "xla_allow_excess_precision": (False, "fused bfloat16 ops skip torch's rounding between them"),
}


def _guards() -> dict[str, tuple[Setting, str]]:
    return _GUARDS | dict(client.platform().guards)


def with_defaults(options: Options) -> dict[str, Setting]:
    """The passes that the user disables are added to ours."""
    defaults = _defaults(client.platform())
    ours = defaults.get(DISABLED_PASSES)
    return defaults | dict(without_pass(options, str(ours)) if ours else options)


def without_pass(options: Options, name: str) -> Options:
    given = dict(options)
    given[DISABLED_PASSES] = ",".join(filter(None, [name, str(given.get(DISABLED_PASSES, ""))]))
    return tuple(sorted(given.items()))


@functools.cache
def _defaults(_platform: Platform) -> dict[str, Setting]:
    """XLA drops options from time to time, and refuses those that it does not know."""
    wanted = {name: setting for name, (setting, _) in _guards().items()}
    for name in list(wanted) if _objection(wanted) else ():
        if objection := _objection({name: wanted[name]}):
            risk = _guards()[name][1]
            warnings.warn(f"This XLA refuses the option {name}, without which {risk}: {objection}", stacklevel=1)
            del wanted[name]
    return wanted


def _warn_of_lost_guards(options: Options) -> None:
    for name, value in options:
        setting, risk = _guards().get(name, (value, ""))
        if value != setting and name != DISABLED_PASSES:
            warnings.warn(f"With the compile option {name}={value!r}, {risk}.", stacklevel=5)


def validated(options: Mapping[str, Setting]) -> Options:
    """`options` as XLA wants them, in a form that can be part of a key. Raises ValueError for a bad one."""
    if not isinstance(options, Mapping):
        raise TypeError(f"Compile options must be a dict from names to values, but got {type(options).__name__}.")
    for name, value in options.items():
        if not isinstance(name, str) or not isinstance(value, Setting):
            raise ValueError(
                f"Compile option {name!r} must be a string with a bool, int, float or str value: {value!r}"
            )
    accepted = tuple((name, _accepted_form(name, value)) for name, value in sorted(options.items()))
    _warn_of_lost_guards(accepted)
    return accepted


@functools.lru_cache(maxsize=1024, typed=True)
def _accepted_form(name: str, value: Setting) -> Setting:
    objection = None
    for form in _forms(value):
        if (objection := _objection({name: form})) is None:
            return form
    raise ValueError(f"XLA does not accept the compile option {name}={value!r}: {objection}")


def _forms(value: Setting) -> Iterator[Setting]:
    """Yield what a value may mean, for an option whose type only XLA knows."""
    if isinstance(value, str):
        if value.lower() in ("true", "false"):
            yield value.lower() == "true"
        for number_type in (int, float):
            with contextlib.suppress(ValueError):
                yield number_type(value)
    yield value
    if type(value) is int:
        yield float(value)


def _objection(options: Mapping[str, Setting]) -> str | None:
    """Only the plugin knows its options, so it is asked to compile a trivial program with them."""
    trial: dict[str, Any] = dict(options)
    if any(name.startswith("xla_dump") for name in options):
        trial.setdefault("xla_dump_hlo_module_re", "^$")
    argument = jax.ShapeDtypeStruct((), np.float32, sharding=client.sharding_of(0))
    try:
        jax.jit(lambda x: x).lower(argument).compile(trial)
    except (RuntimeError, ValueError, TypeError, OverflowError) as error:
        return str(error)
    return None
