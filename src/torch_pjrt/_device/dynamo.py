"""Keeps Dynamo out of our own code, without importing it."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

F = TypeVar("F", bound=Callable[..., Any])


def hidden_from_dynamo(function: F) -> F:
    """Dynamo would trace the Python code that serves an op, if that op ran between two compiled graphs."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function
