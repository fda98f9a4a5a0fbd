"""The environment variables, read once at import."""

import os
from pathlib import Path

from torch_pjrt._folders import user_cache

_MODES = ("auto", "compile", "eager")
_ON, _OFF = ("on", "1", "true", "yes"), ("off", "0", "false", "no", "none")


def _word(variable: str, default: str) -> str:
    return os.environ.get(variable, "").strip().lower() or default


def _choice(variable: str, words: tuple[str, ...]) -> str:
    """Return one of `words`, by default the first."""
    word = _word(variable, words[0])
    if word not in words:
        raise ValueError(f"{variable} must be one of {', '.join(words)}, but is {os.environ[variable]!r}.")
    return word


def _folder(variable: str, default: str) -> Path | None:
    word = _word(variable, "on")
    if word in _OFF:
        return None
    return user_cache() / default if word in _ON else Path(os.environ[variable]).expanduser().absolute()


autoloads = _choice("TORCH_PJRT_AUTOLOAD", _OFF + _ON) in _ON
mode = _choice("TORCH_PJRT_MODE", _MODES)
malloc = "on" if _choice("TORCH_PJRT_MALLOC", _ON + _OFF) in _ON else "off"
calls_libraries = _choice("TORCH_PJRT_LIBRARY_KERNELS", _ON + _OFF) in _ON
pads = _choice("TORCH_PJRT_PADDING", _ON + _OFF) in _ON
checks = _choice("TORCH_PJRT_CHECK", _OFF + _ON) in _ON
shows_progress = _choice("TORCH_PJRT_PROGRESS", _ON + _OFF) in _ON
cache_folder = _folder("TORCH_PJRT_CACHE", "programs")
