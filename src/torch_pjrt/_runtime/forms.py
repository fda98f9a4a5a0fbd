"""Lets a platform put a form of its own in the place of a portable function."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from torch_pjrt._runtime import client

F = TypeVar("F", bound=Callable[..., Any])


def replaceable(function: F, key: Hashable = None) -> F:
    """Return a function that calls the platform's form for `key`, if it has one. The default key is that function."""

    @functools.wraps(function)
    def chosen(*args: Any, **kwargs: Any) -> Any:
        return client.platform().forms.get(key or chosen, function)(*args, **kwargs)

    return cast(F, chosen)


def portable(function: F) -> F:
    """Return what a replaceable function does where it is not replaced."""
    return cast(Any, function).__wrapped__
