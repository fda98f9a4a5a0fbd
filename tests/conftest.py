import gc
import os

os.environ["JAX_PLATFORMS"] = os.environ.get("TEST_PLATFORM", "cpu")
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the tests' processes share a GPU
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["OMP_WAIT_POLICY"] = "passive"  # or torch's idle threads spin on the other workers' cores
os.environ["TORCH_PJRT_MODE"] = "compile"
os.environ["TORCH_PJRT_CACHE"] = "off"

import pytest
import torch
from support import ON_CPU_PLATFORM

import torch_pjrt

gc.set_threshold(100_000)  # by default, collections take a sixth of the time of importing and tracing


def pytest_runtest_setup(item):
    if not ON_CPU_PLATFORM and (item.get_closest_marker("cpu_platform") or item.path.parent.name == "distributed"):
        pytest.skip("it needs the CPU platform")


@pytest.fixture(autouse=True)
def clean_device():
    """Each test starts seeded, with nothing pending and the counters at zero, and leaves no error behind."""
    torch.manual_seed(0)
    torch_pjrt.reset_metrics()
    yield
    torch_pjrt.sync(wait=True)
