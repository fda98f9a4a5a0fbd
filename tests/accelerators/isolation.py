"""libtpu asks a cloud metadata host about its machine. So it is loaded only where it can reach nothing."""

import os
import subprocess
import sys
from pathlib import Path

_OUTER_NETWORK = "ACCELERATOR_OUTER_NETWORK"
_SETTINGS = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "JAX_PLATFORMS": "cpu",
}


def _network():
    return os.readlink("/proc/self/ns/net")


def is_isolated():
    has_settings = all(os.environ.get(name) == value for name, value in _SETTINGS.items())
    return has_settings and _OUTER_NETWORK in os.environ and os.environ[_OUTER_NETWORK] != _network()


def run_isolated(command):
    """Run `command` in a new network namespace, which has a loopback for ranks to meet on. Return its exit status."""
    unshare = ["unshare", "-n", *(["--map-root-user"] if os.geteuid() else [])]
    inside = [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    try:
        subprocess.run([*inside, "true"], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(
            "libtpu is loaded only in a network namespace of its own, and none can be made here. That takes Linux, "
            f"the commands unshare and ip, and root or user namespaces. {error}"
        )
    return subprocess.call([*inside, *command], env={**os.environ, **_SETTINGS, _OUTER_NETWORK: _network()})


def library_in(folder):
    return Path(folder, "libtpu", "libtpu.so").absolute()


def tpu_devices(folder, topology):
    """Devices that can be compiled for, and that run nothing."""
    if not is_isolated():
        raise RuntimeError("libtpu is loaded only in a network namespace of its own. Use `make tpu`.")
    from jax.experimental import topologies

    os.environ["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"  # each worker and each rank loads it
    os.environ["TPU_LIBRARY_PATH"] = str(library_in(folder))
    return topologies.get_topology_desc(topology, "tpu").devices


if __name__ == "__main__":  # so that `make tpu` fails before it installs anything
    sys.exit(run_isolated(["true"]))
