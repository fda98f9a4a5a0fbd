"""What the stored files hold. `python tests/stored/contents.py` writes them for the installed release.

A release's folder is written once and never changed: it stands for the files that its users have.
"""

import contextlib
import json
import re
from importlib.metadata import version
from pathlib import Path

import jax
import torch
from torch import nn

import torch_pjrt
from torch_pjrt import spmd

DRAWN_DTYPES = ["float32", "float64", "bfloat16", "float16"]
PLAIN_VALUES = {
    "step": 2,
    "loss": 0.25,
    "name": "run",
    "nothing": None,
    "history": [3, (2.5, "x"), {"k": 1}],
    "nested": {"a": {"b": 1, "c.d": 2}, "e.f": 3, 7: 4},
}


def ramp(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).view(shape) / 8 - 1


def make_model():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    for parameter in model.parameters():
        parameter.data = ramp(*parameter.shape).sin()
    return model


def make_training(device, mesh=None):
    model = make_model().to(device)
    if mesh:
        spmd.shard_module(model, mesh, fsdp=mesh.axis_names[0])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, eps=0.01)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)
    return {"model": model, "optimizer": optimizer, "schedule": schedule}


def train(state, steps):
    for _ in range(steps):
        model = state["model"]
        model(ramp(8, 4).cos().to(model[0].weight.device)).square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["schedule"].step()
    return state


def make_tensors(device):
    return {
        "split": ramp(4, 6).to(device),
        "transposed": ramp(6, 4).bfloat16().T.to(device),
        "count": torch.tensor(2**40).to(device),
        "empty": torch.ones(0, 3).to(device),
        "on_host": torch.tensor([True, False]),
    }


def draws(generator):
    return [torch.rand(5, dtype=getattr(torch, d), device="xla", generator=generator).tolist() for d in DRAWN_DTYPES]


def write():
    generator = torch.Generator("xla").manual_seed(2**40 + 7)
    draws(generator)
    stored = {"state": bytes(generator.get_state().tolist()).hex(), "draws": draws(generator)}
    Path("generator.json").write_text(json.dumps(stored) + "\n")

    mesh, tensors = spmd.Mesh((2, 2), ("x", "y")), make_tensors("xla")
    spmd.mark_sharding(tensors["split"], mesh, ("x", "y"))
    spmd.mark_sharding(tensors["transposed"], mesh, (None, "y"))
    state = {**train(make_training("xla", mesh), 2), "tensors": tensors, "listed": [ramp(2).to("xla"), 1]}
    spmd.save({**state, **PLAIN_VALUES}, "checkpoint")

    base, states = ramp(3, 4).to("xla"), {k: v.state_dict() for k, v in train(make_training("xla"), 2).items()}
    torch.save({**states, "tensors": make_tensors("xla"), "base": base, "column": base[1:, 2]}, "saved.pt")

    jax.config.update("jax_traceback_in_locations_limit", 0)  # or the program holds this machine's paths
    Path("exported.jax").write_bytes(torch_pjrt.export(make_model().eval(), (ramp(8, 4),)).serialize())


def keep_the_manuals_examples(root):
    """tests/test_docs.py runs them once the manual no longer has them."""
    Path("manual").mkdir()
    for page in [root / "README.md", *root.glob("docs/*.md")]:
        if blocks := re.findall(r"(?<!-->\n)```python\n.*?```\n", page.read_text(), re.DOTALL):
            Path("manual", page.name).write_text("\n".join(blocks))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    folder = Path(__file__).with_name(version("torch-pjrt"))
    folder.mkdir()
    root = Path(__file__).resolve().parents[2]
    with contextlib.chdir(folder):
        write()
        keep_the_manuals_examples(root)
