"""The environment variables, read once at import."""

import os
from pathlib import Path

from torch_pjrt._folders import user_cache

_MODES = ("auto", "compile", "eager")

mode = os.environ.get("TORCH_PJRT_MODE") or "auto"
if mode not in _MODES:
    raise ValueError(f"TORCH_PJRT_MODE must be one of {', '.join(_MODES)}, but is {mode!r}.")

malloc = os.environ.get("TORCH_PJRT_MALLOC") or "on"
if malloc not in ("on", "off"):
    raise ValueError(f"TORCH_PJRT_MALLOC must be on or off, but is {malloc!r}.")

_cache = os.environ.get("TORCH_PJRT_CACHE")
cache_folder = (
    None if _cache == "off" else Path(_cache).expanduser().absolute() if _cache else user_cache() / "programs"
)
