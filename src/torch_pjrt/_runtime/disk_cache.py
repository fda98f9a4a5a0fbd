"""Compiled programs on disk. Anything wrong with the folder or an entry is a miss.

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
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib
from jax.experimental import serialize_executable

from torch_pjrt._runtime import settings

MOST_BYTES = 2 << 30
MOST_ENTRIES = 4096
_SUFFIX = ".pjrt"


def entry_for(lowered: jax.stages.Lowered, overrides: Mapping[str, Any], devices: Sequence[Any]) -> Path | None:
    """Where this program is kept, or None if it is not to be."""
    flags = os.environ.get("XLA_FLAGS", "") + os.environ.get("LIBTPU_INIT_ARGS", "")
    dumps = "xla_dump" in flags or any(name.startswith("xla_dump") for name in overrides)
    if settings.cache_folder is None or dumps or any(d.process_index != jax.process_index() for d in devices):
        return None
    text = lowered.as_text()
    if "callback" in text:  # it refers to Python objects of this process
        return None
    hardware = [(d.id, d.device_kind, d.client.platform_version) for d in devices]
    described = (jax.__version__, jaxlib.__version__, _host(), hardware, flags, sorted(overrides.items()), text)
    return settings.cache_folder / (hashlib.sha256(repr(described).encode()).hexdigest() + _SUFFIX)


def load(entry: Path, devices: Sequence[Any]) -> jax.stages.Compiled | None:
    try:
        with entry.open("rb") as file:
            # An entry is code, so only this user may have written it.
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum, payload = file.read(32), file.read()
        if checksum != _checksum(entry, payload):
            return None
        executable, inputs, outputs = pickle.loads(zlib.decompress(payload))
        compiled = serialize_executable.deserialize_and_load(
            executable, inputs, outputs, backend=devices[0].client, execution_devices=devices
        )
    except Exception:
        return None
    with contextlib.suppress(OSError):
        entry.touch()  # the entries used longest ago go first
    return compiled


def store(entry: Path, compiled: jax.stages.Compiled) -> None:
    with contextlib.suppress(Exception):  # a full disk, a read-only folder, a plugin that cannot serialize
        payload = zlib.compress(pickle.dumps(serialize_executable.serialize(compiled)), 1)
        entry.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        descriptor, partial = tempfile.mkstemp(_SUFFIX, "partial-", entry.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(entry, payload) + payload)
            os.replace(partial, entry)
        finally:
            Path(partial).unlink(missing_ok=True)
        _evict(entry.parent)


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
