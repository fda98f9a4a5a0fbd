"""What the test files share."""

import gc
import os
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils import _pytree as pytree

import torch_pjrt
from torch_pjrt._execute.state import DeviceState, _states

ON_CPU_PLATFORM = os.environ["JAX_PLATFORMS"] == "cpu"
SEED = int(os.environ.get("TEST_SEED", 0))  # by which a test picks its slice of a sweep


def forget_programs():
    """Have every device start anew: with nothing compiled, and no history."""
    for each in _states.values():
        for name in ("programs", "splits", "history", "padded_kinds"):
            setattr(each, name, getattr(DeviceState(), name))


def late(values, device="xla"):
    """Integers that the device has computed, so that the host cannot tell whether they are good indices."""
    return (torch.tensor(values, dtype=torch.float64).to(device) + 0.0).long()


def assert_matches_cpu(function, *arguments, grad=False, native=True, **tolerances):
    """`function` gives the CPU's values, dtypes and shapes on the device, and with `grad` its gradients."""

    def run(device):
        def move(tensor):
            moved = tensor.detach().to(device, copy=True)
            return moved.requires_grad_(grad and (tensor.is_floating_point() or tensor.is_complex()))

        inputs = pytree.tree_map_only(torch.Tensor, move, arguments)
        outputs = pytree.tree_leaves(function(*inputs))
        assert all(y.device.type == device for y in outputs if isinstance(y, torch.Tensor))
        if grad:
            heads = [y for y in outputs if isinstance(y, torch.Tensor) and y.requires_grad]
            sources = [x for x in pytree.tree_leaves(inputs) if isinstance(x, torch.Tensor) and x.requires_grad]
            weights = [torch.linspace(0.5, 1.5, y.numel()).view(y.shape).to(y) for y in heads]
            outputs += torch.autograd.grad(heads, sources, weights, allow_unused=True)
        return outputs

    fallbacks = torch_pjrt.metrics().fallbacks
    torch.testing.assert_close(run("xla"), run("cpu"), check_device=False, equal_nan=True, **tolerances)
    if native:
        assert torch_pjrt.metrics().fallbacks == fallbacks


def arguments_to_run(source):
    """For a new Python process, which collects garbage as seldom as this one."""
    return ["-c", f"__import__('gc').set_threshold(*{gc.get_threshold()}); {textwrap.dedent(source)}"]


def run_python(source, *, check=True, timeout=300, **variables):
    """Run `source` in a new process, with these environment variables changed. None unsets one."""
    environment = {name: str(value) for name, value in {**os.environ, **variables}.items() if value is not None}
    done = subprocess.run(
        [sys.executable, *arguments_to_run(source)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or done.returncode == 0, done.stderr[-4000:]
    return done


def load_example(name):
    """The names that examples/`name`.py defines, without running it as the main program."""
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py")))
