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
from torch_pjrt._execute.state import DeviceState, _states, state_of
from torch_pjrt._passes.families import Families

gc.set_threshold(100_000)  # by default, collections take a sixth of the time of importing and tracing


def pytest_runtest_setup(item):
    if not ON_CPU_PLATFORM and (item.get_closest_marker("cpu_platform") or item.path.parent.name == "distributed"):
        pytest.skip("it needs the CPU platform")


@pytest.fixture
def state(monkeypatch):
    """The first device's, with nothing compiled and no history."""
    for name in ("programs", "splits", "history", "families", "stable_stretches"):
        monkeypatch.setattr(state_of(0), name, getattr(DeviceState(), name))
    return state_of(0)


@pytest.fixture
def auto_mode(state, monkeypatch):
    monkeypatch.setattr("torch_pjrt._runtime.settings.mode", "auto")


@pytest.fixture(autouse=True)
def clean_device():
    """Each test starts seeded, with nothing pending, no sizes seen and the counters at zero. It leaves no error."""
    for each in _states.values():
        each.families = Families()
    torch.manual_seed(0)
    torch_pjrt.reset_metrics()
    yield
    torch_pjrt.sync(wait=True)
