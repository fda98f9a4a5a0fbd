"""Compiled programs and plans on disk. Anything wrong with the folder or an entry is a miss.

JAX's own cache is switched on for the whole process, which would change how the user's JAX code behaves.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import platform
import stat
import tempfile
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib
import torch
from jax.experimental import serialize_executable as serialization

from torch_pjrt._runtime import client, settings

MOST_BYTES = 2 << 30
MOST_ENTRIES = 4096
_SUFFIX = ".pjrt"
_PACKAGE = Path(__file__).parents[1]


def takes(overrides: Mapping[str, Any], devices: Sequence[Any]) -> bool:
    """Return whether a program with these options, on these devices, is to be kept."""
    dumps = "xla_dump" in _flags() or any(name.startswith("xla_dump") for name in overrides)
    is_local = all(device.process_index == jax.process_index() for device in devices)
    return settings.cache_folder is not None and is_local and not dumps


def entry_for(description: str, overrides: Mapping[str, Any], devices: Sequence[Any]) -> Path:
    """Return a path whose name covers the description, and everything else that could change what is kept."""
    assert settings.cache_folder is not None
    versions = (torch.__version__, torch.version.git_version, jax.__version__, jaxlib.__version__, _own_source())
    jax_settings = sorted((name, repr(value)) for name, value in jax.config.values.items())
    hardware = (_host(), _topology(), [(d.id, d.device_kind, d.client.platform_version) for d in devices])
    choices = (_flags(), settings.calls_libraries, sorted(overrides.items()))
    described = (versions, jax_settings, hardware, choices, description)
    return settings.cache_folder / (hashlib.sha256(repr(described).encode()).hexdigest() + _SUFFIX)


def read(entry: Path) -> Any:
    """Return what was written there, or None."""
    try:
        with entry.open("rb") as file:
            # An entry is code, so only this user may have written it.
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum, payload = file.read(32), file.read()
        if checksum != _checksum(entry, payload):
            return None
        content = pickle.loads(zlib.decompress(payload))
    except Exception:
        return None
    with contextlib.suppress(OSError):
        _mark_used(entry)
    return content


def write(entry: Path, make_content: Callable[[], Any]) -> None:
    with contextlib.suppress(Exception):  # a full disk, a read-only folder, a plugin that cannot serialize
        payload = zlib.compress(pickle.dumps(make_content()), 1)
        entry.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        descriptor, partial = tempfile.mkstemp(_SUFFIX, "partial-", entry.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(entry, payload) + payload)
            os.replace(partial, entry)
            _mark_used(entry)
        finally:
            Path(partial).unlink(missing_ok=True)
        _evict(entry.parent)


def serialize_executable(compiled: jax.stages.Compiled) -> Any:
    return serialization.serialize(compiled)


def load_executable(serialized: Any, devices: Sequence[Any]) -> jax.stages.Compiled | None:
    with contextlib.suppress(Exception), client.numerics():
        executable, inputs, outputs = serialized
        return serialization.deserialize_and_load(executable, inputs, outputs, devices[0].client, devices)
    return None


def _mark_used(entry: Path) -> None:
    """The entries used longest ago go first. The file system's own clock is too coarse to order them."""
    os.utime(entry, ns=(time.time_ns(),) * 2)


def _evict(folder: Path) -> None:
    entries = []
    for entry in folder.glob(f"*{_SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):  # another process is evicting too
            entries.append((entry.stat(), entry))
    total = 0
    for count, (status, entry) in enumerate(sorted(entries, key=lambda pair: -pair[0].st_mtime_ns), start=1):
        total += status.st_size
        if total > MOST_BYTES or count > MOST_ENTRIES:
            entry.unlink(missing_ok=True)


def _checksum(entry: Path, payload: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + payload).digest()


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@functools.cache
def _host() -> str:
    """Code for the CPU platform uses every instruction that this processor has."""
    with contextlib.suppress(OSError, StopIteration), open("/proc/cpuinfo") as lines:
        return next(line for line in lines if line.startswith(("flags", "Features")))
    return f"{platform.machine()} {platform.processor()} {platform.node()}"


def _flags() -> str:
    names = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")
    return "".join(os.environ.get(name, "") for name in names)


@functools.cache
def _topology() -> list[Any]:
    """How the devices are joined decides a program's collectives."""
    names = ("id", "process_index", "coords", "core_on_chip", "slice_index")
    return [
        client.platform().cache_key(),
        *([getattr(device, name, None) for name in names] for device in jax.devices()),
    ]


@functools.cache
def _own_source() -> str:
    """A release's number would not do: an editable install changes without it."""
    digest = hashlib.sha256()
    for path in sorted(path for pattern in ("*.py", "*.h", "*.cpp") for path in _PACKAGE.rglob(pattern)):
        digest.update(path.read_bytes())
    return digest.hexdigest()
