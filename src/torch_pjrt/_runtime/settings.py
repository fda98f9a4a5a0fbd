"""The environment variables, read once at import."""

import os

_MODES = ("auto", "compile", "eager")

mode = os.environ.get("TORCH_PJRT_MODE") or "auto"
if mode not in _MODES:
    raise ValueError(f"TORCH_PJRT_MODE must be one of {', '.join(_MODES)}, but is {mode!r}.")
