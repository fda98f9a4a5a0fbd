"""Finds the user's line: the innermost frame outside torch, JAX and this package."""

import os
import sys
import sysconfig
from types import CodeType

import torch

# The instruction, not the line: looking up the line costs more than recording an op.
Line = tuple[CodeType, int] | None

_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_WRAPPERS = os.path.join(sysconfig.get_path("stdlib"), "contextlib.py")


class _IsInternal(dict[str, bool]):
    def __missing__(self, path: str) -> bool:
        if len(self) > 4096:
            self.clear()
        in_jax = f"{os.sep}jax{os.sep}_src{os.sep}" in path
        self[path] = answer = in_jax or path.startswith((*_LIBRARIES, _WRAPPERS, "<eval_with_key>"))
        return answer


_is_internal = _IsInternal()


def user_line() -> Line:
    frame = sys._getframe(1).f_back
    while frame is not None:
        code = frame.f_code
        if not _is_internal[code.co_filename]:
            return code, frame.f_lasti
        frame = frame.f_back
    return None


def describe(line: Line) -> str:
    """Such as "model.py:88"."""
    if line is None:  # autograd's thread runs no Python code of the user's
        return "the backward pass"
    code, instruction = line
    number = next((n for start, end, n in code.co_lines() if start <= instruction < end), None)
    return f"{code.co_filename}:{number or code.co_firstlineno}"
