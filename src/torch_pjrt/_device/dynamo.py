"""Keeps Dynamo out of our own code, without importing it."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch_pjrt._private import internals

F = TypeVar("F", bound=Callable[..., Any])


def hidden_from_dynamo(function: F) -> F:
    """Dynamo would trace the Python code that serves an op, if that op ran between two compiled graphs."""
    skip = internals.FrameAction.SKIP
    internals.set_code_exec_strategy(function.__code__, internals.FrameExecStrategy(skip, skip))
    return function
