import os

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["TORCH_PJRT_MODE"] = "compile"
os.environ["TORCH_PJRT_CACHE"] = "off"

import pytest
import torch

import torch_pjrt


@pytest.fixture(autouse=True)
def clean_device():
    """Each test starts seeded, with nothing pending and the counters at zero, and leaves no error behind."""
    torch.manual_seed(0)
    torch_pjrt.reset_metrics()
    yield
    torch_pjrt.sync(wait=True)
