"""The files that each release wrote still open, whole."""

import copy
import json
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from stored import contents
from torch.utils import _pytree as pytree

from torch_pjrt import spmd

RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def assert_resumes_as_on_the_cpu(state):
    found, expected = contents.train(state, 2), contents.train(contents.make_training("cpu"), 4)
    assert found["schedule"].state_dict() == expected["schedule"].state_dict()
    for name in ("model", "optimizer"):
        torch.testing.assert_close(found[name].state_dict(), expected[name].state_dict(), check_device=False)


def test_a_generators_state_gives_the_same_numbers(release):
    stored = json.loads((release / "generator.json").read_text())
    generator = torch.Generator("xla")
    generator.set_state(torch.tensor(list(bytes.fromhex(stored["state"])), dtype=torch.uint8))
    assert generator.initial_seed() == 2**40 + 7
    assert contents.draws(generator) == stored["draws"]


@pytest.mark.cpu_platform
@pytest.mark.parametrize("on_mesh", [False, True])
def test_a_sharded_checkpoint(release, on_mesh):
    state = contents.make_training("xla", spmd.Mesh((4,), ("all",)) if on_mesh else None)
    state |= pytree.tree_map(lambda _: -1, copy.deepcopy(contents.PLAIN_VALUES))
    state |= {"tensors": pytree.tree_map(torch.zeros_like, contents.make_tensors("xla")), "listed": []}
    spmd.load(state, release / "checkpoint")
    assert {name: state[name] for name in contents.PLAIN_VALUES} == contents.PLAIN_VALUES
    torch.testing.assert_close(state["tensors"], contents.make_tensors("xla"), rtol=0, atol=0)
    torch.testing.assert_close(state["listed"], [contents.ramp(2).to("xla"), 1], rtol=0, atol=0)
    assert_resumes_as_on_the_cpu(state)


def test_a_file_of_torch_save(release):
    saved, state = torch.load(release / "saved.pt", weights_only=True), contents.make_training("xla")
    torch.testing.assert_close(saved["tensors"], contents.make_tensors("xla"), rtol=0, atol=0)
    assert saved["column"].tolist() == contents.ramp(3, 4)[1:, 2].tolist()
    saved["column"].zero_()
    assert saved["base"][:, 2].tolist() == [-0.75, 0, 0]
    for name, holder in state.items():
        holder.load_state_dict(saved[name])
    assert_resumes_as_on_the_cpu(state)


@pytest.mark.cpu_platform
def test_an_exported_program(release):
    program, x = jax.export.deserialize(bytearray((release / "exported.jax").read_bytes())), contents.ramp(8, 4)
    torch.testing.assert_close(torch.tensor(np.array(program.call(x.numpy()))), contents.make_model().eval()(x))
