"""Finds the user's line: the innermost frame outside torch, JAX and this package."""

import os
import sys
import sysconfig
from types import CodeType

import torch

from torch_pjrt._cache import Cache

# The instruction, not the line: looking up the line costs more than recording an op.
Line = tuple[CodeType, int] | None

_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_WRAPPERS = os.path.join(sysconfig.get_path("stdlib"), "contextlib.py")
_AUTOGRAD = os.path.join(_LIBRARIES[0], "autograd", "graph.py")  # where a backward pass starts
USER, LIBRARY, AUTOGRAD = range(3)  # as in csrc/tape.h


class _FileRoles(Cache[str, int]):
    def __missing__(self, path: str) -> int:
        in_jax = f"{os.sep}jax{os.sep}_src{os.sep}" in path
        is_library = in_jax or path.startswith((*_LIBRARIES, _WRAPPERS, "<eval_with_key>"))
        return self.put(path, AUTOGRAD if path == _AUTOGRAD else LIBRARY if is_library else USER)


file_roles = _FileRoles(4096)


def user_line() -> Line:
    frame = sys._getframe(1).f_back
    while frame is not None:
        code = frame.f_code
        if file_roles[code.co_filename] == USER:
            return code, frame.f_lasti
        frame = frame.f_back
    return None


def call_site() -> int:
    """Return a hash of where each frame on the stack is, which is the same in each turn of a loop."""
    frame, places = sys._getframe(1).f_back, []
    while frame is not None:
        places.append((id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    return hash(tuple(places))


def describe(line: Line) -> str:
    """Such as "model.py:88"."""
    if line is None:
        return "the backward pass"
    code, instruction = line
    number = next((n for start, end, n in code.co_lines() if start <= instruction < end), None)
    return f"{code.co_filename}:{number or code.co_firstlineno}"
