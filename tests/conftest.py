import dataclasses
import gc
import os
import random

os.environ["JAX_PLATFORMS"] = os.environ.get("TEST_PLATFORM", "cpu")
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the tests' processes share a GPU
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["OMP_WAIT_POLICY"] = "passive"  # or torch's idle threads spin on the other workers' cores
os.environ["TORCH_PJRT_MODE"] = "compile"
os.environ["TORCH_PJRT_CACHE"] = "off"

import pytest
import torch
from support import ON_CPU_PLATFORM, forget_programs

import torch_pjrt
from torch_pjrt._execute import scheduling
from torch_pjrt._execute.state import state_of
from torch_pjrt._runtime import client

gc.set_threshold(100_000)  # by default, collections take a sixth of the time of importing and tracing


def pytest_runtest_setup(item):
    if not ON_CPU_PLATFORM and (item.get_closest_marker("cpu_platform") or item.path.parent.name == "distributed"):
        pytest.skip("it needs the CPU platform")


def pytest_addoption(parser):
    parser.addoption("--shuffle", type=int, metavar="SEED", help="run the tests in a random order")


def pytest_collection_modifyitems(config, items):
    if (seed := config.getoption("--shuffle")) is not None:
        random.Random(seed).shuffle(items)


@pytest.fixture
def state():
    """The first device's."""
    return state_of(0)


@pytest.fixture
def auto_mode(monkeypatch):
    monkeypatch.setattr("torch_pjrt._runtime.settings.mode", "auto")


@pytest.fixture
def change_policy(monkeypatch):
    """Gives the schedule other thresholds, for one test."""

    def change(**fields):
        monkeypatch.setattr(scheduling, "policy", lambda real=scheduling.policy: dataclasses.replace(real(), **fields))

    return change


@pytest.fixture
def replayed(change_policy):
    """Every graph that can be replayed is."""
    change_policy(replays=ON_CPU_PLATFORM, pads=False, variants_before_replay=0, most_replays=1 << 30)


@pytest.fixture
def own_plans():
    """For a test that changes what a lowering does. A plan keeps its trace."""
    from torch_pjrt._device import dispatch
    from torch_pjrt._record import analogies, planner

    def forget():
        dispatch.plans.clear()
        planner._plans.clear()
        planner._tried.clear()
        analogies._examples.clear()

    forget()
    yield
    forget()


@pytest.fixture
def change_platform(monkeypatch, own_plans):
    """Gives the platform other fields, for one test."""

    def change(**fields):
        changed = dataclasses.replace(client.platform(), **fields)
        monkeypatch.setattr(client, "platform", lambda: changed)

    torch.xla.device_count()  # the device starts on its real platform
    return change


@pytest.fixture(autouse=True)
def clean_device():
    """Each test starts seeded, with nothing pending or compiled, no history and no counts. It leaves no error."""
    forget_programs()
    torch.manual_seed(0)
    torch_pjrt.reset_metrics()
    yield
    torch_pjrt.sync(wait=True)
