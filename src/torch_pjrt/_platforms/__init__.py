"""All that differs between platforms, in a folder for each. The core sees only `_runtime/platform.py`.

Each is imported when it is needed, as it imports JAX.
"""

import importlib

from torch_pjrt._runtime import platform

_FOLDERS = {"cpu": "cpu", "gpu": "cuda", "tpu": "tpu"}  # by JAX's name


def register() -> None:
    for name, folder in _FOLDERS.items():
        platform.known[name] = lambda folder=folder: importlib.import_module(f"{__name__}.{folder}.platform").PLATFORM  # type: ignore[misc]


def prepare_cluster(host: str, port: int, place: int, processes_on_these_cores: int) -> None:
    """Call it after JAX has joined a cluster, and before it has chosen a platform."""
    from torch_pjrt._platforms.cpu import cluster

    cluster.prepare_client(host, port, place, processes_on_these_cores)
